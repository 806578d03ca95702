"""Measures each product's matrix work on real inputs."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision.work import Extent, matrix_steps, multiply_adds, operands
from onnx_fp16.simulation.taps import Taps, flat
from onnx_fp16.verification.judge import Judge

_SAMPLES = 4


def measure_work(judge: Judge, flow: Flow) -> dict[str, float]:
    """Multiply-adds by step, over the first few samples. A loop's body counts once."""
    steps = matrix_steps(flow, judge.target.half)
    taps = Taps({name: _extent for step in steps for name in operands(step)})
    work: dict[str, float] = defaultdict(float)
    with judge.open_for_measuring(flow.model, taps.attach) as runner:
        for sample in judge.evidence.samples[:_SAMPLES]:
            read = taps.read(runner, sample.feed.load())
            extents = {name: Extent(*map(float, found)) for name, found in read.items() if found[0] >= 0}
            for step in steps:
                if extents.keys() >= set(operands(step)):  # Not so in a branch that was not taken.
                    work[step.key] += multiply_adds(step, extents)
    return dict(work)


def _extent(build: edit.Builder, value: str) -> list[tuple[str, int]]:
    size, shape = (build("Cast", build(op, value), to=TensorProto.FLOAT) for op in ("Size", "Shape"))
    one = build.constant([1])  # Stands in for the axes of a scalar.
    first = build("Gather", build("Concat", shape, one, axis=0), build.constant([0], np.int64))
    last = build("Gather", build("Concat", one, shape, axis=0), build("Shape", shape))
    return [(flat(build, size), 1), (first, 1), (last, 1)]
