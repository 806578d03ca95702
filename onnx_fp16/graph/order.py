"""Puts a graph's nodes in the order that ONNX requires."""

from __future__ import annotations

from onnx import GraphProto, ModelProto

from onnx_fp16.errors import InputError
from onnx_fp16.graph import walk


def sort_scopes(model: ModelProto) -> None:
    for graph in list(walk.graphs(model.graph)):
        sort_nodes(graph)


def sort_nodes(graph: GraphProto) -> None:
    """Move each node that is needed earlier to just before its first reader. No other node moves."""
    nodes = list(graph.node)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    position: dict[int, int] = {}
    entered: set[int] = set()
    for root in range(len(nodes)):
        stack = [root]
        while stack:
            index = stack[-1]
            if index in position:
                stack.pop()
                continue
            needs = (producer[name] for name in walk.reads(nodes[index]) if name in producer)
            waiting = [other for other in needs if other not in position]
            if not waiting:
                position[stack.pop()] = len(position)
            elif index in entered:
                raise InputError(f"its graph has a cycle through node {walk.label(nodes[index])!r}.")
            else:
                entered.add(index)
                stack += reversed(waiting)
    if any(index != place for index, place in position.items()):
        places = {id(node): position[index] for index, node in enumerate(nodes)}
        graph.node.sort(key=lambda node: places[id(node)])
