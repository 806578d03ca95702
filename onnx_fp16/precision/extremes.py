"""Follows constants that are beyond fp16's range to where they stop mattering.

If all such a constant does is to knock positions out of a Softmax or a maximum, it is a mask, and a
smaller one does the same. That is known from the graph, since unpadded samples never show it.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import COMPARISONS, MOVES, SIZES, ops
from onnx_fp16.precision.facts import Facts

STAND_IN = 30000.0
"""Two such masks and their scores still add up to a finite number."""

_CARRIERS = MOVES | ops("Add Sub Sum Neg Min Max Mul Div Clip ReduceMax ReduceMin MaxPool GlobalMaxPool")
_ABSORBERS = COMPARISONS | ops(
    """Softmax Exp Sigmoid Tanh ArgMax ArgMin ReduceLogSumExp IsInf IsNaN Attention
    ms.Attention ms.MultiHeadAttention ms.GroupQueryAttention ms.BiasSoftmax"""
)


@dataclass(frozen=True)
class Extreme:
    """Constants beyond the range, with all that they reach together."""

    sources: list[str]
    peak: float
    """0 if they are all infinite, which fp16 can hold."""
    steps: list[Step]
    values: frozenset[str]
    stand_in: float | None
    """The magnitude that serves as well, if this is a mask."""


def find_extremes(facts: Facts) -> list[Extreme]:
    flow = facts.flow
    sources = [
        name
        for name, stats in facts.stats.items()
        if (stats.peak > facts.half.largest or stats.has_infinity) and name not in flow.inputs
    ]
    carriers = flow.downstream(sources, lambda step, value: _carries(facts, step, value))
    values = {*sources, *(port.value for step in carriers for port in step.writes)}

    def links(step: Step) -> list[str]:
        return [name for name in (*step.inputs, *step.outputs) if name in values]

    touched = [step for step in flow.steps if step.op not in SIZES and links(step)] if values else []
    found = []
    for steps in flow.regions(touched, links):
        reached = frozenset(name for step in steps for name in links(step))
        own = sorted(name for name in reached if name in facts.stats)
        peak = max((facts.stats[name].peak for name in own if facts.is_too_big(name)), default=0.0)
        found.append(Extreme(own, peak, steps, reached, _stand_in(facts, own, steps, reached)))
    return found


def _carries(facts: Facts, step: Step, value: str) -> bool:
    if step.op == "Cast":
        return bool(step.writes)
    if step.op not in _CARRIERS or value not in step.data:
        return False
    if step.op in ("Clip", "Div"):
        return value == step.inputs[0]
    # Times an activation it is a real weight, and the product may be of any size.
    return step.op != "Mul" or all(name == value or name not in facts.activations for name in step.inputs)


def _stand_in(facts: Facts, sources: list[str], steps: list[Step], values: frozenset[str]) -> float | None:
    if all(step.op == "Clip" and step.inputs[0] not in values for step in steps):
        limits = [
            (facts.flow.scalar(name), at) for step in steps for at, name in enumerate(step.inputs) if name in values
        ]
        if all(limit is not None and (limit > 0) == (at == 2) for limit, at in limits):
            return facts.half.largest  # A bound that no fp16 value can reach.
    if any(facts.stats[name].ordinary_peak > facts.half.largest for name in sources):
        return None
    if not values.isdisjoint(facts.flow.outputs):
        return None
    for step in steps:
        carried = all(port.value in values for port in step.writes) and bool(step.writes)
        if not carried and not _absorbs(facts, step, values):
            return None
    return STAND_IN


def _absorbs(facts: Facts, step: Step, values: frozenset[str]) -> bool:
    if step.op == "Cast":
        return facts.flow.types.get(step.key) == "tensor(bool)"
    return step.op in _ABSORBERS or (step.op == "Clip" and step.inputs[0] not in values)
