"""Small edits that passes share. Value names are unique across scopes, as `canonicalise` leaves them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnx_fp16.graph import walk

_FALLBACK_OPSET = 13  # For a model that has only ai.onnx.ml operators.

_Message = TypeVar("_Message", ModelProto, NodeProto, TensorProto)


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    @classmethod
    def of(cls, model: ModelProto) -> Names:
        scopes = list(walk.graphs(model.graph))
        values = [name for graph in scopes for name in walk.defined_names(graph)]
        return cls(values + [node.name for graph in scopes for node in graph.node])

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem]}"
        self._taken.add(name)
        return name


class Builder:
    """Makes new nodes and constants for a model. The caller puts `take()` into a graph."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.opset = walk.opset(model) or _FALLBACK_OPSET
        self.names = Names.of(model)
        self._nodes: list[NodeProto] = []
        self._constants: dict[tuple[object, ...], str] = {}

    def __call__(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Add a node with one output, and return that."""
        if not walk.opset(self.model):
            self.model.opset_import.append(helper.make_opsetid("", self.opset))
        output = output or self.names.fresh(op.lower())
        name = self.names.fresh(f"{output}/{op}")
        self._nodes.append(helper.make_node(op, inputs, [output], name, **attributes))
        return output

    def add(self, node: NodeProto) -> None:
        self._nodes.append(node)

    def take(self) -> list[NodeProto]:
        nodes, self._nodes = self._nodes, []
        return nodes

    def constant(self, values: ArrayLike, dtype: type = np.float32, name: str = "constant") -> str:
        array: np.ndarray = np.asarray(values, dtype)
        identity = (array.dtype, array.shape, array.tobytes())
        if identity not in self._constants:
            self._constants[identity] = self.names.fresh(name)
            add_initializer(self.model, self.model.graph, numpy_helper.from_array(array, self._constants[identity]))
        return self._constants[identity]

    def reshape(self, value: str, *sizes: str) -> str:
        """To the shape that these vectors make up together. Where the opset can say so, a size of 0 means 0."""
        shape = self("Concat", *sizes, axis=0)
        return self("Reshape", value, shape, allowzero=1) if self.opset >= 14 else self("Reshape", value, shape)

    def with_axes(self, op: str, value: str, axes: list[int], **attributes: Any) -> str:
        """Add an operator whose axes became an input in a later opset."""
        if self.opset >= (13 if op in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self(op, value, self.constant(axes, np.int64), **attributes)
        return self(op, value, axes=axes, **attributes)


def copy(message: _Message) -> _Message:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate


def rewrite_nodes(model: ModelProto, rewrite: Callable[[Builder, NodeProto], object]) -> None:
    """In every scope, put what `rewrite` builds or adds in the place of each node."""
    build = Builder(model)
    for graph in reversed(list(walk.graphs(model.graph))):
        for node in graph.node:
            rewrite(build, node)
        set_nodes(graph, build.take())


def add_initializer(model: ModelProto, graph: GraphProto, tensor: TensorProto) -> None:
    if model.ir_version < 4:  # Each initializer must be an input too, which a subgraph's cannot be.
        graph = model.graph
        graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims)))
    graph.initializer.append(tensor)


def import_domain(model: ModelProto, domain: str) -> None:
    if not walk.opset(model, domain):
        model.opset_import.append(helper.make_opsetid(domain, 1))


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    retain(node.attribute, lambda attribute: attribute.name != name)
    node.attribute.append(helper.make_attribute(name, value))


def become(node: NodeProto, op: str, inputs: Iterable[str], **attributes: Any) -> None:
    """Turn the node into another standard operator with the same name and outputs."""
    node.input[:] = list(inputs)
    node.op_type = op
    node.ClearField("domain")
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Replace the graph's nodes by copies of these, so edit a node's subgraphs before its graph."""
    nodes = list(nodes)
    del graph.node[:]
    graph.node.extend(nodes)


def retain(items: Any, wanted: Callable[[Any], bool]) -> int:
    """Delete from a repeated field, in linear time and without copying. Returns how many went."""
    held = list(items)  # Keeps each element's identity stable.
    unwanted = {id(item) for item in held if not wanted(item)}
    if unwanted:
        items.sort(key=lambda item: id(item) in unwanted)
        del items[len(held) - len(unwanted) :]
    return len(unwanted)


def remove_nodes(graph: GraphProto, keys: Iterable[str]) -> int:
    """Remove the nodes of this scope with these first outputs."""
    unwanted = set(keys)
    return retain(graph.node, lambda node: walk.key(node) not in unwanted) if unwanted else 0


def redirect(graph: GraphProto, aliases: Mapping[str, str]) -> None:
    """Make every node that reads a key of `aliases` read its value instead."""
    for node in walk.nodes(graph) if aliases else ():
        redirect_inputs(node, aliases)


def redirect_inputs(node: NodeProto, aliases: Mapping[str, str]) -> None:
    for index, name in enumerate(node.input):
        if name in aliases:
            node.input[index] = aliases[name]


def rename(model: ModelProto, names: Mapping[str, str]) -> None:
    """Rename values where they are defined and read. The model's list of outputs stays as it is."""
    for graph in walk.graphs(model.graph) if names else ():
        for named in (*walk.declarations(graph), *(() if graph is model.graph else graph.output)):
            if named.name in names:
                named.name = names[named.name]
        for node in graph.node:
            redirect_inputs(node, names)
            for index, name in enumerate(node.output):
                if name in names:
                    node.output[index] = names[name]


def use_counts(graph: GraphProto) -> Counter[str]:
    """How often each value is read by a node or returned by a graph."""
    counts = Counter(name for node in walk.nodes(graph) for name in node.input)
    counts.update(returned_names(graph))
    return counts


def returned_names(graph: GraphProto) -> list[str]:
    return [value.name for scope in walk.graphs(graph) for value in scope.output]
