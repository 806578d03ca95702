"""What one run of a model costs, counted and never timed, so that results do not depend on the machine."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.operators import MATRIX, ROUNDINGS
from onnx_fp16.precision.work import shapes_for, work_from_shapes
from onnx_fp16.targets import HalfType

# In seconds of the simulation, on two ordinary cores.
_EACH_RUN = 3e-4
_EACH_NODE = 2e-6
_EACH_WEIGHT = 1e-9
_EACH_MULTIPLY_ADD = 3e-11
_EACH_COMPUTED_ELEMENT = 1e-9
_EACH_INPUT_ELEMENT = 2e-8

_ATTENTIONS_SHARE = 0.2  # Of the work on a sample, as a rule. That part grows with the square of the size.


@dataclass(frozen=True)
class Cost:
    """In nominal seconds."""

    fixed: float
    """What a run takes whatever it is fed."""
    growing: float
    has_attention: bool

    @property
    def seconds(self) -> float:
        return self.fixed + self.growing

    def at(self, ratio: float) -> float:
        """The seconds for a feed with `ratio` times as many positions."""
        squared = _ATTENTIONS_SHARE if self.has_attention and ratio > 1 else 0.0
        return self.fixed + self.growing * ((1 - squared) * ratio + squared * ratio**2)


def cost_of(flow: Flow, half: HalfType, given: Mapping[str, tuple[int, ...]]) -> Cost:
    """`given` has the shapes of the inputs."""
    shapes = shapes_for(flow, given)
    computed = 0
    for step in flow.steps:
        if step.writes:
            computed += math.prod(size if isinstance(size, int) else 1 for size in shapes.get(step.key, ()))
    work = sum(work_from_shapes(flow, half, shapes).values())
    return cost_from_counts(flow, work, computed, sum(map(math.prod, given.values())))


def cost_from_counts(flow: Flow, multiply_adds: float, computed: float, given: float) -> Cost:
    """The last two count elements."""
    weights = sum(stored.size for stored in flow.stored.values())
    return Cost(
        fixed=_EACH_RUN + _EACH_NODE * len(flow.steps) + _EACH_WEIGHT * weights,
        growing=_EACH_MULTIPLY_ADD * multiply_adds + _EACH_COMPUTED_ELEMENT * computed + _EACH_INPUT_ELEMENT * given,
        has_attention=any(_is_attention(flow, step.op, step.key) for step in flow.steps),
    )


def _is_attention(flow: Flow, op: str, result: str) -> bool:
    return op.endswith("Attention") or (op == "Softmax" and result not in flow.outputs)


def predicts_its_length(flow: Flow) -> bool:
    """Whether layers decide how long the output is, as in speech synthesis.

    No estimate can see the cost of such a model, in which one token becomes thousands of positions.
    """
    lengths = [step.inputs[1] for step in flow.steps if step.op == "Range"]
    arithmetic = flow.upstream(lengths, lambda step: step.op not in MATRIX)
    rounded = [step.key for step in arithmetic if step.op in ROUNDINGS]
    return any(step.op in MATRIX for step in flow.upstream(rounded, lambda step: True))
