"""Keeps a DequantizeLinear of 8-bit integers away from two faults of JSEP, which it has in fp32 too.

With one scale for the whole tensor, its shader reads the wrong elements. With unsigned integers, it takes the zero
point off without a sign, so that each value below it wraps round. Both are avoided by giving the node other integers.
"""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.shapes import certain_shapes
from onnx_fp16.graph.types import infer_types

_SIGNED, _UNSIGNED = "tensor(int8)", "tensor(uint8)"
_ONE_SCALE = "with one scale for 8-bit integers, JSEP reads the wrong ones"
_UNSIGNED_ZERO_POINT = "in JSEP, an unsigned integer below its zero point wraps round"


def first_fault(model: ModelProto) -> str | None:
    for node, fault in _faults(model):
        return f"The node {walk.label(node)!r} (DequantizeLinear) is wrong in a browser: {fault}."
    return None


def avoid_faults(model: ModelProto) -> None:
    faults = {walk.key(node): fault for node, fault in _faults(model)}

    def rewrite(build: edit.Builder, node: NodeProto) -> None:
        def widened(value: str) -> str:
            return build("Cast", value, to=TensorProto.INT32)

        fault, zero_point = faults.get(walk.key(node)), walk.input_at(node, 2)
        if fault == _ONE_SCALE:
            values = widened(node.input[0])
            node.input[:] = [build("Sub", values, widened(zero_point)) if zero_point else values, node.input[1]]
        elif fault == _UNSIGNED_ZERO_POINT:
            for at in (0, 2):
                centred = build("Sub", widened(node.input[at]), build.constant(128, np.int32))
                node.input[at] = build("Cast", centred, to=TensorProto.INT8)
        build.add(node)

    if faults:
        edit.rewrite_nodes(model, rewrite)


def _faults(model: ModelProto) -> list[tuple[NodeProto, str]]:
    nodes = [node for node in walk.nodes(model.graph) if walk.op(node) == "DequantizeLinear"]
    types, shapes = (infer_types(model), certain_shapes(model)) if nodes else ({}, {})
    found = []
    for node in nodes:
        kind = types.get(node.input[0])
        if kind in (_SIGNED, _UNSIGNED) and shapes.get(node.input[1]) in ((), (1,)):
            found.append((node, _ONE_SCALE))
        elif kind == _UNSIGNED and walk.input_at(node, 2):
            found.append((node, _UNSIGNED_ZERO_POINT))
    return found
