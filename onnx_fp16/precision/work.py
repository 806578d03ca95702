"""Matrix work: multiply-adds, from the sizes of each product's operands."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from onnx_fp16.graph import walk
from onnx_fp16.graph.shapes import infer_shapes
from onnx_fp16.graph.types import HALF
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.precision.operators import MATRIX

_NOMINAL_AXIS = 128


class Extent(NamedTuple):
    """As much of a shape as counting needs."""

    size: float
    first: float
    last: float


def matrix_steps(flow: Flow) -> list[Step]:
    return [step for step in flow.steps if step.op in MATRIX and (step.reads or in_half(flow, step))]


def in_half(flow: Flow, step: Step) -> bool:
    return flow.types.get(step.inputs[0]) == HALF


def operands(step: Step) -> list[str]:
    """The values whose extents `multiply_adds` needs."""
    return [name for name in (*step.inputs[:3], step.key) if name]


def multiply_adds(step: Step, extents: Mapping[str, Extent]) -> float:
    first, *_, result = known = [extents[name] for name in operands(step)]
    second = known[1]
    match step.node.op_type:
        case "MatMul" | "MatMulNBits" | "MatMulBnb4":
            return result.size * first.last
        case "Conv" | "FusedConv" | "NhwcConv" | "DeformConv":
            return result.size * second.size / max(second.first, 1)
        case "ConvTranspose":
            return first.size * second.size / max(second.first, 1)
        case "LSTM" | "GRU" | "RNN":
            return first.size / max(first.last, 1) * (second.size + known[2].size)
        case "Attention" if walk.op(step.node) != "Attention":
            return first.size / max(first.last, 1) * second.size
        case "Attention" | "MultiHeadAttention" | "GroupQueryAttention":
            return 2 * first.size * second.size / max(second.first * second.last, 1)
    return math.sqrt(first.size * second.size * result.size)  # Exact for two matrices.


def estimate_work(flow: Flow) -> dict[str, float]:
    """Work by step without running the model: a batch of one, and other dynamic axes at 128."""
    shapes = infer_shapes(flow.model, lambda axis, _: _NOMINAL_AXIS if axis else 1)
    work = {}
    for step in matrix_steps(flow):
        sizes = {name: shapes.get(name, (None,)) or (1,) for name in operands(step)}
        if all(isinstance(size, int) for shape in sizes.values() for size in shape):
            extents = {name: Extent(math.prod(s), s[0], s[-1]) for name, s in sizes.items()}  # type: ignore[arg-type]
            work[step.key] = multiply_adds(step, extents)
        else:
            held = [math.prod(s) for s in sizes.values() if all(isinstance(size, int) for size in s)]  # type: ignore[arg-type]
            work[step.key] = _NOMINAL_AXIS * float(max(held, default=_NOMINAL_AXIS))
    return work


def is_mixed(flow: Flow) -> bool:
    """Whether the share of work in fp16 depends on the sizes."""
    return len({in_half(flow, step) for step in matrix_steps(flow)}) > 1


def half_share(flow: Flow, work: Mapping[str, float]) -> float:
    """The share of matrix work in fp16. Without any `work` each product counts the same."""
    steps = matrix_steps(flow)
    if not steps:
        return float(HALF in flow.types.values())
    amounts = [work.get(step.key, 0.0) for step in steps]
    amounts = amounts if any(amounts) else [1.0] * len(steps)
    return sum(amount for step, amount in zip(steps, amounts, strict=True) if in_half(flow, step)) / sum(amounts)
