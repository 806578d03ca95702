"""What rules want to know about a model, each worked out once."""

from __future__ import annotations

from functools import cached_property

from onnx import TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import LOOKUPS, MATRIX, MOVES
from onnx_fp16.graph.shapes import Shape, certain_shapes
from onnx_fp16.precision.flexible import Flexible, find_flexible
from onnx_fp16.precision.quantised import Quantised
from onnx_fp16.progress import advance
from onnx_fp16.storage import tensors
from onnx_fp16.storage.stats import Stats, measure
from onnx_fp16.targets import Target, accumulation

FEW_WEIGHTS = 1023
"""Elements. More are worth a Cast to hold in the half type."""

_WORTH_HALVING = 0.1  # Of a model's bytes.


class Facts:
    def __init__(self, flow: Flow, target: Target) -> None:
        self.flow, self.target, self.half = flow, target, target.half

    @cached_property
    def flexible(self) -> Flexible:
        """The steps and ports that can take the half type."""
        return find_flexible(self.flow, self.target)

    @cached_property
    def constants(self) -> dict[str, TensorProto]:
        """Each stored fp32 tensor, and what each ConstantOfShape fills with."""
        held = {name: stored.tensor for name, stored in self.flow.stored.items()}
        for step in self.flow.steps:
            if step.op == "ConstantOfShape" and (fill := walk.attribute(step.node, "value")) is not None:
                held[step.key] = fill
        return {name: tensor for name, tensor in held.items() if tensor.data_type == TensorProto.FLOAT}

    @cached_property
    def stats(self) -> dict[str, Stats]:
        """Of each of the `constants`."""
        floats = self.constants
        on_disk = {name: tensor for name, tensor in floats.items() if tensors.is_reference(tensor)}
        found: dict[str, Stats] = {}
        with tensors.side_by_side(measure, on_disk.values()) as measured:
            for name, stats in zip(on_disk, measured, strict=True):
                found[name] = stats
                advance("scan weights", len(found), len(on_disk))
        return {name: found.get(name) or measure(tensor) for name, tensor in floats.items()}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return certain_shapes(self.flow.model)

    @cached_property
    def terms(self) -> dict[Step, int | None]:
        """For each product and pool that the target adds up in the half type, its number of terms.

        That is None if it depends on the input.
        """
        if self.target.half_sums is None:
            return {}
        counted = self.target.half_sums.operators & (
            accumulation.PRODUCTS | accumulation.POOLS | {"com.microsoft.MatMulNBits"}
        )
        return {step: accumulation.terms(step.node, self.shapes) for step in self.flow.steps if step.op in counted}

    @cached_property
    def quantised(self) -> Quantised:
        return Quantised(self.flow)

    @cached_property
    def has_nothing_to_gain(self) -> bool:
        """Whether every product computes in integers, and the floats that are left are a small part of the file."""
        on_a_grid = set(self.quantised.on_a_grid)
        if not on_a_grid or any(step.op in MATRIX and step not in on_a_grid for step in self.flow.steps):
            return False
        in_floats = sum(map(tensors.byte_size, self.constants.values()))
        return in_floats < _WORTH_HALVING * sum(tensors.byte_size(each.tensor) for each in self.flow.stored.values())

    def kernel_fault(self, step: Step) -> str | None:
        """How the target's kernel for the step fails in the half type, if it does."""
        return self.target.broken[step.op](step, self.shapes) if step.op in self.target.broken else None

    def is_too_big(self, value: str) -> bool:
        return value in self.stats and self.stats[value].peak > self.half.largest

    def reaches_the_limit(self, value: str) -> bool:
        """Whether the tensor is too big, or holds the largest value, to which other converters clamp their masks."""
        return value in self.stats and self.stats[value].peak >= self.half.largest

    def is_too_small(self, value: str) -> bool:
        """Whether rounding the tensor to subnormals would cost over 2e-3 of its norm."""
        return value in self.stats and 0 < self.stats[value].rms < self.half.smallest_normal / 8

    def is_half(self, value: str) -> bool:
        """Whether the value has the half type already."""
        return self.flow.types.get(value) == self.half.tensor_type

    def widens(self, step: Step) -> bool:
        """Whether the step is a Cast from the half type."""
        return step.op == "Cast" and self.is_half(step.inputs[0])

    @cached_property
    def weights(self) -> set[str]:
        """Stored matrices, also after a Transpose or the like. A list of frequencies is none."""
        matrices = [name for name, stored in self.flow.stored.items() if sum(size > 1 for size in stored.dims) > 1]

        def only_moves(step: Step, value: str) -> bool:
            passes = step.op in MOVES - LOOKUPS or step.op in ("Cast", "DequantizeLinear")
            return passes and value in step.data

        return {*matrices, *(name for step in self.flow.downstream(matrices, only_moves) for name in step.outputs)}

    def is_layer(self, step: Step) -> bool:
        """Whether the step applies learned weights."""
        looks_up = step.op in LOOKUPS or step.op == "com.microsoft.EmbedLayerNormalization"
        return (step.op in MATRIX or looks_up) and not self.weights.isdisjoint(step.data)

    def is_small_lookup(self, step: Step) -> bool:
        table = step.inputs[0] if step.op in LOOKUPS else ""
        return table in self.constants and self.flow.is_constant(table) and self.flow.stored[table].size <= FEW_WEIGHTS

    def is_plain_arithmetic(self, step: Step) -> bool:
        """Whether the step computes floats from inputs, sizes and constants, before any learned weight comes in."""
        return bool(step.writes) and step.op not in MATRIX and step.key not in self.activations

    @cached_property
    def activations(self) -> set[str]:
        """What learned weights have gone into, as opposed to masks, positions and sizes."""
        first = [name for step in self.flow.steps if self.is_layer(step) for name in step.outputs]
        later = self.flow.downstream(first, lambda step, value: value in step.data)
        return {*first, *(name for step in later for name in step.outputs)}
