"""The tensors that a model stores: initializers, sparse ones and Constant nodes, in any scope."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper

from onnx_fp16.graph import walk
from onnx_fp16.storage import tensors

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


@dataclass(slots=True)
class Stored:
    name: str
    tensor: TensorProto
    """Of a sparse tensor, the values that are not zero."""
    graph: GraphProto
    sparse: SparseTensorProto | None = None
    overridable: bool = False
    """Whether it is only the default of an input that callers may feed."""

    @property
    def dims(self) -> list[int]:
        return list(self.sparse.dims if self.sparse else self.tensor.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def is_fixed(self) -> bool:
        """Whether `tensor` is the whole value, in every run."""
        return not (self.sparse or self.overridable)

    def small_value(self) -> np.ndarray | None:
        """The value, if it is fixed and in memory."""
        return tensors.to_array(self.tensor) if self.is_fixed and tensors.is_small(self.tensor) else None

    def scalar(self) -> float | None:
        value = self.small_value() if self.size == 1 else None
        return float(value.item()) if value is not None and value.dtype.kind in "fiu" else None


def stored_tensors(model: ModelProto) -> dict[str, Stored]:
    return {item.name: item for graph in walk.graphs(model.graph) for item in _in_graph(model, graph)}


def constant_tensor(node: NodeProto) -> TensorProto | None:
    """The dense value of a Constant node, in whichever form it holds it."""
    for attribute in node.attribute:
        if attribute.name == "value":
            return attribute.t
        if attribute.name in _LITERALS:
            return numpy_helper.from_array(np.array(walk.attribute(node, attribute.name), _LITERALS[attribute.name]))
        if attribute.name in ("value_string", "value_strings"):
            return numpy_helper.from_array(np.array(walk.attribute(node, attribute.name), object))
    return None


def _in_graph(model: ModelProto, graph: GraphProto) -> Iterator[Stored]:
    # Before IR 4 every initializer had to be listed as an input, and none could be fed.
    inputs = {value.name for value in graph.input} if model.ir_version >= 4 else set()
    for tensor in graph.initializer:
        yield Stored(tensor.name, tensor, graph, overridable=tensor.name in inputs)
    for sparse in graph.sparse_initializer:
        yield Stored(sparse.values.name, sparse.values, graph, sparse, sparse.values.name in inputs)
    for node in graph.node:
        if node.op_type == "Constant" and walk.op(node) == "Constant":
            if (dense := constant_tensor(node)) is not None:
                yield Stored(node.output[0], dense, graph)
            elif (sparse := walk.attribute(node, "sparse_value")) is not None:
                yield Stored(node.output[0], sparse.values, graph, sparse)
