"""Measures the range of every fp32 value on the samples and probes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.progress import advance
from onnx_fp16.simulation.taps import Taps, flat
from onnx_fp16.targets import Target
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.sample import Sample

_SINGULAR_AT_ZERO = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0}
"""For each operator, the position of the input that must not become zero."""

_NEARLY_ALL = 0.8


@dataclass(frozen=True)
class Range:
    high: float
    low: float
    least: float
    """The smallest magnitude that is not zero. Measured only where a zero does harm."""
    inner: float
    """The peak of what the target's kernel holds in the half type on the way to this value."""

    @property
    def peak(self) -> float:
        return max(self.high, -self.low, 0.0)


def singular_input(step: Step) -> str:
    """The input that must not become zero; empty if there is none."""
    return step.inputs[_SINGULAR_AT_ZERO[step.op]] if step.op in _SINGULAR_AT_ZERO else ""


Origins = Mapping[str, tuple[str, float]]
"""For each new value of a rewritten graph, the old value that it is a multiple of, and the factor, a power of two."""


@dataclass(frozen=True)
class Readings:
    """What was measured in one graph: for each value, the greatest of each number that its tap gives."""

    samples: frozenset[Sample] = frozenset()
    usual: Mapping[str, np.ndarray] = field(default_factory=dict)
    on_margin_probes: Mapping[str, np.ndarray] = field(default_factory=dict)

    def ranges(self, flow: Flow, target: Target) -> dict[str, Range]:
        """Values that never held anything, as in a branch not taken, are left out."""
        singular, ranges = _singular_values(flow), {}
        for name in _measured_values(flow):
            found = self.usual.get(name)
            if found is not None and (margin := self.on_margin_probes.get(name)) is not None:
                # The probe is the headroom, so its peaks count only if they come close to overflowing.
                found = np.fmax(found, np.where(margin < _NEARLY_ALL * target.half.largest, -np.inf, margin))
            if found is not None and found[:2].max() > -np.inf:
                high, negated_low, *rest = found.tolist()
                least = -rest.pop(0) if name in singular else np.inf
                ranges[name] = Range(high, -negated_low, least, inner=float(np.max(rest, initial=0)))
        return ranges

    def carried_over(self, flow: Flow, origins: Origins, target: Target) -> Readings | None:
        """Those of the rewritten graph in `flow`, with no run. None if some of them do not follow from these."""
        fused = [step for step in flow.steps if step.op in target.inner_values]
        if any(name in origins for step in fused for name in (*step.inputs, *step.outputs)):
            return None
        sources = {name: origins.get(name, (name, 1.0)) for name in _measured_values(flow)}
        if any(old not in self.usual for old, _ in sources.values()):
            return None
        singular = _singular_values(flow)

        def scaled(greatest: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            new = {name: greatest[old] * factor for name, (old, factor) in sources.items() if old in greatest}
            return new | {name: new[name][: 2 + (name in singular)] for name in new.keys() & origins.keys()}

        return Readings(self.samples, scaled(self.usual), scaled(self.on_margin_probes))


def measure_ranges(judge: Judge, flow: Flow) -> dict[str, Range]:
    return take_readings(judge, flow).ranges(flow, judge.target)


def take_readings(judge: Judge, flow: Flow, earlier: Readings | None = None) -> Readings:
    """On the samples and probes. Those that gave the `earlier` readings of the same graph are not run again."""
    everything = [*judge.evidence.samples, *judge.evidence.probes]
    if earlier is None or not earlier.samples.issubset(everything):
        earlier = Readings()
    samples = [sample for sample in everything if sample not in earlier.samples]
    if not samples:
        return earlier
    taps = _taps(flow, judge.target)
    usual, on_margin_probes = dict(earlier.usual), dict(earlier.on_margin_probes)
    with judge.open_for_measuring(flow.model, taps.attach) as runner:
        readings = taps.read_each(runner.run_each, (sample.feed.load() for sample in samples))
        for done, sample in enumerate(samples):
            advance("measure ranges", done, len(samples))
            greatest = on_margin_probes if sample.change and sample.change.is_margin else usual
            for name, found in next(readings).items():
                greatest[name] = np.fmax(greatest.get(name, found), found)
    return Readings(frozenset(everything), usual, on_margin_probes)


def _measured_values(flow: Flow) -> list[str]:
    named = (*flow.inputs, *flow.producer)
    return [name for name in named if flow.types.get(name) == FLOAT and name not in flow.stored]


def _singular_values(flow: Flow) -> set[str]:
    return set(map(singular_input, flow.steps))


def _taps(flow: Flow, target: Target) -> Taps:
    singular = _singular_values(flow)
    fused = {step.key: step for step in flow.steps if step.op in target.inner_values}

    def tap(build: edit.Builder, value: str) -> list[tuple[str, int]]:
        """The bounds, then the least magnitude if that matters, then the bounds of each inner value."""
        numbers = _bounds(build, value)
        if value in singular:
            numbers.append(_least(build, value))
        if step := fused.get(value):
            for inner in target.inner_values[step.op](build, step.node):
                numbers += _bounds(build, inner)
        return [(number, 1) for number in numbers]

    return Taps(dict.fromkeys(_measured_values(flow), tap))


def _bounds(build: edit.Builder, value: str) -> list[str]:
    """Minima are negated, since taps keep the greatest of each number."""
    elements = flat(build, value)
    return [build("ReduceMax", elements), build("Neg", build("ReduceMin", elements))]


def _least(build: edit.Builder, value: str) -> str:
    """Zeros count as ones, so that they are not the minimum."""
    sizes = build("Abs", flat(build, value))
    zeros = build("Cast", build("Not", build("Greater", sizes, build.constant(0))), to=TensorProto.FLOAT)
    return build("Neg", build("ReduceMin", build("Add", sizes, zeros)))
