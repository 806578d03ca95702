"""Measures values inside a running graph, subgraphs included.

A tap reduces a value to a few numbers as soon as it is computed, so memory stays near that of plain
inference. The numbers of all taps are concatenated, and leave the model as one more output.

A subgraph returns its vector in the same way. In an If, the other branch returns minus infinity in its
place. A Loop or a Scan carries the vector as one more state, and keeps the greatest of each number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnx_fp16.graph import edit, walk

Tap = Callable[[edit.Builder, str], list[tuple[str, int]]]
"""Adds nodes that read a value. Returns their results, which are fp32 vectors, with their lengths."""

_Part = tuple[str, list[tuple[str, int]]]
"""A vector in the graph, and the tapped values that it holds with their widths."""


class Taps:
    """Pass `attach` to a `Runner` as its instrument, and then its `run` to `read`, for each feed."""

    def __init__(self, taps: Mapping[str, Tap]) -> None:
        self._taps = taps
        self._part: _Part | None = None

    def attach(self, model: ModelProto) -> None:
        self._build = edit.Builder(model)
        self._part = self._graph(model.graph)
        if self._part:
            model.graph.output.append(_vector(self._part[0]))

    def read(self, run: Callable[..., Mapping[str, np.ndarray]], feed: Mapping[str, object]) -> dict[str, np.ndarray]:
        return self._split(run(feed, [self._part[0]])) if self._part else {}

    def read_each(
        self, run_each: Callable[..., Iterable[Any]], feeds: Iterable[Any]
    ) -> Iterator[dict[str, np.ndarray]]:
        return map(self._split, run_each(feeds, [self._part[0]])) if self._part else ({} for _ in feeds)

    def _split(self, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        assert self._part
        name, layout = self._part
        numbers = np.split(outputs[name], np.cumsum([width for _, width in layout])[:-1])
        return {value: found for (value, _), found in zip(layout, numbers, strict=True)}

    def _graph(self, graph: GraphProto) -> _Part | None:
        build = self._build
        vectors: list[str] = []
        layout: list[tuple[str, int]] = []
        nodes: list[NodeProto] = []

        def tap(values: list[str]) -> None:
            for value in values:
                if value in self._taps:
                    results = self._taps[value](build, value)
                    vectors.extend(name for name, _ in results)
                    layout.append((value, sum(width for _, width in results)))
            nodes.extend(build.take())

        tap(walk.given_names(graph))
        for node in graph.node:
            outputs = list(node.output)
            for name, held in self._inside(node):
                vectors.append(name)
                layout += held
            nodes.append(node)
            tap(outputs)
        if not vectors:
            return None
        joined = build("Concat", *vectors, axis=0)
        edit.set_nodes(graph, nodes + build.take())
        return joined, layout

    def _inside(self, node: NodeProto) -> list[_Part]:
        """Lead the taps of the node's subgraphs out through it."""
        build, op, bodies = self._build, walk.op(node), walk.subgraphs(node)
        if op not in ("If", "Loop", "Scan") or (op == "Scan" and build.opset < 9):
            return []
        parts = []
        for body, part in [(body, self._graph(body)) for body in bodies]:
            if part is None:
                continue
            inner, layout = part
            unseen = build.constant(np.full(sum(width for _, width in layout), -np.inf))
            outer = build.names.fresh("taps")
            if op == "If":
                for branch in bodies:
                    branch.output.append(_vector(build("Identity", inner if branch is body else unseen)))
                    branch.node.extend(build.take())
                node.output.append(outer)
            else:
                self._carry(node, body, inner, unseen, outer)
            parts.append((outer, layout))
        return parts

    def _carry(self, node: NodeProto, body: GraphProto, inner: str, unseen: str, outer: str) -> None:
        """Make the running maximum the loop's first carried value."""
        # A Loop takes a trip count and a condition before its states, and its body returns the condition.
        lead = 2 if node.op_type == "Loop" else 0
        node.input.extend([""] * (lead - len(node.input)))
        so_far = self._build.names.fresh("so_far")
        node.input.insert(lead, unseen)
        body.input.insert(lead, _vector(so_far))
        body.output.insert(lead // 2, _vector(self._build("Max", so_far, inner)))
        body.node.extend(self._build.take())
        node.output.insert(0, outer)


def _vector(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])


def flat(build: edit.Builder, value: str) -> str:
    return build("Reshape", value, build.constant([-1], np.int64))
