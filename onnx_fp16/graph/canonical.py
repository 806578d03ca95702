"""Brings a model into the canonical form that every later stage relies on, without changing what it computes.

In that form there are no functions, nodes are in order, value names are unique across all scopes, a Constant
node holds a tensor, and no stale `value_info` is left.
"""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, helper

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.graph import edit, functions, selection, types, validate, walk
from onnx_fp16.graph.order import sort_nodes
from onnx_fp16.graph.schemas import Signatures
from onnx_fp16.graph.stored import constant_tensor
from onnx_fp16.storage.reader import Loaded


@dataclass(frozen=True)
class Canonical:
    model: ModelProto
    selection: selection.Selection
    types: dict[str, str]


def canonicalise(loaded: Loaded, config: OptimizationConfig | None = None, *, check_types: bool = True) -> Canonical:
    """A copy of the model in canonical form, with the nodes that `config` lists."""
    model = edit.copy(loaded.model)
    try:
        validate.check_envelope(model)
        functions.check_calls(model)
        if config:
            selection.mark(model, config)
        model = functions.inline(model)
        validate.check_nodes(model)
        _Renamer(model).graph(model.graph, ChainMap())
        signatures = Signatures(model)
        for graph in walk.graphs(model.graph):
            sort_nodes(graph)
            _drop_value_info(graph, signatures)
            _spell_constants_as_tensors(graph)
        found = types.infer_types(model)
        if check_types:
            validate.check_types(model, found)
    except InputError as error:
        raise InputError(f"{loaded.name}: {error}") from None
    return Canonical(model, selection.collect(model), found)


class _Renamer:
    """Renames a value whose name came up in another scope, and a node whose name did in its own."""

    def __init__(self, model: ModelProto) -> None:
        self.names = edit.Names.of(model)
        self.values: set[str] = set()

    def unique(self, name: str, seen: set[str]) -> str:
        name = self.names.fresh(name) if name in seen else name
        seen.add(name)
        return name

    def graph(self, graph: GraphProto, outer: ChainMap[str, str]) -> None:
        local: dict[str, str] = {}
        node_names: set[str] = set()
        # Of initializers with one name onnxruntime takes the last.
        last = {tensor.name: tensor for tensor in graph.initializer}
        edit.retain(graph.initializer, lambda tensor: last[tensor.name] is tensor)
        for name in walk.defined_names(graph):
            if name in local:
                raise InputError(f"the value {name!r} is defined twice in one graph.")
            local[name] = self.unique(name, self.values)
        scope = outer.new_child(local)
        for named in walk.declarations(graph):
            if local.get(named.name, named.name) != named.name:
                named.name = local[named.name]
        for node in graph.node:
            if node.name:
                node.name = self.unique(node.name, node_names)
            for names in (node.input, node.output):
                for index, name in enumerate(names):
                    found = name and (local.get(name) or scope.get(name))
                    if found is None:
                        raise InputError(f"node {walk.label(node)!r} reads {name!r}, which nothing defines.")
                    if found != name:
                        names[index] = found
            for inner in walk.subgraphs(node):
                self.graph(inner, scope)
        for value in graph.output:
            if value.name not in scope:
                raise InputError(f"nothing computes the output {value.name!r}.")
            if value.name in local:
                value.name = local[value.name]
            else:  # onnxruntime returns no outer value directly.
                outer_name, value.name = scope[value.name], self.names.fresh(value.name)
                graph.node.append(helper.make_node("Identity", [outer_name], [value.name]))


def _drop_value_info(graph: GraphProto, signatures: Signatures) -> None:
    """Runtimes infer it again. Only an unknown operator's outputs need theirs."""
    if graph.value_info:
        needed = {name for node in graph.node if signatures(node) is None for name in node.output}
        edit.retain(graph.value_info, lambda value: value.name in needed)


def _spell_constants_as_tensors(graph: GraphProto) -> None:
    for node in graph.node:
        if walk.op(node) == "Constant" and node.attribute[0].name != "value":
            tensor = constant_tensor(node)
            if tensor is not None:
                edit.become(node, "Constant", [], value=tensor)
