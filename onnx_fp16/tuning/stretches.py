"""Runs one plan after another, and does only the work that is new.

The plans of a search differ in a few nodes. So the fp32 graph is cut once into stretches of consecutive nodes, and
each stretch is converted, simulated and loaded as a model of its own. Two things are then remembered:

- a loaded stretch, under the decisions that the plan makes about its nodes;
- what a stretch returned for a sample, under the decisions about it and about all stretches before it.

A new plan therefore converts only the stretches in which it decides differently, and runs only from the first of
them. Values cross a border in fp32, which holds a half-precision value exactly.

The results steer the search and nothing else. The verdict is always on the whole file.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from cachetools import LRUCache
from onnx import ModelProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision.plan import Plan
from onnx_fp16.runtime.feeds import Feed, Outputs, arrays
from onnx_fp16.runtime.segments import SEGMENT_BYTES, Segment, cut_at
from onnx_fp16.simulation.runner import Runner
from onnx_fp16.storage import tensors
from onnx_fp16.verification.evidence import Sample
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.workload import Workload

ApplyPlan = Callable[[ModelProto, Plan], ModelProto]

_MOST_STRETCHES, _FEWEST_NODES = 12, 8
_WIDEST_BORDER = 0.2  # As a share of the elements that an average stretch computes.
_FEW_ELEMENTS = 100_000
_LOADED_VERSIONS = 3  # Of one stretch. A search keeps coming back to all fp32, and to its best plan.
_REMEMBERED_BYTES = SEGMENT_BYTES // 2


class Stretches:
    def __init__(self, flow: Flow, workload: Workload, judge: Judge, apply: ApplyPlan) -> None:
        self._judge, self._apply = judge, apply
        self._stretches = [_Stretch(segment) for segment in cut_at(flow.model, _borders(flow, workload))]
        self._outputs = [value.name for value in flow.model.graph.output]
        self._last_use = {name: at for at, stretch in enumerate(self._stretches) for name in stretch.segment.reads}
        self._last_use |= dict.fromkeys(self._outputs, len(self._stretches))
        self._returned: LRUCache[Hashable, Outputs] = LRUCache(_REMEMBERED_BYTES, getsizeof=_bytes_of)
        weights = sum(tensors.byte_size(stored.tensor) for stored in flow.stored.values())
        self._stays_loaded = weights <= SEGMENT_BYTES

    def runner_of(self, plan: Plan) -> Callable[[Sample], Outputs]:
        """What the model gives for a sample under this plan."""
        decisions = [plan.decisions(stretch.names) for stretch in self._stretches]

        def run(sample: Sample) -> Outputs:
            values = sample.feed.load()
            for at, stretch in enumerate(self._stretches):
                key = (sample.feed, *decisions[: at + 1])
                returned = self._returned.get(key)
                if returned is None:
                    feed = {name: values[name] for name in stretch.segment.reads if name in values}
                    returned = self._loaded(stretch, decisions[at], plan, feed).run(feed)
                    if not self._stays_loaded:
                        stretch.loaded.close()
                    if _bytes_of(returned) <= _REMEMBERED_BYTES / 4:
                        self._returned[key] = returned
                values = {
                    name: value for name, value in (values | returned).items() if self._last_use.get(name, 0) > at
                }
            return values

        return run

    def close(self) -> None:
        for stretch in self._stretches:
            stretch.loaded.close()

    def _loaded(self, stretch: _Stretch, decisions: Hashable, plan: Plan, feed: Feed) -> Runner:
        outline = stretch.segment.outline(feed)
        if (decisions, outline) not in stretch.loaded:
            model = self._apply(stretch.segment.model_for(outline), stretch.own_part(plan))
            stretch.loaded[decisions, outline] = self._judge.open_beside_others(model)
        return stretch.loaded[decisions, outline]


class _Stretch:
    def __init__(self, segment: Segment) -> None:
        self.segment, self.loaded = segment, _Runners(_LOADED_VERSIONS)

    @cached_property
    def names(self) -> frozenset[str]:
        """All that the stretch stores or computes."""
        graph = self.segment.model.graph
        defined = {name for scope in walk.graphs(graph) for name in walk.defined_names(scope)}
        return frozenset(defined - set(self.segment.reads) | {tensor.name for tensor in graph.initializer})

    def own_part(self, plan: Plan) -> Plan:
        return replace(
            plan,
            half_tensors={name: shift for name, shift in plan.half_tensors.items() if name in self.names},
            saturated={name: stand_in for name, stand_in in plan.saturated.items() if name in self.names},
        )


class _Runners(LRUCache[Hashable, Runner]):
    """Closes the runner that it drops."""

    def popitem(self) -> tuple[Hashable, Runner]:
        key, runner = super().popitem()
        runner.close()
        return key, runner

    def close(self) -> None:
        while self:
            self.popitem()


def _borders(flow: Flow, workload: Workload) -> list[int]:
    """The positions of the nodes that begin a stretch.

    The stretches are about equal in effort. Near each ideal border, the cut is made where least data crosses. If
    even that is much, as it is among the scores of a long attention, passing it on would cost more than the cut saves.
    """
    nodes = flow.model.graph.node
    count = min(_MOST_STRETCHES, len(nodes) // _FEWEST_NODES)
    if count < 2:
        return []
    written = np.array([sum(workload.elements.get(name, 0.0) for name in node.output) for node in nodes])
    work = np.array([sum(workload.work.get(walk.key(n), 0.0) for n in walk.with_inner_nodes([node])) for node in nodes])
    effort = np.cumsum(sum(part / max(part.sum(), 1) for part in (np.ones(len(nodes)), written, work)))
    ideal = effort[-1] * (np.arange(count) + 0.5) / count
    crossing = _crossing(flow, workload.elements)
    windows = itertools.pairwise(np.searchsorted(effort, ideal) + 1)
    narrowest = [start + int(crossing[start:end].argmin()) for start, end in windows if start < end]
    return [at for at in narrowest if crossing[at] <= max(_WIDEST_BORDER * written.sum() / count, _FEW_ELEMENTS)]


def _crossing(flow: Flow, elements: Mapping[str, float]) -> np.ndarray:
    """For each position, how many elements were computed before it and are read from there on."""
    nodes = flow.model.graph.node
    last_use = {name: at for at, node in enumerate(nodes) for name in walk.reads(node)}
    changes = np.zeros(len(nodes) + 1)
    for at, node in enumerate(nodes):
        for name in filter(last_use.__contains__, node.output):
            changes[at + 1] += elements.get(name, 0.0)
            changes[last_use[name] + 1] -= elements.get(name, 0.0)
    return np.cumsum(changes)


def _bytes_of(outputs: Outputs) -> int:
    return sum(array.nbytes for value in outputs.values() for array in arrays(value))
