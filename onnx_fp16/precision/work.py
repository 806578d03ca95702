"""Matrix work: multiply-adds, from the sizes of each product's operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import INTEGER_MATRIX, MATRIX
from onnx_fp16.graph.shapes import Shape, likely_shapes
from onnx_fp16.precision.quantised import Quantised
from onnx_fp16.precision.split_products import is_correction
from onnx_fp16.targets import HalfType

_NOMINAL_AXIS = 128


class Extent(NamedTuple):
    """As much of a shape as counting needs."""

    size: float
    first: float
    last: float


def matrix_steps(flow: Flow, half: HalfType) -> list[Step]:
    return [
        step
        for step in flow.steps
        if step.op in INTEGER_MATRIX or (step.op in MATRIX and (step.reads or in_half(flow, step, half)))
    ]


def in_half(flow: Flow, step: Step, half: HalfType) -> bool:
    return flow.types.get(step.inputs[0]) == half.tensor_type


def operands(step: Step) -> list[str]:
    """The values whose extents `multiply_adds` needs."""
    factors = step.inputs[:4:3] if step.node.op_type in ("QLinearMatMul", "QLinearConv", "QGemm") else step.inputs[:3]
    return [name for name in (*factors, step.key) if name]


def multiply_adds(step: Step, extents: Mapping[str, Extent]) -> float:
    first, *_, result = known = [extents[name] for name in operands(step)]
    second = known[1]
    match step.node.op_type:
        case name if "MatMul" in name and name != "FusedMatMul":
            return result.size * first.last
        case "Conv" | "FusedConv" | "NhwcConv" | "DeformConv" | "ConvInteger" | "QLinearConv":
            return result.size * second.size / max(second.first, 1)
        case "ConvTranspose":
            return first.size * second.size / max(second.first, 1)
        case "LSTM" | "GRU" | "RNN" | "DynamicQuantizeLSTM":
            return first.size / max(first.last, 1) * (second.size + known[2].size)
        case "Attention" | "QAttention" if walk.op(step.node) != "Attention":
            return first.size / max(first.last, 1) * second.size
        case "Attention" | "MultiHeadAttention" | "GroupQueryAttention":
            return 2 * first.size * second.size / max(second.first * second.last, 1)
    return math.sqrt(first.size * second.size * result.size)  # Exact for two matrices.


def estimate_work(flow: Flow, half: HalfType) -> dict[str, float]:
    """Work by step without running the model, for a batch of one with other dynamic axes at 128."""
    return work_from_shapes(flow, half, shapes_for(flow, {}))


def shapes_for(flow: Flow, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    def size_of_axis(name: str, axis: int) -> int:
        if axis < len(input_shapes.get(name, ())):
            return input_shapes[name][axis]
        return _NOMINAL_AXIS if axis else 1

    return likely_shapes(flow.model, size_of_axis)


def work_from_shapes(flow: Flow, half: HalfType, shapes: Mapping[str, Shape]) -> dict[str, float]:
    work = {}
    for step in matrix_steps(flow, half):
        extents = {}
        for name in operands(step):
            shape = shapes.get(name, (None,)) or (1,)
            sizes = [size for size in shape if isinstance(size, int)]
            if len(sizes) == len(shape):
                extents[name] = Extent(math.prod(sizes), sizes[0], sizes[-1])
        if extents.keys() >= set(operands(step)):
            work[step.key] = multiply_adds(step, extents)
        else:  # As a rule the operand that is known is the weight, and each of its elements is used once a token.
            largest = max((extent.size for extent in extents.values()), default=_NOMINAL_AXIS)
            work[step.key] = _NOMINAL_AXIS * float(largest)
    return work


def is_mixed(flow: Flow, half: HalfType) -> bool:
    """Whether the shares of the work depend on the sizes."""
    quantised, steps = Quantised(flow).products, matrix_steps(flow, half)
    return len({(in_half(flow, step, half), is_correction(flow, step), step in quantised) for step in steps}) > 1


def half_share(flow: Flow, work: Mapping[str, float], half: HalfType) -> float:
    """The share of matrix work in fp16. Without any `work` each product counts the same."""
    if not matrix_steps(flow, half):
        return float(half.tensor_type in flow.types.values())
    return _share(flow, work, half, lambda step: in_half(flow, step, half))


def quantised_share(flow: Flow, work: Mapping[str, float], half: HalfType) -> float:
    """The share of matrix work with a quantised factor, whatever the other's type."""
    return _share(flow, work, half, Quantised(flow).products.__contains__)


def added_share(flow: Flow, work: Mapping[str, float], half: HalfType) -> float:
    """The work that split products add, beside all that there would be without them."""
    return _share(flow, work, half, partial(is_correction, flow))


def _share(flow: Flow, work: Mapping[str, float], half: HalfType, counts: Callable[[Step], bool]) -> float:
    """A split product counts once in the total."""
    amounts = {step: work.get(step.key, 0.0) for step in matrix_steps(flow, half)}
    if not any(amounts.values()):
        amounts = dict.fromkeys(amounts, 1.0)
    total = sum(amount for step, amount in amounts.items() if not is_correction(flow, step))
    return sum(amount for step, amount in amounts.items() if counts(step)) / total if total else 0.0
