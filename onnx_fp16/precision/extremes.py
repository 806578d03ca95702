"""Follows constants that are beyond the half type's range to where they stop mattering.

If such a constant is a mask, a smaller one stands in for it; `masks.py` decides that. Otherwise all that it reaches
stays in fp32.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import SIZES
from onnx_fp16.precision import masks
from onnx_fp16.precision.facts import Facts


@dataclass(frozen=True)
class Extreme:
    """Constants beyond the range, with all that they reach together."""

    sources: list[str]
    peak: float
    """0 if they are all infinite, which the half type can hold."""
    steps: list[Step]
    values: frozenset[str]
    stand_in: float | None
    """The magnitude that serves as well, if there is one."""


def find_extremes(facts: Facts) -> list[Extreme]:
    flow = facts.flow
    sources = [
        name
        for name, stats in facts.stats.items()
        if (facts.reaches_the_limit(name) or stats.has_infinity) and name not in flow.inputs
    ]
    if not sources:
        return []
    values = {*sources, *(port.value for step in masks.carriers(facts, sources) for port in step.writes)}

    def links(step: Step) -> list[str]:
        return [name for name in (*step.inputs, *step.outputs) if name in values]

    touched = [step for step in flow.steps if step.op not in SIZES and links(step)]
    smaller_masks = masks.reach_of_masks_that_fit(facts)
    found = []
    for steps in flow.regions(touched, links):
        reached = frozenset(name for step in steps for name in links(step))
        own = sorted(name for name in reached if name in facts.stats)
        peak = max((facts.stats[name].peak for name in own if facts.reaches_the_limit(name)), default=0.0)
        if _are_far_bounds(facts, steps, reached):
            stand_in: float | None = facts.half.largest
        else:
            taken = max(smaller_masks.get(name, 0.0) for name in reached)
            stand_in = masks.stand_in(facts, own, steps, reached, taken)
        if stand_in or peak != facts.half.largest:  # Otherwise it is a real value that just fits.
            found.append(Extreme(own, peak, steps, reached, stand_in))
    return found


def _are_far_bounds(facts: Facts, steps: list[Step], values: frozenset[str]) -> bool:
    """Whether the constants are only limits of a Clip that no value of the half type can reach."""
    for step in steps:
        if step.op != "Clip" or step.inputs[0] in values:
            return False
        for at, name in enumerate(step.inputs):
            limit = facts.flow.scalar(name)
            if name in values and (limit is None or (limit > 0) != (at == 2)):
                return False
    return True
