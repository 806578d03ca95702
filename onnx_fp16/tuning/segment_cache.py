"""Runs one plan after another, and does only the work that is new.

The plans of a search differ in a few nodes. So the fp32 graph is cut once into segments of consecutive nodes, and
each segment is converted, simulated and loaded as a model of its own. Two things are then remembered:

- a loaded segment, under the decisions that the plan makes about its nodes;
- what a segment returned for a sample, under the decisions about it and about all segments before it.

A new plan therefore converts only the segments in which it decides differently, and runs only from the first of
them. Values cross a border in fp32, which holds a half-precision value exactly.

The results steer the search and nothing else. The verdict is always on the whole file.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from cachetools import LRUCache
from onnx import GraphProto, ModelProto, NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision.plan import Plan
from onnx_fp16.runtime.feeds import Feed, Outputs, arrays
from onnx_fp16.runtime.runner import Runner
from onnx_fp16.runtime.segments import SEGMENT_BYTES, Segment, all_segments, cut_at, run_side, segment_bytes
from onnx_fp16.storage import tensors
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.sample import Sample
from onnx_fp16.verification.workload import Workload

ApplyPlan = Callable[[ModelProto, Plan], ModelProto]

_MOST_SEGMENTS, _FEWEST_NODES = 12, 8
_WIDEST_BORDER = 0.2  # As a share of the elements that an average segment computes.
_FEW_ELEMENTS = 100_000
_LOADED_VERSIONS = 3  # Of one segment. A search keeps coming back to all fp32, and to its best plan.
_REMEMBERED_BYTES = SEGMENT_BYTES // 2


class SegmentCache:
    def __init__(self, flow: Flow, workload: Workload, judge: Judge, apply: ApplyPlan) -> None:
        self._judge, self._apply = judge, apply
        self._side = cut_at(flow.model, set(_borders(flow.model.graph, workload)))
        self._names = {segment: _own_names(segment) for segment in all_segments(self._side)}
        self._loaded = {segment: _Runners(_LOADED_VERSIONS) for segment in self._names}
        self._returned: LRUCache[Hashable, Outputs] = LRUCache(_REMEMBERED_BYTES, getsizeof=_bytes_of)
        weights = sum(tensors.byte_size(stored.tensor) for stored in flow.stored.values())
        self._stays_loaded = weights <= segment_bytes()

    def runner_of(self, plan: Plan) -> Callable[[Sample], Outputs]:
        """What the model gives for a sample under this plan."""
        decisions = [plan.decisions(names) for names in self._names.values()]
        up_to = {segment: tuple(decisions[: at + 1]) for at, segment in enumerate(self._names)}

        def run_segment(sample: Sample, segment: Segment, feed: Feed) -> Outputs:
            key = (sample.feed, up_to[segment])
            returned = self._returned.get(key)
            if returned is None:
                returned = self._runner(segment, up_to[segment][-1], plan, feed).run(feed)
                if not self._stays_loaded:
                    self._loaded[segment].close()
                if _bytes_of(returned) <= _REMEMBERED_BYTES / 4:
                    self._returned[key] = returned
            return returned

        return lambda sample: run_side(self._side, sample.feed.load(), partial(run_segment, sample))

    def close(self) -> None:
        self._returned.clear()
        for runners in self._loaded.values():
            runners.close()

    def _runner(self, segment: Segment, decisions: Hashable, plan: Plan, feed: Feed) -> Runner:
        outline, names, loaded = segment.outline(feed), self._names[segment], self._loaded[segment]
        if (decisions, outline) not in loaded:
            own_plan = replace(
                plan,
                half_tensors={name: shift for name, shift in plan.half_tensors.items() if name in names},
                saturated={name: stand_in for name, stand_in in plan.saturated.items() if name in names},
            )
            model = self._apply(segment.model_for(outline), own_plan)
            loaded[decisions, outline] = self._judge.backend.open(model, self._judge.seeds, shares_memory=True)
        return loaded[decisions, outline]


def _own_names(segment: Segment) -> frozenset[str]:
    """All that the segment stores or computes."""
    graph = segment.model.graph
    defined = {name for scope in walk.graphs(graph) for name in walk.defined_names(scope)}
    return frozenset(defined - set(segment.reads) | {tensor.name for tensor in graph.initializer})


class _Runners(LRUCache[Hashable, Runner]):
    """Closes the runner that it drops."""

    def popitem(self) -> tuple[Hashable, Runner]:
        key, runner = super().popitem()
        runner.close()
        return key, runner

    def close(self) -> None:
        while self:
            self.popitem()


def _borders(graph: GraphProto, workload: Workload) -> Iterator[str]:
    """The first outputs of the nodes that begin a segment, in the graph and in the branches of its Ifs.

    The segments are about equal in effort. Near each ideal border, the cut is made where least data crosses. If
    even that is much, as it is among the scores of a long attention, passing it on would cost more than the cut saves.
    """
    nodes = [node for node in graph.node if walk.op(node) != "Constant"]
    for branch in (body for node in nodes if walk.op(node) == "If" for body in walk.subgraphs(node)):
        yield from _borders(branch, workload)
    count = min(_MOST_SEGMENTS, len(nodes) // _FEWEST_NODES)
    if count < 2:
        return
    written = np.array([sum(workload.elements.get(name, 0.0) for name in node.output) for node in nodes])
    work = np.array([sum(workload.work.get(walk.key(n), 0.0) for n in walk.with_inner_nodes([node])) for node in nodes])
    effort = np.cumsum(sum(part / max(part.sum(), 1) for part in (np.ones(len(nodes)), written, work)))
    ideal = effort[-1] * (np.arange(count) + 0.5) / count
    crossing = _crossing(nodes, workload.elements)
    windows = itertools.pairwise(np.searchsorted(effort, ideal) + 1)
    narrowest = [start + int(crossing[start:end].argmin()) for start, end in windows if start < end]
    widest = max(_WIDEST_BORDER * written.sum() / count, _FEW_ELEMENTS)
    yield from (walk.key(nodes[at]) for at in narrowest if crossing[at] <= widest)


def _crossing(nodes: Sequence[NodeProto], elements: Mapping[str, float]) -> np.ndarray:
    """For each position, how many elements were computed before it and are read from there on."""
    last_use = {name: at for at, node in enumerate(nodes) for name in walk.reads(node)}
    changes = np.zeros(len(nodes) + 1)
    for at, node in enumerate(nodes):
        for name in filter(last_use.__contains__, node.output):
            changes[at + 1] += elements.get(name, 0.0)
            changes[last_use[name] + 1] -= elements.get(name, 0.0)
    return np.cumsum(changes)


def _bytes_of(outputs: Outputs) -> int:
    return sum(array.nbytes for value in outputs.values() for array in arrays(value))
