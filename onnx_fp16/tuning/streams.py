"""Carries a residual stream that passes the half type's range as a smaller copy of itself.

A normalisation gives the same for `x / 2**k` as for `x`, if its epsilon is divided by `4**k`. So where the large values
are read only through normalisations, all of them can be divided by one power of two, which changes no digit:

    x1 = Add(x0, Conv(h, w, b))                x1' = Add(Mul(x0, 2**-k), Conv(h, w / 2**k, b / 2**k))
    y = LayerNormalization<epsilon=e>(x1)      y = LayerNormalization<epsilon=e / 4**k>(x1')

This is an fp32 rewrite. The stream then fits the half type, and needs no casts. A stream is grown from one large
value, through the steps whose result scales with their inputs. It is left alone if any other step reads a large value
of it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto, TensorProto

from onnx_fp16.errors import InputError
from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.fusion import norms
from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.operators import CONTROL, LOOKUPS, MOVES, SIZES, ops
from onnx_fp16.graph.order import sort_scopes
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.precision.planner import Planner
from onnx_fp16.storage import tensors
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.tuning.overflow import HEADROOM, bits_over, linear_positions, peaks_without_masks
from onnx_fp16.tuning.ranges import Origins, Range

_SPARE_BITS = 2
_LEAST_WEIGHT = 2.0**-5  # The root mean square of a weight that can be divided without losing digits.
_MOST_BITS = 24  # Beyond this, an epsilon would leave fp32's range, and the small values the half type's.

_ALL_DATA = (MOVES - CONTROL - {"Dropout"}) | ops("Add Sub Sum Max Min")
_FIRST_INPUT = ops("Resize Relu LeakyRelu Neg Abs AveragePool GlobalAveragePool MaxPool ReduceMean")
_NORMS = ops(
    """LayerNormalization RMSNormalization SimplifiedLayerNormalization InstanceNormalization GroupNormalization
    ms.GroupNorm"""
)
_SKIP_NORMS = {
    "com.microsoft.SkipLayerNormalization": (0, 1, 4),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, 1, 3),
}
"""The positions of what each adds up. The sum is its fourth output."""


@dataclass(frozen=True)
class StreamScales:
    """Which streams are scaled down. It holds all that is needed to do the same again without measuring."""

    large: frozenset[str] = frozenset()
    """The values that come too near the half type's limit."""
    bits: Mapping[str, int] = field(default_factory=dict)
    """For one value of each stream, the power of two that the stream is divided by."""
    notes: Sequence[str] = ()


@dataclass
class _Stream:
    values: set[str] = field(default_factory=set)
    """Those that are computed times 2**-k."""
    steps: dict[Step, tuple[int, ...]] = field(default_factory=dict)
    """The steps that make or normalise them, each with the positions at which it must read a scaled value."""
    spelled_out: list[norms.RmsDivision] = field(default_factory=list)


def find_stream_scales(planner: Planner, ranges: Mapping[str, Range], scratch: Scratch) -> StreamScales:
    flow, half = planner.flow, planner.facts.half
    peaks, limit = peaks_without_masks(planner, ranges), half.largest / HEADROOM
    large = {name for name, peak in peaks.items() if peak > limit}
    for step in flow.steps:  # A fused normalisation also holds the mean square of its sum in the half type.
        if step.op in _SKIP_NORMS and step.key in ranges and ranges[step.key].inner > limit:
            large.update(filter(None, (max(step.inputs[:2], key=lambda name: peaks.get(name, 0)), *step.outputs[3:])))
    if not large:
        return StreamScales()
    finder = _Finder(planner, large, scratch)
    scales: dict[str, int] = {}
    notes = []
    for norm in flow.steps:
        if norm.op not in _NORMS and norm.op not in _SKIP_NORMS and norm not in finder.spelled_out:
            continue
        start = max(norm.inputs[: 1 + (norm.op in _SKIP_NORMS)], key=lambda name: peaks.get(name, 0))
        stream = finder.grow(start)
        if stream is None:
            continue
        peak = max(peaks.get(name, 0.0) for name in stream.values)
        square = max((ranges[step.key].inner for step in stream.steps if step.key in ranges), default=0.0)
        if max(peak / limit, math.sqrt(square / limit)) < 2**_MOST_BITS:
            bits = max(bits_over(peak, limit), math.ceil(bits_over(square, limit) / 2)) + _SPARE_BITS
            scales[start] = bits
            notes.append(f"The stream into {walk.label(norm.node)!r} reaches {peak:.1e}, so it is divided by 2^{bits}.")
    return StreamScales(frozenset(large), scales, notes) if scales else StreamScales()


def rescale_streams(planner: Planner, scales: StreamScales, scratch: Scratch) -> tuple[ModelProto, Origins]:
    """A copy of the planner's model with those streams scaled down, and what each of its new values stands for."""
    finder = _Finder(planner, set(scales.large), scratch)
    rewriter = _Rewriter(Flow(edit.copy(planner.flow.model)), scratch)
    for start, bits in scales.bits.items():
        stream = finder.grow(start, bits) if start in planner.flow.types else None
        if stream is None:
            raise InputError(f"The plan scales a stream at {start!r}, but the graph has none there that can be scaled.")
        rewriter.rewrite(stream, bits)
    return rewriter.finish(), rewriter.origins


class _Finder:
    def __init__(self, planner: Planner, large: set[str], scratch: Scratch) -> None:
        self.facts, self.flow, self.large = planner.facts, planner.flow, large
        self.protected = planner.selection.protected
        self.spelled_out: dict[Step, norms.RmsDivision] = {}
        """Each normalisation that is made of separate nodes, under the two steps that read its input."""
        View(Context(self.flow.model, self.protected, scratch)).sweep(norms.ROOTS, self._note_norm)
        self.seen: set[str] = set()
        self.taken: set[Step] = set()
        self.least_weight = _LEAST_WEIGHT

    def _note_norm(self, view: View, node: NodeProto) -> bool:
        if norm := norms.rms_division(view, node):
            self.spelled_out |= {self.flow.producer[name]: norm for name in (norm.mean.input[0], node.output[0])}
        return False  # Nothing is replaced.

    def grow(self, start: str, bits: int = 0) -> _Stream | None:
        """The stream that the value is part of. None if it is not large, has been looked at, or cannot be scaled.

        A layer whose weights would vanish if they were shifted by `bits` stays outside. Its result is multiplied.
        """
        if start not in self.large or start in self.seen:
            return None
        self.seen.add(start)
        self.least_weight = max(_LEAST_WEIGHT, self.facts.half.smallest_normal * 2**bits)
        return self._grown(start, through_layers=True) or self._grown(start, through_layers=False)

    def _grown(self, start: str, through_layers: bool) -> _Stream | None:
        """With `through_layers`, a large value on its way into one of the stream's layers is part of the stream too."""
        stream, pending = _Stream(), [start]
        while pending:
            value = pending.pop()
            if value not in stream.values:
                more = self._add(stream, value, through_layers)
                if more is None:
                    self.seen |= stream.values
                    return None
                pending += more
        self.seen |= stream.values
        if not self.taken.isdisjoint(stream.steps) or any(step.key in self.protected for step in stream.steps):
            return None
        self.taken.update(stream.steps)
        return stream

    def _add(self, stream: _Stream, value: str, through_layers: bool) -> list[str] | None:
        """Add the value, with its maker and its readers. Returns the values that must follow, or None if it cannot."""
        maker = self.flow.producer.get(value)
        if maker is None or value in self.flow.outputs:
            return None
        stream.values.add(value)
        joined = []
        if _ends_in_gain_and_bias(maker) and value == maker.key:  # Those two can take the factor.
            stream.steps[maker] = (*stream.steps.get(maker, ()), 1, 2)
        elif maker not in stream.steps:
            is_fed_large = through_layers and not self.large.isdisjoint(self.flow.computed(maker))
            positions = (
                (None if is_fed_large else self._weights_of(maker)) or self._data_of(maker) or self._gate_of(maker)
            )
            if positions is None or value not in _scaled_outputs(maker):
                return None
            stream.steps[maker] = positions
            joined.append(maker)

        for reader in self.flow.readers.get(value, ()):
            if self._forgets_the_scale(reader) and value not in reader.inputs[1:]:
                stream.steps[reader] = (0, *stream.steps.get(reader, ()))
            elif (norm := self.spelled_out.get(reader)) and norm.value == value:
                stream.steps[reader] = tuple(at for at, name in enumerate(reader.inputs) if name == value)
                if reader.key == norm.mean.input[0]:
                    stream.spelled_out.append(norm)
            elif reader.op not in SIZES and value in self.large:  # A small value can be multiplied back.
                positions = self._data_of(reader)
                if positions is None or any(
                    name == value and at not in positions for at, name in enumerate(reader.inputs)
                ):
                    return None
                stream.steps[reader] = positions  # A product that reads the stream keeps its weights as they are.
                joined.append(reader)

        # What else those steps read is multiplied as it comes in, unless it is large itself or comes from a layer.
        read = [walk.input_at(step.node, at) for step in joined for at in stream.steps[step]]
        more = [name for name in read if name in self.large or self._is_private_layer_output(name, self.least_weight)]
        return more + [name for step in joined for name in _scaled_outputs(step)]

    def _forgets_the_scale(self, step: Step) -> bool:
        """A normalisation's result does, but the mean and the deviation that it may return beside that do not."""
        statistics = filter(None, step.outputs[1:])
        return step.op in _NORMS and not any(
            name in self.flow.outputs or name in self.flow.readers for name in statistics
        )

    def _is_private_layer_output(self, value: str, least_weight: float = _LEAST_WEIGHT) -> bool:
        step = self.flow.producer.get(value)
        if step is None or len(self.flow.readers[value]) > 1 or value in self.flow.outputs:
            return False
        weight = self.facts.stats.get(step.inputs[positions[0]]) if (positions := self._weights_of(step)) else None
        return weight is not None and weight.rms > least_weight

    def _gate_of(self, step: Step) -> tuple[int, ...] | None:
        """The factor of a gated product that comes straight from a layer."""
        if step.op != "Mul" or step.inputs[0] == step.inputs[1]:
            return None
        return next(((at,) for at, name in enumerate(step.inputs) if self._is_private_layer_output(name)), None)

    def _weights_of(self, step: Step) -> tuple[int, ...] | None:
        """The stored inputs that the step's result scales with, all together."""
        if positions := linear_positions(self.facts, step):
            return positions[1:]
        constants = tuple(at for at, name in enumerate(step.inputs) if self.flow.is_constant(name))
        is_gain = step.op == "Mul" and len(constants) == 1 and self.large.isdisjoint(self.flow.computed(step))
        return constants if is_gain else None

    def _data_of(self, step: Step) -> tuple[int, ...] | None:
        """The same with the step's weights as they are. A bias is among them."""
        if step.op in _SKIP_NORMS:
            return None if any(step.outputs[1:3]) else _SKIP_NORMS[step.op]
        if positions := linear_positions(self.facts, step):
            return positions[0], positions[2]
        if step.op in LOOKUPS and step.inputs[0] in self.flow.stored and len(self.flow.readers[step.inputs[0]]) > 1:
            return None  # A second copy of the table would cost more than the casts do.
        if any(walk.attribute(step.node, fill) for fill in ("value", "extrapolation_value")):
            return None
        if walk.attribute(step.node, "reduction") == b"mul":  # A scatter then has the factor twice in some elements.
            return None
        if step.op in _ALL_DATA:
            return tuple(at for at, name in enumerate(step.inputs) if name in step.data)
        if step.op in _FIRST_INPUT or (step.op in ("Mul", "Div") and self.flow.is_constant(step.inputs[1])):
            return (0,)
        return (1,) if step.op == "Mul" and self.flow.is_constant(step.inputs[0]) else None


def _ends_in_gain_and_bias(step: Step) -> bool:
    return step.op in _NORMS and not walk.attribute(step.node, "activation")


def _scaled_outputs(step: Step) -> list[str]:
    if step.op in _NORMS:
        return []
    if step.op in _SKIP_NORMS:
        return [name for name in step.outputs[3:] if name]
    return [port.value for port in step.writes]


class _Rewriter:
    def __init__(self, flow: Flow, scratch: Scratch) -> None:
        self.flow, self.scratch, self.build = flow, scratch, edit.Builder(flow.model)
        self.steps = {step.key: step for step in flow.steps}
        self.renames: dict[str, str] = {}
        self.factors: set[str] = set()
        self.made: dict[tuple[str, int], str] = {}
        self.origins: dict[str, tuple[str, float]] = {}

    def rewrite(self, stream: _Stream, bits: int) -> None:
        # Scaled values get new names, so that nothing takes them for the reference's.
        for value in sorted(stream.values):
            self.made[value, bits] = self._new_name(value, bits)
        for found, positions in stream.steps.items():
            node = self.steps[found.key].node
            for at in set(positions):
                if name := walk.input_at(found.node, at):
                    node.input[at] = self._scaled(name, bits)
            if 0 in positions and (found.op in _NORMS or found.op in _SKIP_NORMS):
                default = 1e-12 if found.op in _SKIP_NORMS else 1e-5
                edit.set_attribute(node, "epsilon", walk.attribute(node, "epsilon", default) / 4**bits)
                if found.op in _NORMS:
                    del node.output[1:]  # Nothing reads its statistics, which are now those of the scaled value.
            node.output[:] = [self.made[name, bits] if name in stream.values else name for name in node.output]
        for norm in stream.spelled_out:
            guard = self.steps[walk.key(norm.guard)].node
            epsilon_at = int(guard.input[0] == norm.mean.output[0])
            guard.input[epsilon_at] = self._scaled(guard.input[epsilon_at], 2 * bits)
            self.renames |= {name: self._new_name(name, power * bits) for name, power in self._statistics(norm).items()}
        for value in sorted(stream.values):  # For any step that still needs a small value as it was.
            self._multiply(self.made[value, bits], 2.0**bits, value, beside=value)
            for reader in self.flow.readers.get(value, ()):
                if reader.op in SIZES:
                    reader.node.input[0] = self.made[value, bits]

    def finish(self) -> ModelProto:
        model = self.flow.model
        edit.rename(model, self.renames)
        sort_scopes(model)
        prune(model, only={value for value, _ in self.made} | self.factors)
        self.scratch.settle(model)
        return model

    def _new_name(self, value: str, bits: int) -> str:
        name = self.build.names.fresh(f"{value}_scaled")
        self.origins[name] = (value, 2.0**-bits)
        return name

    def _statistics(self, norm: norms.RmsDivision) -> dict[str, int]:
        """The values from the square up to the divisor, each with the power of the stream that it grows with."""
        steps = self.flow.upstream([norm.divisor], lambda step: norm.value not in step.outputs)
        powers = {step.key: 0 if self.flow.is_constant(step.key) else 1 for step in steps}
        powers |= dict.fromkeys((norm.mean.input[0], norm.mean.output[0], norm.guard.output[0]), 2)
        return powers | {norm.divisor: -1 if norm.is_inverse else 1}

    def _scaled(self, value: str, bits: int) -> str:
        if (value, bits) not in self.made:
            name = self.made[value, bits] = self._new_name(value, bits)
            stored = self.flow.stored.get(value)
            if stored and stored.is_fixed:
                tensor = edit.copy(stored.tensor)
                tensor.name = name
                tensors.convert(tensor, TensorProto.FLOAT, bits)
                edit.add_initializer(self.flow.model, stored.graph, tensor)
            else:
                self._multiply(value, 2.0**-bits, name, beside=value)
        return self.made[value, bits]

    def _multiply(self, source: str, factor: float, output: str, beside: str) -> None:
        self.factors.add(constant := self.build.constant(factor, name="power_of_two"))
        self.build("Mul", source, constant, output=output)
        self.flow.home[beside].node.extend(self.build.take())
