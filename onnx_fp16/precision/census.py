"""Counts what a model stores and computes in each precision. Works on any converter's output."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.schemas import Signatures
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.targets import HalfType
from onnx_fp16.targets.half import HALF_TYPES


@dataclass(frozen=True)
class Weight:
    name: str
    data_type: int
    size: int
    """Elements that are stored."""
    attribute_of: str | None = None
    """The operator, if it is an attribute that ONNX defines as fp32."""


def weights(model: ModelProto, half: HalfType) -> list[Weight]:
    """Each stored tensor of more than one element, in fp32 or in the half type, the largest first.

    Inputs that ONNX defines as fp32, such as Resize's `scales`, are no weights.
    """
    signatures = Signatures(model)
    found = []
    for nodes, stored in _scopes(model):
        held = [
            weight for weight in (*stored, *_in_nodes(nodes)) if weight.data_type in (TensorProto.FLOAT, half.element)
        ]
        exempt = _defined_as_fp32(nodes, signatures, half) if fp32_weights(held) else set()
        found += [weight for weight in held if weight.name not in exempt]
    return sorted(found, key=lambda weight: -weight.size)


def fp32_weights(found: list[Weight]) -> list[Weight]:
    return [weight for weight in found if weight.data_type == TensorProto.FLOAT]


def has_weights_in_attributes(node: NodeProto) -> bool:
    """As the operators do that scikit-learn's models export to."""
    return node.domain == "ai.onnx.ml" or node.op_type == "TfIdfVectorizer"


def why_attributes_stay(found: Iterable[Weight]) -> str | None:
    """For those of these weights that are attributes, the cause and the remedy. None if there are none."""
    operators = sorted({weight.attribute_of for weight in found if weight.attribute_of})
    if not operators:
        return None
    return (
        f"The attributes of {', '.join(operators)} have no fp16 form in ONNX. Export the model with ordinary operators "
        "instead, as skl2onnx does for those in `black_op`, or accept that these stay in fp32."
    )


def weight_shares(flow: Flow, found: list[Weight], half: HalfType) -> tuple[float, float]:
    """The share of weights stored in the half type, and the share that is, but is widened as the model loads."""
    total = sum(weight.size for weight in found)
    if not total:
        return float(half.tensor_type in flow.types.values()), 0.0
    stored = widened = 0
    for weight in found:
        if weight.data_type == half.element:
            stored += weight.size
            widened += weight.size * any(_widens(flow, step) for step in flow.readers.get(weight.name, ()))
    return stored / total, widened / total


def loaded_bytes(flow: Flow, half: HalfType) -> int:
    """onnxruntime folds the Cast of a weight as it loads, and keeps the original only if something else reads it."""
    total = 0
    for name, stored in flow.stored.items():
        is_half = flow.types.get(name) == half.tensor_type
        widening = [is_half and _widens(flow, step) for step in flow.readers.get(name, ())]
        total += tensors.byte_size(stored.tensor) * (2 * any(widening) + (not all(widening)))
    return total


def _widens(flow: Flow, step: Step) -> bool:
    return step.op == "Cast" and flow.types.get(step.key) == FLOAT


def casts_added(before: Flow, after: Flow) -> int:
    """Exporters leave many a Cast that changes nothing. Dropping those earns no credit."""

    def real(flow: Flow) -> int:
        casts = (step for step in flow.steps if step.op in ("Cast", "CastLike"))
        return sum(flow.types.get(step.inputs[0]) != flow.types.get(step.key) for step in casts)

    return max(real(after) - real(before), 0)


def _scopes(model: ModelProto) -> Iterator[tuple[Iterable[NodeProto], Iterable[Weight]]]:
    """The nodes of each graph and function, with the tensors that it stores beside them."""
    for graph in walk.graphs(model.graph):
        yield graph.node, _initializers(graph)
    for function in model.functions:
        defaults: list[Weight] = []
        for attribute in function.attribute_proto:
            defaults += _in_attribute(f"{function.name}.{attribute.name}", attribute)
        yield function.node, defaults
        for node in function.node:
            for body in walk.subgraphs(node):
                yield from ((graph.node, _initializers(graph)) for graph in walk.graphs(body))


def _defined_as_fp32(nodes: Iterable[NodeProto], signatures: Signatures, half: HalfType) -> set[str]:
    names = set()
    for node in walk.with_inner_nodes(nodes):
        signature = signatures(node)
        if signature is None:
            continue
        for at, name in enumerate(node.input):
            allowed = signature.input(at).types
            if FLOAT in allowed and half.tensor_type not in allowed:
                names.add(name)
    return names


def _weight(name: str, tensor: TensorProto, dims: Iterable[int]) -> Iterator[Weight]:
    if math.prod(dims) > 1:
        yield Weight(name, tensor.data_type, math.prod(tensor.dims))


def _initializers(graph: GraphProto) -> Iterator[Weight]:
    for tensor in graph.initializer:
        yield from _weight(tensor.name, tensor, tensor.dims)
    for sparse in graph.sparse_initializer:
        yield from _weight(sparse.values.name, sparse.values, sparse.dims)


def _in_nodes(nodes: Iterable[NodeProto]) -> Iterator[Weight]:
    for node in nodes:
        for attribute in node.attribute:
            name = walk.key(node) if node.op_type == "Constant" else f"{walk.label(node)}.{attribute.name}"
            if not has_weights_in_attributes(node):
                yield from _in_attribute(name, attribute)
            elif len(attribute.floats) > 1:
                yield Weight(name, TensorProto.FLOAT, len(attribute.floats), node.op_type)
            else:
                yield from (replace(weight, attribute_of=node.op_type) for weight in _in_attribute(name, attribute))


def _in_attribute(name: str, attribute: AttributeProto) -> Iterator[Weight]:
    for tensor in (attribute.t, *attribute.tensors):
        yield from _weight(name, tensor, tensor.dims)
    for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
        yield from _weight(name, sparse.values, sparse.dims)
    if attribute.name == "value_floats" and len(attribute.floats) > 1:
        yield Weight(name, TensorProto.FLOAT, len(attribute.floats))


def half_type_of(model: ModelProto) -> HalfType | None:
    """The half type that the model stores, takes or casts to. Of two, the one that has more stored elements."""
    elements: Counter[int] = Counter()
    for tensor, _ in all_tensors(model):
        elements[tensor.data_type] += math.prod(tensor.dims)
    elements.update(value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output))
    nodes = walk.all_nodes(model)
    elements.update(each.i for node in nodes if node.op_type == "Cast" for each in node.attribute if each.name == "to")
    present = [half for half in HALF_TYPES.values() if half.element in elements]
    return max(present, key=lambda half: elements[half.element], default=None)
