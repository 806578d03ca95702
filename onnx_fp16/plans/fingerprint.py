"""Describes a graph without its weights, so that a plan can tell whether it was made for that graph."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnx_fp16.graph import types, walk
from onnx_fp16.storage import tensors

_MOST_STRUCTURAL_ELEMENTS = 16
"""A tensor of integers up to this size is a shape or a list of axes, and so belongs to the graph."""


def fingerprint(model: ModelProto) -> list[str]:
    """One line for each opset, input, output and node of a model in canonical form."""
    lines = [f"opset {entry.domain or 'ai.onnx'} {entry.version}" for entry in model.opset_import]
    lines += [f"input {_interface(value)}" for value in model.graph.input]
    lines += [f"output {_interface(value)}" for value in model.graph.output]
    stored = {tensor.name: tensor for graph in walk.graphs(model.graph) for tensor in graph.initializer}
    for node in walk.nodes(model.graph):
        weights = "".join(f" {_layout(stored[name])}" for name in node.input if name in stored)
        wiring = [_contents(stored[name]) if name in stored else name for name in node.input]
        digest = hashlib.sha256(repr([wiring, list(node.output), sorted(_attributes(node))]).encode()).hexdigest()
        lines.append(f"node {walk.label(node)} {walk.op(node)}{weights} #{digest[:8]}")
    return lines


def first_difference(planned: Sequence[str], actual: Sequence[str]) -> str | None:
    for theirs, ours in zip_longest(planned, actual):
        if theirs == ours:
            continue
        if theirs is None or ours is None:
            return f"only the {'model' if theirs is None else 'plan'} has {theirs or ours!r}"
        if theirs.rpartition(" #")[0] == (described := ours.rpartition(" #")[0]) != "":
            return f"{described!r} has other inputs, outputs or attributes in the model"
        return f"the plan has {theirs!r} where the model has {ours!r}"
    return None


def _interface(value: ValueInfoProto) -> str:
    axes = [str(axis.dim_value) if axis.HasField("dim_value") else "?" for axis in value.type.tensor_type.shape.dim]
    return f"{value.name} {types.spell(value.type)} [{','.join(axes)}]"


def _layout(tensor: TensorProto) -> str:
    return f"{TensorProto.DataType.Name(tensor.data_type).lower()}[{','.join(map(str, tensor.dims))}]"


def _contents(tensor: TensorProto) -> str:
    is_structural = tensor.data_type == TensorProto.INT64 and np.prod(tensor.dims) <= _MOST_STRUCTURAL_ELEMENTS
    return str(tensors.to_array(tensor).tolist()) if is_structural else _layout(tensor)


def _attributes(node: NodeProto) -> Iterator[tuple[str, str]]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.TENSOR:
            yield attribute.name, _contents(attribute.t)
        elif attribute.type == AttributeProto.FLOATS:  # These are learned, as the coefficients of a linear model are.
            yield attribute.name, str(len(attribute.floats))
        elif attribute.type in _PLAIN_ATTRIBUTES:
            yield attribute.name, repr(helper.get_attribute_value(attribute))


_PLAIN_ATTRIBUTES = (
    AttributeProto.INT,
    AttributeProto.INTS,
    AttributeProto.FLOAT,
    AttributeProto.STRING,
    AttributeProto.STRINGS,
)
