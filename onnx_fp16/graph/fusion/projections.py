"""Layers that read one input, as attention's three do, become one wider layer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.passes.folding import MAX_BYTES
from onnx_fp16.storage import tensors

ROOTS = ("MatMul",)


class Projection(NamedTuple):
    source: str
    weight: str
    bias: str
    result: str


class Packed(NamedTuple):
    weight: str
    bias: str
    widths: list[int]


def packed_projections(view: View, node: NodeProto) -> bool:
    """One product and a Split take fewer GPU calls than three products, and far fewer than three with biases."""
    source = node.input[0]
    readers = [step for step in view.flow.readers.get(source, ()) if step.op == "MatMul"]
    if len(readers) != 3 or readers[0].key != node.output[0]:
        return False
    layers = []
    for reader in readers:
        biased = view.reader(reader.key, "Add")
        layer = projection(view, biased.output[0] if biased and view.with_vector(biased) else reader.key, uses=None)
        if layer is None or layer.source != source:
            return False
        layers.append(layer)
    packed = pack(view, layers, any(layer.bias for layer in layers))
    if packed is None:
        return False
    build = view.build
    result = build("MatMul", source, packed.weight)
    if packed.bias:
        result = build("Add", result, packed.bias)
    if view.opset >= 13:
        split = view.add("Split", [result, build.constant(packed.widths, np.int64)], node, axis=-1)
    else:
        split = view.add("Split", [result], node, axis=-1, split=packed.widths)
    split.output[:] = [view.release(layer.result) for layer in layers]
    return view.finish()


def projection(view: View, value: str, uses: int | None = 1) -> Projection | None:
    """The layer that computes the value. A shared weight would be stored twice, so it makes none."""
    if uses is not None and view.uses[value] != uses:
        return None
    product_value, bias = view.with_vector(view.producer(value, "Add")) or (value, "")
    product = view.inner(product_value, "MatMul") if bias else view.producer(value, "MatMul")
    weight = view.weight(product.input[1]) if product is not None else None
    if product is None or weight is None or len(weight.dims) != 2 or view.uses[product.input[1]] > 1:
        return None
    return Projection(product.input[0], product.input[1], bias, value)


def pack(view: View, layers: list[Projection], with_bias: bool) -> Packed | None:
    """Store the weights side by side. None if they are too large to hold in memory."""
    stored = [view.stored[layer.weight].tensor for layer in layers]
    if sum(map(tensors.byte_size, stored)) > MAX_BYTES:
        return None
    widths = [tensor.dims[1] for tensor in stored]
    weight = view.store(np.hstack([tensors.to_array(tensor) for tensor in stored]), f"{layers[0].weight}_qkv")
    if not with_bias:
        return Packed(weight, "", widths)
    biases = [
        tensors.to_array(view.stored[layer.bias].tensor) if layer.bias else np.zeros(width, np.float32)
        for layer, width in zip(layers, widths, strict=True)
    ]
    return Packed(weight, view.store(np.hstack(biases), f"{weight}_bias"), widths)
