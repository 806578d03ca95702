"""Carries a residual stream that passes the half type's range as a smaller copy of itself.

A normalisation gives the same for `x / 2**k` as for `x`, if its epsilon is divided by `4**k`. So where the large values
are read only through normalisations, all of them can be divided by one power of two, which changes no digit:

    x1 = Add(x0, Conv(h, w, b))                x1' = Add(Mul(x0, 2**-k), Conv(h, w / 2**k, b / 2**k))
    y = LayerNormalization<epsilon=e>(x1)      y = LayerNormalization<epsilon=e / 4**k>(x1')

This is an fp32 rewrite. The stream then fits the half type, and needs no casts. A stream is grown from one large
value, through the steps whose result scales with their inputs. It is left alone if any other step reads a large value
of it. That includes a spelled-out normalisation, which needs its casts anyway.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import ModelProto, TensorProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import CONTROL, LOOKUPS, MOVES, SIZES, ops
from onnx_fp16.graph.order import sort_nodes
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.precision.planner import Planner
from onnx_fp16.storage import tensors
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.tuning.overflow import HEADROOM, bits_over, linear_positions, peaks_without_masks
from onnx_fp16.tuning.ranges import Range

_SPARE_BITS = 2
_MOST_BITS = 24  # Beyond this, an epsilon would leave fp32's range, and the small values the half type's.

_ALL_DATA = (MOVES - CONTROL - {"Dropout"}) | ops("Add Sub Sum Max Min")
_FIRST_INPUT = ops("Resize Relu LeakyRelu Neg Abs AveragePool GlobalAveragePool MaxPool")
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
class Rescaled:
    model: ModelProto
    notes: list[str]
    """One for each stream."""


@dataclass
class _Stream:
    values: set[str] = field(default_factory=set)
    """Those that are computed times 2**-k."""
    steps: dict[Step, tuple[int, ...]] = field(default_factory=dict)
    """The steps that make or normalise them, each with the positions at which it must read a scaled value."""


def rescale_streams(planner: Planner, ranges: Mapping[str, Range], scratch: Scratch) -> Rescaled | None:
    """A copy of the planner's model with its large streams scaled down. None if it has no such stream."""
    flow, half = planner.flow, planner.facts.half
    peaks, limit = peaks_without_masks(planner, ranges), half.largest / HEADROOM
    finder = _Finder(planner, {name for name, peak in peaks.items() if peak > limit})
    streams: list[tuple[_Stream, int]] = []
    notes = []
    for norm in (step for step in flow.steps if step.op in _NORMS or step.op in _SKIP_NORMS):
        stream = finder.grow(max(norm.inputs[: 1 + (norm.op in _SKIP_NORMS)], key=lambda name: peaks.get(name, 0)))
        if stream is None:
            continue
        peak = max(peaks.get(name, 0.0) for name in stream.values)
        # A fused normalisation also holds the mean square of the stream in the half type.
        square = max((ranges[step.key].inner for step in stream.steps if step.key in ranges), default=0.0)
        if max(peak / limit, math.sqrt(square / limit)) < 2**_MOST_BITS:
            bits = max(bits_over(peak, limit), math.ceil(bits_over(square, limit) / 2)) + _SPARE_BITS
            streams.append((stream, bits))
            notes.append(f"The stream into {walk.label(norm.node)!r} reaches {peak:.1e}, so it is divided by 2^{bits}.")
    if not streams:
        return None

    rewriter = _Rewriter(Flow(edit.copy(flow.model)), scratch)
    for stream, bits in streams:
        rewriter.rewrite(stream, bits)
    return Rescaled(rewriter.finish(), notes)


class _Finder:
    def __init__(self, planner: Planner, large: set[str]) -> None:
        self.facts, self.flow, self.large = planner.facts, planner.flow, large
        self.protected = planner.selection.protected
        self.seen: set[str] = set()
        self.taken: set[Step] = set()

    def grow(self, start: str) -> _Stream | None:
        """The stream that the value is part of. None if it is not large, has been looked at, or cannot be scaled."""
        if start not in self.large or start in self.seen:
            return None
        self.seen.add(start)
        stream, pending = _Stream(), [start]
        while pending:
            value = pending.pop()
            if value not in stream.values:
                more = self._add(stream, value)
                if more is None:
                    self.seen |= stream.values
                    return None
                pending += more
        self.seen |= stream.values
        if not self.taken.isdisjoint(stream.steps) or any(step.key in self.protected for step in stream.steps):
            return None
        self.taken.update(stream.steps)
        return stream

    def _add(self, stream: _Stream, value: str) -> list[str] | None:
        """Add the value, with its maker and its readers. Returns the values that must follow, or None if it cannot."""
        maker = self.flow.producer.get(value)
        if maker is None or value in self.flow.outputs:
            return None
        stream.values.add(value)
        joined = []
        if maker.op in _NORMS and value == maker.key:  # Its gain and its bias can take the factor.
            stream.steps[maker] = (*stream.steps.get(maker, ()), 1, 2)
        elif maker not in stream.steps:
            positions = self._weights_of(maker) or self._data_of(maker)
            if positions is None or value not in _scaled_outputs(maker):
                return None
            stream.steps[maker] = positions
            joined.append(maker)

        for reader in self.flow.readers.get(value, ()):
            if reader.op in _NORMS and value not in reader.inputs[1:]:
                stream.steps[reader] = (0, *stream.steps.get(reader, ()))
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
        more = [name for name in read if name in self.large or self._is_private_layer_output(name)]
        return more + [name for step in joined for name in _scaled_outputs(step)]

    def _is_private_layer_output(self, value: str) -> bool:
        step = self.flow.producer.get(value)
        if step is None or len(self.flow.readers[value]) > 1 or value in self.flow.outputs:
            return False
        weight = self.facts.stats.get(step.inputs[positions[0]]) if (positions := self._weights_of(step)) else None
        return weight is not None and weight.rms > 1  # Smaller ones would lose digits.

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
        if step.op in _ALL_DATA:
            return tuple(at for at, name in enumerate(step.inputs) if name in step.data)
        if step.op in _FIRST_INPUT or (step.op in ("Mul", "Div") and self.flow.is_constant(step.inputs[1])):
            return (0,)
        return (1,) if step.op == "Mul" and self.flow.is_constant(step.inputs[0]) else None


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
        self.made: dict[tuple[str, int], str] = {}

    def rewrite(self, stream: _Stream, bits: int) -> None:
        # Scaled values get new names, so that nothing takes them for the reference's.
        for value in sorted(stream.values):
            self.made[value, bits] = self.build.names.fresh(f"{value}_scaled")
        for found, positions in stream.steps.items():
            node = self.steps[found.key].node
            for at in set(positions):
                if name := walk.input_at(found.node, at):
                    node.input[at] = self._scaled(name, bits)
            if 0 in positions and (found.op in _NORMS or found.op in _SKIP_NORMS):
                default = 1e-12 if found.op in _SKIP_NORMS else 1e-5
                edit.set_attribute(node, "epsilon", walk.attribute(node, "epsilon", default) / 4**bits)
            node.output[:] = [self.made[name, bits] if name in stream.values else name for name in node.output]
        for value in sorted(stream.values):  # For any step that still needs a small value as it was.
            self._multiply(self.made[value, bits], 2.0**bits, value, beside=value)
            for reader in self.flow.readers.get(value, ()):
                if reader.op in SIZES:
                    reader.node.input[0] = self.made[value, bits]

    def finish(self) -> ModelProto:
        model = self.flow.model
        for graph in walk.graphs(model.graph):
            sort_nodes(graph)
        prune(model, only={value for value, _ in self.made})
        self.scratch.settle(model)
        return model

    def _scaled(self, value: str, bits: int) -> str:
        if (value, bits) not in self.made:
            name = self.made[value, bits] = self.build.names.fresh(f"{value}_scaled")
            stored = self.flow.stored.get(value)
            if stored and stored.is_fixed:
                tensor = TensorProto()
                tensor.CopyFrom(stored.tensor)
                tensor.name = name
                tensors.convert(tensor, TensorProto.FLOAT, bits)
                edit.add_initializer(self.flow.model, stored.graph, tensor)
            else:
                self._multiply(value, 2.0**-bits, name, beside=value)
        return self.made[value, bits]

    def _multiply(self, source: str, factor: float, output: str, beside: str) -> None:
        self.build("Mul", source, self.build.constant(factor, name="power_of_two"), output=output)
        self.flow.home[beside].node.extend(self.build.take())
