"""Measures each product's matrix work on real inputs."""

from __future__ import annotations

from collections import Counter

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import edit
from onnx_fp16.precision.flow import Flow
from onnx_fp16.precision.work import Extent, matrix_steps, multiply_adds, operands
from onnx_fp16.runtime.judge import Judge
from onnx_fp16.runtime.taps import Taps, flat

_SAMPLES = 4


def measure_work(judge: Judge, flow: Flow) -> dict[str, float]:
    """Multiply-adds by step, over the first few samples. A loop's body counts once."""
    steps = matrix_steps(flow)
    taps = Taps({name: _extent for step in steps for name in operands(step)})
    work: Counter[str] = Counter()
    with judge.open_reference(flow.model, taps.attach) as runner:
        for sample in judge.evidence.samples[:_SAMPLES]:
            read = taps.read(runner, sample.feed.load())
            extents = {name: Extent(*map(float, found)) for name, found in read.items() if found[0] >= 0}
            work.update(
                {step.key: multiply_adds(step, extents) for step in steps if extents.keys() >= set(operands(step))}
            )
    return dict(work)


def _extent(build: edit.Builder, value: str) -> list[tuple[str, int]]:
    size, shape = (build("Cast", build(op, value), to=TensorProto.FLOAT) for op in ("Size", "Shape"))
    one = build.constant([1])  # Stands in for the axes of a scalar.
    first = build("Gather", build("Concat", shape, one, axis=0), build.constant([0], np.int64))
    last = build("Gather", build("Concat", one, shape, axis=0), build("Shape", shape))
    return [(flat(build, size), 1), (first, 1), (last, 1)]
