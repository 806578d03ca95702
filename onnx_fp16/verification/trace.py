"""Follows the error along the graph, to name the node where an output starts to go wrong.

Keeping every value of both models would take too much memory. So each float value is reduced to a sketch inside
the graph: a flag that says whether it overflowed, and 512 of its elements, taken from the same places in both.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.simulation.taps import Taps, flat
from onnx_fp16.storage.stats import MASK_MAGNITUDE
from onnx_fp16.verification.compare.error import relative_error
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.sample import Sample

_SPREAD = 512  # Elements compared of each value.


def trace_errors(judge: Judge, candidate: Flow, sample: Sample) -> dict[str, float]:
    """The relative error of each float value of the candidate: infinite for a new NaN or infinity.

    A value whose name the reference lacks is listed only if it is not finite.
    """
    expected, actual = (_sketches(judge, flow, sample) for flow in (judge.reference, candidate))
    errors = {}
    for name, sketch in actual.items():
        overflows, reference = sketch[0] > 0, expected.get(name)
        if overflows and (reference is None or reference[0] <= 0):
            errors[name] = math.inf
        elif reference is not None and np.isfinite(sketch[0]):
            ordinary = np.abs(reference[1:]) < MASK_MAGNITUDE
            errors[name] = relative_error(reference[1:][ordinary], sketch[1:][ordinary], judge.config.atol)
    return errors


def first_bad_step(
    candidate: Flow, errors: dict[str, float], output: str, tolerance: float, on_gpu: bool
) -> Step | None:
    """The earliest bad step that reaches the output through bad values alone. None if the trace shows no fault.

    An infinity that a later node absorbs, as Tanh does with GELU's cube, is not on such a path.
    """
    bad = {name for name, error in errors.items() if error > tolerance}
    # The trace is simulated, and may not repeat what went wrong on the GPU.
    if on_gpu and output in errors and output not in bad:
        return None
    start = candidate.producer.get(output)
    if start and start.op == "Cast":  # It only brings the result to the output's type.
        start = candidate.producer.get(start.inputs[0], start)

    def is_suspect(step: Step) -> bool:
        measured = [name for name in step.outputs if name in errors]
        return step is start or not measured or not bad.isdisjoint(measured)

    path = set(candidate.upstream([start.key] if start else [], is_suspect, lambda step: step.inputs))
    return next((step for step in candidate.steps if step in path and not bad.isdisjoint(step.outputs)), start)


def _sketches(judge: Judge, flow: Flow, sample: Sample) -> dict[str, np.ndarray]:
    values = [name for name in flow.producer if flow.types.get(name) in (FLOAT, judge.target.half.tensor_type)]
    taps = Taps(dict.fromkeys(values, _sketch))
    with judge.open_for_measuring(flow.model, taps.attach) as runner:
        return taps.read(runner.run, sample.feed.load())


def _sketch(build: edit.Builder, value: str) -> list[tuple[str, int]]:
    """Whether any element is not finite, and some elements from all over the value."""
    elements = build("Concat", flat(build, value), build.constant([0]), axis=0)  # Never empty.
    zero_if_finite = build("ReduceSum", build("Sub", elements, elements))
    overflows = build("Cast", build("Not", build("Less", zero_if_finite, build.constant(1))), to=TensorProto.FLOAT)
    count = build("Cast", build("Size", value), to=TensorProto.FLOAT)
    fractions = build.constant(np.random.default_rng(0).uniform(0, 0.9999, _SPREAD))
    places = build("Cast", build("Mul", fractions, count), to=TensorProto.INT64)
    return [(overflows, 1), (build("Gather", elements, places), _SPREAD)]
