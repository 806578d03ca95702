"""Counts what a model stores and computes in each precision. Works on any converter's output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.schemas import Signatures
from onnx_fp16.graph.types import FLOAT, HALF
from onnx_fp16.precision.flow import Flow


@dataclass(frozen=True)
class Weight:
    name: str
    data_type: int
    size: int
    """Elements that are stored."""


def weights(model: ModelProto) -> list[Weight]:
    """Each stored fp32 or fp16 tensor of more than one element, largest first.

    Inputs that ONNX defines as fp32, such as Resize's `scales`, are no weights.
    """
    signatures = Signatures(model)
    found = []
    holders = [(graph.node, list(_initializers(graph))) for graph in walk.graphs(model.graph)]
    for function in model.functions:
        defaults = [
            weight for a in function.attribute_proto for weight in _in_attribute(f"{function.name}.{a.name}", a)
        ]
        holders.append((function.node, defaults))
        bodies = (body for node in function.node for body in walk.subgraphs(node))
        holders += [(graph.node, list(_initializers(graph))) for body in bodies for graph in walk.graphs(body)]
    for nodes, held in holders:
        held += _in_nodes(nodes)
        exempt = _defined_as_fp32(nodes, signatures) if any(w.data_type == TensorProto.FLOAT for w in held) else set()
        found += [weight for weight in held if weight.name not in exempt]
    return sorted(found, key=lambda weight: -weight.size)


def fp32_weights(found: list[Weight]) -> list[Weight]:
    return [weight for weight in found if weight.data_type == TensorProto.FLOAT]


def weight_shares(flow: Flow, found: list[Weight]) -> tuple[float, float]:
    """The share of weights stored in fp16, and the share that is, but is widened as the model loads."""
    total = sum(weight.size for weight in found)
    if not total:
        return float(HALF in flow.types.values()), 0.0
    halves = [weight for weight in found if weight.data_type == TensorProto.FLOAT16]
    widened = [
        weight
        for weight in halves
        if any(step.op == "Cast" and flow.types.get(step.key) == FLOAT for step in flow.readers.get(weight.name, ()))
    ]
    return sum(weight.size for weight in halves) / total, sum(weight.size for weight in widened) / total


def count_casts(model: ModelProto) -> int:
    return sum(walk.op(node) in ("Cast", "CastLike") for node in walk.nodes(model.graph))


def casts_added(before: Flow, after: Flow) -> int:
    """Exporters leave many a Cast that changes nothing. Dropping those earns no credit."""

    def real(flow: Flow) -> int:
        casts = (step for step in flow.steps if step.op in ("Cast", "CastLike"))
        return sum(flow.types.get(step.inputs[0]) != flow.types.get(step.key) for step in casts)

    return max(real(after) - real(before), 0)


def _defined_as_fp32(nodes: Iterable[NodeProto], signatures: Signatures) -> set[str]:
    return {
        name
        for node in walk.with_inner_nodes(nodes)
        if (signature := signatures(node))
        for at, name in enumerate(node.input)
        if FLOAT in signature.input(at).types and HALF not in signature.input(at).types
    }


def _weight(name: str, tensor: TensorProto, dims: Iterable[int]) -> Iterator[Weight]:
    if tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16) and math.prod(dims) > 1:
        yield Weight(name, tensor.data_type, math.prod(tensor.dims))


def _initializers(graph: GraphProto) -> Iterator[Weight]:
    for tensor in graph.initializer:
        yield from _weight(tensor.name, tensor, tensor.dims)
    for sparse in graph.sparse_initializer:
        yield from _weight(sparse.values.name, sparse.values, sparse.dims)


def _in_nodes(nodes: Iterable[NodeProto]) -> Iterator[Weight]:
    for node in nodes:
        for attribute in node.attribute if node.domain != "ai.onnx.ml" else ():  # Those are fp32 by definition.
            name = walk.key(node) if node.op_type == "Constant" else f"{walk.label(node)}.{attribute.name}"
            yield from _in_attribute(name, attribute)


def _in_attribute(name: str, attribute: AttributeProto) -> Iterator[Weight]:
    for tensor in (attribute.t, *attribute.tensors):
        yield from _weight(name, tensor, tensor.dims)
    for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
        yield from _weight(name, sparse.values, sparse.dims)
    if attribute.name == "value_floats" and len(attribute.floats) > 1:
        yield Weight(name, TensorProto.FLOAT, len(attribute.floats))
