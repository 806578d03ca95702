"""Gives sums the error that they get where the running sum is held in the half type.

The check repeats each sum in steps, which `steps.py` explains. A search makes too many runs for that, and estimates
the error of the plain products from their results. A sum that is rounded n times gathers n independent errors, each
in proportion to the sum so far. So the estimate takes the exact result y, and scales up what rounding it once loses:

    y + sqrt(2 n / 3) * (round(y) - y)

That is the size which the steps give for terms of mixed sign. It shows neither a sum that stops growing, nor one that
rises far above its result on the way.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from onnx_fp16.errors import InputError, RunError
from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.opset import raised
from onnx_fp16.graph.shapes import certain_shapes
from onnx_fp16.simulation.sums.layouts import LAYOUTS, Summing
from onnx_fp16.targets import HalfType, accumulation
from onnx_fp16.targets.kernel import rounded

_FIRST_OPSET = 12  # Min and Max of integers.
_ESTIMATED = accumulation.PRODUCTS - {"Einsum"}
_VARIANCE_PER_ROUNDING = 2 / 3


def with_sum_errors(
    model: ModelProto, keys: Mapping[str, str], sums: accumulation.HalfSums, half: HalfType, in_steps: bool
) -> ModelProto:
    """The simulation `model`, in which the nodes with these first outputs add up as the target does.

    Each key has the bias that the runtime may fuse into that node, or an empty name.
    """

    def is_stepped(node: NodeProto) -> bool:
        return walk.key(node) in keys and walk.op(node) in LAYOUTS and (in_steps or walk.op(node) not in _ESTIMATED)

    if walk.opset(model) < _FIRST_OPSET and any(map(is_stepped, walk.nodes(model.graph))):
        try:
            model = raised(model, _FIRST_OPSET)
        except InputError as error:
            raise RunError(f"its sums cannot be simulated, since {str(error).rstrip('.')}") from None
    shapes = cache(lambda: certain_shapes(unchanged))
    unchanged = edit.copy(model)

    def rewrite(build: edit.Builder, node: NodeProto) -> None:
        key, stepped = walk.key(node), is_stepped(node)
        if key not in keys:
            return build.add(node)
        node.output[0] = build.names.fresh(f"{key}_exact")
        if stepped:
            result = LAYOUTS[walk.op(node)](Summing(build, sums, half, shapes, keys[key]), node)
        else:
            result = _estimated(build, node, sums, half)
        build("Identity", result, output=key)

    edit.rewrite_nodes(model, rewrite)
    return model


def _estimated(build: edit.Builder, node: NodeProto, sums: accumulation.HalfSums, half: HalfType) -> str:
    build.add(node)
    exact, count = node.output[0], build("Cast", _terms(build, node), to=TensorProto.FLOAT)
    variance = build("Mul", count, build.constant(_VARIANCE_PER_ROUNDING / sums.terms_per_rounding))
    gain = build("Sqrt", build("Max", variance, build.constant(1)))
    return build("Add", exact, build("Mul", build("Sub", rounded(build, exact, half), exact), gain))


def _terms(build: edit.Builder, node: NodeProto) -> str:
    def size(value: str, axis: int) -> str:
        return build("Gather", build("Shape", value), build.constant(axis, np.int64))

    first, second = node.input[:2]
    if node.op_type == "Conv":
        return build("Div", build("Size", second), size(second, 0))
    if node.op_type == "ConvTranspose":  # With strides, only some of the taps meet in one element.
        apart = np.prod(walk.attribute(node, "strides", [])) * walk.attribute(node, "group", 1)
        return build("Div", build("Div", build("Size", second), size(second, 1)), build.constant(apart, np.int64))
    return size(first, -1 - walk.attribute(node, "transA", 0))
