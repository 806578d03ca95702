"""Turns a model with half-precision values into an fp32 one, so that it can be judged, or converted anew."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, TypeProto

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.stored import stored_tensors
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import HalfType

_OTHER_TOOLS_LIMITS = (1e4,)  # onnxconverter-common clamps to this by default.
_OTHER_TOOLS_FLOORS = (1e-7, 2.0**-24)
_COMMON_CONSTANTS = (
    *(math.log(2**power) for power in range(1, 13)),
    *(math.log(10**power) for power in range(1, 7)),
    *map(math.sqrt, (2, 8, 32, 128, 2 / math.pi)),
    *(math.pi, 2 * math.pi, 3, 6, 255),
)


@dataclass(frozen=True)
class Widened:
    model: ModelProto
    half_io: tuple[str, ...]
    """The inputs and outputs that had the half type."""
    damaged: dict[str, str]
    """The tensors whose true values seem to be lost, each with what became of it."""


def widen(model: ModelProto, half: HalfType, scratch: Scratch) -> Widened | None:
    """None if the model has nothing in the half type."""
    wide, changes = edit.copy(model), 0
    interface = (*wide.graph.input, *wide.graph.output)
    half_io = tuple(value.name for value in interface if types.spell(value.type) == half.tensor_type)
    damaged = {}
    for name, stored in stored_tensors(wide).items():
        if stored.tensor.data_type == half.element and (damage := _damage(stored.tensor, half)):
            damaged[name] = damage

    for tensor, may_refer in all_tensors(wide):
        if tensor.data_type == half.element:
            changes += 1
            if may_refer and tensors.is_reference(tensor):
                scratch.widen(tensor)
            else:
                values = tensors.to_array(tensor).astype(np.float32)
                if values.size == 1:
                    values[...] = _as_written(values.item(), half)
                tensors.assign(tensor, values)
    for declared in _declared_types(wide):
        changes += types.widen(declared, half.element)
    for attribute in _attributes(wide):
        if (
            attribute.name in (*types.TYPE_ATTRIBUTES, "stash_type", "softmax_precision")
            and attribute.i == half.element
        ):
            attribute.i = TensorProto.FLOAT
            changes += 1
    return Widened(wide, half_io, damaged) if changes else None


def _as_written(number: float, half: HalfType) -> float:
    """The constant that a model's author most likely wrote, of those that round to this one.

    Its last digits can matter. T5 divides by log(16) and then rounds down, so with 2.7734 in place of 2.7726 some
    distances fall into the wrong bucket.
    """
    size = abs(number)
    is_exact = not math.isfinite(size) or size.is_integer() or ((math.frexp(size)[0] * 64).is_integer() and size > 1e-3)
    if is_exact:
        return number
    likely = (float(f"{size:.1g}"), *_COMMON_CONSTANTS, *(1 / each for each in _COMMON_CONSTANTS), float(f"{size:.2g}"))
    return math.copysign(next((each for each in likely if half.round(each) == size), size), number)


def _damage(tensor: TensorProto, half: HalfType) -> str | None:
    """Converters clamp what is out of range, so a tensor whose peak is exactly such a limit was larger or smaller."""
    peak, infinities = 0.0, 0
    for chunk in tensors.value_chunks(tensor):
        sizes = np.abs(chunk.astype(np.float32))
        peak, infinities = (
            max(peak, float(sizes[np.isfinite(sizes)].max(initial=0))),
            infinities + np.isinf(sizes).sum(),
        )
    is_one_number = tensors.element_count(tensor) == 1
    if infinities and peak > 1:
        return "has overflowed to infinity"
    # One large number is as a rule a mask, which serves as well at that size.
    if peak in (half.largest, *_OTHER_TOOLS_LIMITS) and not is_one_number:
        return f"seems to have been clamped to {peak:g}"
    if peak in map(half.round, _OTHER_TOOLS_FLOORS):
        return f"seems to have been raised to {peak:.0e}"
    return None


def _attributes(model: ModelProto) -> Iterator[AttributeProto]:
    return (attribute for node in walk.all_nodes(model) for attribute in node.attribute)


def _declared_types(model: ModelProto) -> Iterator[TypeProto]:
    graphs: list[GraphProto] = [
        model.graph,
        *(graph for node in walk.all_nodes(model) for graph in walk.subgraphs(node)),
    ]
    for graph in graphs:
        yield from (value.type for value in (*graph.input, *graph.output, *graph.value_info))
    yield from (value.type for function in model.functions for value in function.value_info)
    yield from (attribute.tp for attribute in _attributes(model) if attribute.HasField("tp"))
