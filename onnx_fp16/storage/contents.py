"""Finds every tensor in a model, wherever it is held."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

Found = tuple[TensorProto, bool]
"""A tensor, and whether onnxruntime accepts external data in its place."""


def all_tensors(model: ModelProto) -> Iterator[Found]:
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_nodes(function.node)
        for attribute in function.attribute_proto:
            yield from _in_attribute(attribute, is_weight=False)
    for training in model.training_info:
        yield from _in_graph(training.initialization)
        yield from _in_graph(training.algorithm)


def _in_graph(graph: GraphProto) -> Iterator[Found]:
    for tensor in graph.initializer:
        yield tensor, True
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values, False), (sparse.indices, False))
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[NodeProto]) -> Iterator[Found]:
    for node in nodes:
        for attribute in node.attribute:
            yield from _in_attribute(attribute, is_weight=node.op_type == "Constant")


def _in_attribute(attribute: AttributeProto, is_weight: bool) -> Iterator[Found]:
    if attribute.HasField("t"):
        yield attribute.t, is_weight
    for tensor in attribute.tensors:
        yield tensor, False
    one_sparse = [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
    for sparse in (*one_sparse, *attribute.sparse_tensors):
        yield from ((sparse.values, False), (sparse.indices, False))
    one_graph = [attribute.g] if attribute.HasField("g") else []
    for graph in (*one_graph, *attribute.graphs):
        yield from _in_graph(graph)
