"""Quantised patterns, which stay whole. The planner also gives a dequantised weight and its product one precision."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_fp16.graph.flow import Step
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep
from onnx_fp16.storage import tensors

RULE = "quantisation"
_WIDEST_GRID = 256  # From one end of an 8-bit grid to the other.


def quantised_values(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    half = facts.half
    reason = f"belongs to a quantised pattern, and rounding by {half.rounding_text} would move its grid"
    yield from ((step, Keep(RULE, reason, exact=True)) for step in facts.quantised.on_a_grid)
    reason = f"a sum of int8 products passes {half.largest:g}, and its scale is below {half.smallest_normal:.1e}"
    yield from ((step, Keep(RULE, reason, exact=True)) for step in facts.quantised.after_integer_sums)


def quantised_weights(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """Rounding a scale changes each weight by no more than rounding the weight would, if the scale is in range."""
    keep = Keep(RULE, f"the scales of its quantised weight do not fit {facts.half.label}", exact=True)
    for step, pattern in facts.quantised.weights.items():
        if not _has_scales_that_fit(facts, step):
            yield from ((each, keep) for each in (step, *pattern))


def nothing_to_gain(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    if facts.has_nothing_to_gain:
        keep = Keep(RULE, f"the model computes in integers, so {facts.half.label} would only add errors", exact=True)
        yield from ((step, keep) for step in facts.flow.steps)


def _has_scales_that_fit(facts: Facts, step: Step) -> bool:
    flow, half = facts.flow, facts.half
    if step not in facts.flexible or not flow.is_constant(step.inputs[1]) or "int32" in flow.types[step.inputs[0]]:
        return False
    if facts.stats[step.inputs[1]].peak * _WIDEST_GRID > half.largest:
        return False
    scales = tensors.to_array(flow.stored[step.inputs[1]].tensor)
    lost = np.linalg.norm(scales - scales.astype(half.dtype).astype(np.float32))
    return bool(lost <= half.epsilon * np.linalg.norm(scales))
