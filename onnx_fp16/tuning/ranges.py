"""Measures the range of every fp32 value on the samples and probes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.progress import advance
from onnx_fp16.runtime.judge import Judge
from onnx_fp16.runtime.taps import Taps, flat

_SINGULAR_AT_ZERO = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0}


@dataclass(frozen=True)
class Range:
    high: float
    low: float
    least: float
    """The smallest magnitude that is not zero. Measured only where a zero does harm."""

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
    taps = Taps({name: _with_least if name in singular else _bounds for name in values})
    samples = [*judge.evidence.samples, *judge.evidence.probes]
    greatest: dict[str, np.ndarray] = {}
    with judge.open_reference(flow.model, taps.attach) as runner:
        for done, sample in enumerate(samples):
            advance("measure ranges", done, len(samples))
            for name, found in taps.read(runner, sample.feed.load()).items():
                greatest[name] = np.fmax(greatest.get(name, found), found)
    return {
        name: Range(float(found[0]), -float(found[1]), -float(found[2]) if len(found) > 2 else np.inf)
        for name, found in greatest.items()
        if found[:2].max() > -np.inf
    }


def _bounds(build: edit.Builder, value: str) -> list[tuple[str, int]]:
    """Minima are negated, since taps keep the greatest of each number."""
    elements = flat(build, value)
    return [(build("ReduceMax", elements), 1), (build("Neg", build("ReduceMin", elements)), 1)]


def _with_least(build: edit.Builder, value: str) -> list[tuple[str, int]]:
    sizes = build("Abs", flat(build, value))
    zeros = build("Cast", build("Not", build("Greater", sizes, build.constant(0))), to=TensorProto.FLOAT)
    return [*_bounds(build, value), (build("Neg", build("ReduceMin", build("Add", sizes, zeros))), 1)]
