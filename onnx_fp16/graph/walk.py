"""Walks of a graph that enter its subgraphs, and reading a node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper


def subgraphs(node: NodeProto) -> list[GraphProto]:
    found: list[GraphProto] = []
    for attribute in node.attribute or ():  # Most nodes have none, and protobuf is slow to iterate even over none.
        if attribute.HasField("g"):
            found.append(attribute.g)
        found += attribute.graphs
    return found


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and every graph inside it, outer ones first."""
    yield graph
    for node in graph.node:
        if node.attribute:  # Saves a call for each node, in a walk that every pass makes.
            for inner in subgraphs(node):
                yield from graphs(inner)


def nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Every node at any depth. Those of a subgraph come before the node that holds it."""
    for node in graph.node:
        if node.attribute:  # Saves a call for each node, in a walk that every pass makes.
            for inner in subgraphs(node):
                yield from nodes(inner)
        yield node


def given_names(graph: GraphProto) -> list[str]:
    """The values of this scope that no node computes."""
    names = [value.name for value in graph.input]
    names += [tensor.name for tensor in graph.initializer]
    names += [sparse.values.name for sparse in graph.sparse_initializer]
    return list(dict.fromkeys(names))


def declarations(graph: GraphProto) -> list[ValueInfoProto | TensorProto]:
    """All that bears a value's name, apart from nodes and the graph's outputs."""
    return [*graph.input, *graph.initializer, *graph.value_info, *(s.values for s in graph.sparse_initializer)]


def all_nodes(model: ModelProto) -> list[NodeProto]:
    """Those of the main graph and of each function, at any depth."""
    return list(
        with_inner_nodes(node for held in (model.graph.node, *(f.node for f in model.functions)) for node in held)
    )


def with_inner_nodes(outer: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in outer:
        yield node
        for graph in subgraphs(node):
            yield from nodes(graph)


def defined_names(graph: GraphProto) -> list[str]:
    return given_names(graph) + [name for node in graph.node for name in node.output if name]


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and the outer values that its subgraphs read."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = set(defined_names(graph))
        inner = [name for child in graph.node for name in reads(child)] + [v.name for v in graph.output]
        names += dict.fromkeys(name for name in inner if name not in local)
    return names


def op(node: NodeProto) -> str:
    """The operator, with its domain in front unless that is ONNX's own."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def key(node: NodeProto) -> str:
    """The node's first output, which identifies it where names are missing or repeated."""
    return next((name for name in node.output if name), "")


def label(node: NodeProto) -> str:
    """What users call the node."""
    return node.name or key(node)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    for found in node.attribute:
        if found.name == name:
            return helper.get_attribute_value(found)
    return default


def input_at(node: NodeProto, index: int) -> str:
    """The name of an input, empty if it is left out."""
    return node.input[index] if index < len(node.input) else ""


def opset(model: ModelProto, domain: str = "") -> int:
    """The imported version of a domain, 0 if there is none."""
    names = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
    return next((entry.version for entry in model.opset_import if entry.domain in names), 0)
