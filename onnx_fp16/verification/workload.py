"""Measures each product's matrix work on real inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.precision.work import Extent, matrix_steps, multiply_adds, operands
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.feeds import Feed, arrays
from onnx_fp16.samples.cost import Cost, cost_from_counts
from onnx_fp16.simulation.taps import Taps, flat

if TYPE_CHECKING:
    from onnx_fp16.verification.judge import Judge

_SAMPLES = 4


@dataclass(frozen=True)
class Workload:
    work: dict[str, float]
    """Multiply-adds by step. A loop's body counts once."""
    elements: dict[str, float]
    """The size of each float value that is computed."""


def measure_work(judge: Judge, flow: Flow) -> dict[str, float]:
    """Multiply-adds by step, on a sample of middling size."""
    return _measure(judge.backend, flow, _chosen(judge, flow, rank=0.5), ()).work


def sketch_workload(judge: Judge, flow: Flow) -> Workload:
    """On the smallest sample."""
    return _measure(judge.backend, flow, _chosen(judge, flow, rank=0), _computed_floats(flow))


def measure_cost(backend: Backend, flow: Flow, feed: Feed) -> Cost:
    """Unlike an estimate, it sees into branches, and past operators whose shapes ONNX cannot infer."""
    found = _measure(backend, flow, [feed], _computed_floats(flow))
    given = sum(array.size for value in feed.values() for array in arrays(value))
    return cost_from_counts(flow, sum(found.work.values()), sum(found.elements.values()), given)


def _computed_floats(flow: Flow) -> list[str]:
    return [name for name in flow.producer if flow.types.get(name) == FLOAT]


def _chosen(judge: Judge, flow: Flow, rank: float) -> list[Feed]:
    """The sample of this rank by size. A model with branches gets several, since one sample takes only one branch."""
    if any(step.op == "If" for step in flow.steps):
        return [sample.feed.load() for sample in judge.evidence.samples[:_SAMPLES]]
    by_size = sorted(judge.evidence.samples, key=lambda sample: sample.elements)
    return [by_size[int(rank * (len(by_size) - 1))].feed.load()]


def _measure(backend: Backend, flow: Flow, feeds: Iterable[Feed], sized: Sequence[str]) -> Workload:
    steps = matrix_steps(flow, backend.target.half)
    multiplied = {name for step in steps for name in operands(step)}
    taps = Taps(dict.fromkeys(sized, _size) | dict.fromkeys(multiplied, _extent))
    work: dict[str, float] = defaultdict(float)
    elements: dict[str, float] = defaultdict(float)
    with backend.open_for_measuring(flow.model, {}, taps.attach) as runner:
        for feed in feeds:
            read = taps.read(runner.run, feed)
            extents = {name: Extent(*map(float, read[name])) for name in multiplied & read.keys() if read[name][0] >= 0}
            for step in steps:
                if extents.keys() >= set(operands(step)):  # Not so in a branch that was not taken.
                    work[step.key] += multiply_adds(step, extents)
            for name in read.keys() & sized:
                elements[name] += max(float(read[name][0]), 0.0)
    return Workload(dict(work), dict(elements))


def _size(build: edit.Builder, value: str) -> list[tuple[str, int]]:
    return [(flat(build, build("Cast", build("Size", value), to=TensorProto.FLOAT)), 1)]


def _extent(build: edit.Builder, value: str) -> list[tuple[str, int]]:
    size, shape = (build("Cast", build(op, value), to=TensorProto.FLOAT) for op in ("Size", "Shape"))
    one = build.constant([1])  # Stands in for the axes of a scalar.
    first = build("Gather", build("Concat", shape, one, axis=0), build.constant([0], np.int64))
    last = build("Gather", build("Concat", one, shape, axis=0), build("Shape", shape))
    return [(flat(build, size), 1), (first, 1), (last, 1)]
