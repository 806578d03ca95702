"""Cuts a graph into the partitions that repair moves to fp32, each with its cost."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import SIZES
from onnx_fp16.precision.plan import Plan
from onnx_fp16.precision.planner import Planner
from onnx_fp16.tuning.proxies import Proxy

_UNBOUNDED = 1e6  # Stands for the score of a NaN.
_NEARLY_ALL = 0.75
_ALL_STEPS = 0.02  # What all nodes cost together, beside 1 for the weights and 1 for the matrix work.


@dataclass(frozen=True, eq=False)
class NodeGroup:
    """Steps that change precision together."""

    keys: tuple[str, ...]
    weights: float
    """Their share of the model's weights."""
    cost: float
    """Of keeping them in fp32, where all weights cost 1 and all matrix work costs 1."""
    has_layer: bool
    """Whether one of them applies learned weights."""
    half_work: float
    """The share of the matrix work that they do in the half type."""


@dataclass(frozen=True, eq=False)
class Partition:
    """Groups that lie together in the graph."""

    groups: tuple[NodeGroup, ...]
    score: float
    """Its sensitivity: the score with this partition alone in fp16, on the worst sample."""
    spread: float = 1.0
    """How many times higher that is than on the best sample. A small part takes this from the one that it is in."""
    proxy: Proxy | None = None
    """The sample on which it is worst. Its small parts are measured on that alone."""

    def variance(self, floor: float) -> float:
        """The square of the score to expect on other inputs, since rounding errors add up in squares.

        `floor` is the score that is left with every part in fp32, which is not this part's doing.

        An error that differs much between samples is being amplified by the model, and will be more so
        on some other input: piper's flow gives 3e-3 to 2e-2 on four phrases, and 6e-2 on a fifth.
        """
        return max(min(self.score, _UNBOUNDED) ** 2 - floor**2, 0.0) * self.spread**2

    @property
    def has_weights(self) -> bool:
        return sum(group.weights for group in self.groups) > 1e-3

    @property
    def cost(self) -> float:
        return sum(group.cost for group in self.groups)

    @property
    def keys(self) -> list[str]:
        return [key for group in self.groups for key in group.keys]

    def halves(self) -> tuple[tuple[NodeGroup, ...], tuple[NodeGroup, ...]]:
        """If one group has nearly all the cost, the question is only whether it is to blame. It is then one half."""
        costliest = max(self.groups, key=lambda group: group.cost)
        if costliest.cost > _NEARLY_ALL * self.cost:
            return tuple(group for group in self.groups if group is not costliest), (costliest,)
        middle = len(self.groups) // 2
        return self.groups[:middle], self.groups[middle:]


def total_cost(parts: Iterable[Partition]) -> float:
    return sum(part.cost for part in parts)


def find_groups(
    planner: Planner, plan: Plan, work: Mapping[str, float], idle: Collection[Step]
) -> tuple[NodeGroup, ...]:
    """Every step that computes in the half type or in TF32, or reads rounded weights, in the graph's order."""
    flow = planner.flow

    def rounded_weights(step: Step) -> float:
        """The readers of one weight share it."""
        names = {port.value for port in step.reads if port.value in plan.half_tensors}
        return sum(flow.stored[name].size / len(flow.readers[name]) for name in names)

    def can_be_widened(step: Step) -> bool:
        if step.key in planner.allowed or step.op in SIZES or step in idle:
            return False
        keep = planner.static.get(step.key)
        if keep and step.key in planner.splittable_products and not keep.all_digits:
            return True
        return keep is None or (not keep.exact and rounded_weights(step) > 0)

    steps = list(filter(can_be_widened, planner.steps))
    # A mask is saturated for all its readers or for none, so those are one group.
    first_reader = {step: extreme.steps[0] for extreme in planner.extremes if extreme.peak for step in extreme.steps}
    members: dict[Step, list[Step]] = {}
    for step in steps:
        members.setdefault(first_reader.get(step, step), []).append(step)

    all_weights = sum(stored.size for stored in flow.stored.values()) or 1
    all_work = sum(work.values()) or 1
    groups = []
    for group in members.values():
        weight_share = sum(map(rounded_weights, group)) / all_weights
        work_share = sum(work.get(step.key, 0) for step in group) / all_work
        cost = weight_share + work_share + _ALL_STEPS * len(group) / len(steps)
        half_work = sum(work.get(step.key, 0) for step in group if step.key not in plan.kept) / all_work
        keys, has_layer = tuple(step.key for step in group), any(map(planner.facts.is_layer, group))
        groups.append(NodeGroup(keys, weight_share, cost, has_layer, half_work))
    return tuple(groups)
