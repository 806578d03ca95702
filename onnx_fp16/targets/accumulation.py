"""Products whose running sum is held in the half type, as on WebGPU, and as TensorRT is free to hold it.

Repeating such a sum step by step would take far too long, so its error is modelled. A sum that is rounded n times
gathers n independent errors, each in proportion to the sum so far. With terms of mixed sign, that comes to
sqrt(n / 2) times the error of rounding the result once. The simulation therefore takes the exact result y, and
scales up what rounding it loses:

    y + sqrt(n / 2) * (round(y) - y)

This has the right size and needs no random numbers. It does not show a sum of many like terms that stops growing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import ops
from onnx_fp16.graph.shapes import Shape
from onnx_fp16.targets.kernel import Kernel

SUMMING = ops("MatMul Gemm Conv ConvTranspose")


def inner_rounding(terms_per_rounding: int) -> dict[str, Callable[[Kernel], str]]:
    return dict.fromkeys(SUMMING, partial(_product, terms_per_rounding))


def terms(step: Step, shapes: Mapping[str, Shape]) -> int | None:
    """How many terms each element of a product adds up. None if that depends on the input."""
    first, second = (shapes.get(name) for name in step.inputs[:2])
    if step.op in ("Conv", "ConvTranspose"):
        sizes = [size for size in second or () if isinstance(size, int)]
        if not second or len(sizes) < len(second):
            return None
        if step.op == "Conv":
            return math.prod(sizes[1:])
        overlap = math.prod(sizes[2:]) / math.prod(walk.attribute(step.node, "strides", []))
        return math.ceil(sizes[0] / walk.attribute(step.node, "group", 1) * max(overlap, 1))
    first_axis, second_axis = _summed_axes(step)
    found = [first[first_axis] if first else None, second[max(second_axis, -len(second))] if second else None]
    return next((size for size in found if isinstance(size, int)), None)


def _summed_axes(step: Step) -> tuple[int, int]:
    return -1 - walk.attribute(step.node, "transA", 0), -2 + walk.attribute(step.node, "transB", 0)


def _product(terms_per_rounding: int, kernel: Kernel) -> str:
    build, step = kernel.build, kernel.step
    exact = kernel.plain()
    stored = {name: tuple(kernel.flow.stored[name].dims) for name in step.inputs[:2] if name in kernel.flow.stored}
    if (known := terms(step, stored)) is not None:
        count = build.constant(known)
    else:
        count = build("Cast", _terms_at_run_time(kernel), to=TensorProto.FLOAT)
    roundings = build("Div", count, build.constant(2 * terms_per_rounding))
    gain = build("Sqrt", build("Max", roundings, build.constant(1)))
    return build("Add", exact, build("Mul", build("Sub", kernel.round(exact), exact), gain))


def _terms_at_run_time(kernel: Kernel) -> str:
    build, (first, second) = kernel.build, kernel.node.input[:2]
    if kernel.step.op in ("Conv", "ConvTranspose"):
        channels = build("Gather", build("Shape", second), build.constant(int(kernel.step.op != "Conv"), np.int64))
        return build("Div", build("Size", second), channels)
    return build("Gather", build("Shape", first), build.constant(_summed_axes(kernel.step)[0], np.int64))
