"""Stored values that the half type would wipe out. Those that are too big are in `extremes`."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import COMPARISONS, LOOKUPS, MATRIX, MOVES, ops
from onnx_fp16.precision import masks
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep
from onnx_fp16.storage import tensors

# A tiny bias is lost beside what it is added to in fp32 as well, so sums are not here.
_SCALING = MATRIX | LOOKUPS | COMPARISONS | ops("Mul Div Pow")


def vanishing_weights(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    for name in filter(facts.is_too_small, facts.stats):
        reason = f"{name!r} is about {facts.stats[name].rms:.1e}; {facts.half.underflow_text}"
        moves = flow.downstream([name], lambda step, value: step.op in MOVES - LOOKUPS and value in step.data)
        values = [name, *(output for step in moves for output in step.outputs)]
        scaled = [
            step
            for value in values
            for step in flow.readers.get(value, ())
            if step.op in _SCALING and value in step.inputs[:2]
        ]
        if scaled:
            yield from ((step, Keep("weight too small", reason, exact=True)) for step in moves + scaled)


def batchnorm_variance(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    for step in facts.flow.steps:
        if step.op == "BatchNormalization" and step.inputs[4] in facts.stats:
            variances = tensors.to_array(facts.flow.stored[step.inputs[4]].tensor)
            least = float(variances.min(initial=1.0)) + walk.attribute(step.node, "epsilon", 1e-5)
            if least < facts.half.smallest_normal / 8:
                reason = f"divides by a variance of {least:.1e}; {facts.half.underflow_text}"
                yield step, Keep("weight too small", reason, exact=True)


def folded_scales(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    for step in facts.flow.steps:
        alpha, scales = facts.target.folded_scale(facts.flow, step)
        if not abs(facts.half.rounding_ratio(alpha) - 1) < 1e-3:
            reason = f"onnxruntime would round the product's scale of {alpha:.1e} to {facts.half.label}"
            yield from ((scale, Keep("scale out of range", reason)) for scale in scales or [step])


def masks_that_outgrow_the_range(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """A mask such as -1e4 fits the half type, but not once it is divided by a temperature or added to others."""
    flow = facts.flow
    for value, reach in masks.reach_of_masks_that_fit(facts).items():
        maker = flow.producer.get(value)
        if reach > masks.LARGEST_SUM and maker and maker.op in ("Add", "Sub", "Sum", "Mul", "Div"):
            keep = Keep(
                "mask out of range", f"a mask reaches {reach:.1e} beside its scores; {facts.half.overflow_text}"
            )
            for step in (maker, *masks.carriers(facts, [value])):
                yield step, keep
                yield from ((reader, keep) for name in step.outputs for reader in flow.readers.get(name, ()))
