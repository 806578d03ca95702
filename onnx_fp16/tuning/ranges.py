"""Measures the range of every fp32 value on the samples and probes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.progress import advance
from onnx_fp16.simulation.taps import Taps, flat
from onnx_fp16.verification.judge import Judge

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


def measure_ranges(judge: Judge, flow: Flow) -> dict[str, Range]:
    """Values that never held anything, as in a branch not taken, are left out."""
    values = [
        name for name in (*flow.inputs, *flow.producer) if flow.types.get(name) == FLOAT and name not in flow.stored
    ]
    singular = set(map(singular_input, flow.steps))
    inner_values = judge.target.inner_values
    fused = {step.key: step for step in flow.steps if step.op in inner_values}

    def tap(build: edit.Builder, value: str) -> list[tuple[str, int]]:
        """The bounds, then the least magnitude if that matters, then the bounds of each inner value."""
        numbers = _bounds(build, value)
        if value in singular:
            numbers.append(_least(build, value))
        if step := fused.get(value):
            for inner in inner_values[step.op](build, step.node):
                numbers += _bounds(build, inner)
        return [(number, 1) for number in numbers]

    taps = Taps(dict.fromkeys(values, tap))
    samples = [*judge.evidence.samples, *judge.evidence.probes]
    greatest: dict[str, np.ndarray] = {}
    with judge.open_for_measuring(flow.model, taps.attach) as runner:
        readings = taps.read_each(runner.run_each, (sample.feed.load() for sample in samples))
        for done, sample in enumerate(samples):
            advance("measure ranges", done, len(samples))
            for name, found in next(readings).items():
                if name in greatest and sample.change and sample.change.is_margin:
                    # The probe is the headroom, so its peaks count only if they come close to overflowing.
                    found[found < _NEARLY_ALL * judge.target.half.largest] = -np.inf
                greatest[name] = np.fmax(greatest.get(name, found), found)

    ranges = {}
    for name, found in greatest.items():
        if not found[:2].max() > -np.inf:
            continue
        high, negated_low, *rest = found.tolist()
        least = -rest.pop(0) if name in singular else np.inf
        ranges[name] = Range(high, -negated_low, least, inner=float(np.max(rest, initial=0)))
    return ranges


def _bounds(build: edit.Builder, value: str) -> list[str]:
    """Minima are negated, since taps keep the greatest of each number."""
    elements = flat(build, value)
    return [build("ReduceMax", elements), build("Neg", build("ReduceMin", elements))]


def _least(build: edit.Builder, value: str) -> str:
    """Zeros count as ones, so that they are not the minimum."""
    sizes = build("Abs", flat(build, value))
    zeros = build("Cast", build("Not", build("Greater", sizes, build.constant(0))), to=TensorProto.FLOAT)
    return build("Neg", build("ReduceMin", build("Add", sizes, zeros)))
