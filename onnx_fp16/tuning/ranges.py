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
from onnx_fp16.runtime.kernels import held_values, holds_values
from onnx_fp16.runtime.taps import Taps, flat

_SINGULAR_AT_ZERO = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0}


@dataclass(frozen=True)
class Range:
    high: float
    low: float
    least: float
    """The smallest magnitude that is not zero. Measured only where a zero does harm."""
    inner: float
    """The peak of what CUDA's kernel holds in fp16 on the way to this value."""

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
    fused = {step.key: step.node for step in flow.steps if holds_values(step.node)}

    def tap(build: edit.Builder, value: str) -> list[tuple[str, int]]:
        numbers = _bounds(build, value) + ([_least(build, value)] if value in singular else [])
        for held in held_values(build, fused[value]) if value in fused else ():
            numbers += _bounds(build, held)
        return [(number, 1) for number in numbers]

    taps = Taps(dict.fromkeys(values, tap))
    samples = [*judge.evidence.samples, *judge.evidence.probes]
    greatest: dict[str, np.ndarray] = {}
    with judge.open_reference(flow.model, taps.attach) as runner:
        for done, sample in enumerate(samples):
            advance("measure ranges", done, len(samples))
            for name, found in taps.read(runner, sample.feed.load()).items():
                greatest[name] = np.fmax(greatest.get(name, found), found)
    return {
        name: Range(
            high=float(found[0]),
            low=-float(found[1]),
            least=-float(found[2]) if name in singular else np.inf,
            inner=float(found[2 + (name in singular) :].max(initial=0)),
        )
        for name, found in greatest.items()
        if found[:2].max() > -np.inf
    }


def _bounds(build: edit.Builder, value: str) -> list[str]:
    """Minima are negated, since taps keep the greatest of each number."""
    elements = flat(build, value)
    return [build("ReduceMax", elements), build("Neg", build("ReduceMin", elements))]


def _least(build: edit.Builder, value: str) -> str:
    sizes = build("Abs", flat(build, value))
    zeros = build("Cast", build("Not", build("Greater", sizes, build.constant(0))), to=TensorProto.FLOAT)
    return build("Neg", build("ReduceMin", build("Add", sizes, zeros)))
