"""Puts a copy of the first layer's nodes in the place of each later layer that `repeats.py` has marked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

DOMAIN = "onnx_fp16.repeats"
SCOPES = "pkg.torch.onnx.name_scopes"


def expand_repeats(model: ir.Model) -> None:
    graph = model.graph
    marks = [node for node in graph if node.domain == DOMAIN]
    if not marks:
        return
    firsts, lasts = ({_text(node, "layer"): node for node in marks if node.op_type == op} for op in ("First", "Last"))
    bodies = {name: _between(graph, firsts[name], lasts[name]) for name in lasts}
    for same in (node for node in marks if node.op_type == "Same"):
        first, layer = _text(same, "first"), _text(same, "layer")
        opening = firsts[first]
        own = [*opening.outputs, *opening.inputs[len(opening.outputs) :]]
        values: dict[Any, Any] = dict(zip(own, same.inputs, strict=True))
        graph.insert_before(same, [_copy(node, values, first, layer) for node in bodies[first]])
        _bypass(same, [values.get(each, each) for each in lasts[first].inputs])
    for node in (*firsts.values(), *lasts.values()):
        _bypass(node, node.inputs[: len(node.outputs)])
    graph.remove(marks, safe=True)
    model.opset_imports.pop(DOMAIN, None)


def _between(graph: ir.Graph, first: ir.Node, last: ir.Node) -> list[ir.Node]:
    """The nodes that the layer's results need, and that depend on its arguments or its weights."""
    needed, pending = set(), list(last.inputs)
    while pending:
        node = value.producer() if (value := pending.pop()) is not None else None
        if node is not None and node is not first and node not in needed:
            needed.add(node)
            pending += node.inputs
    own = {*first.outputs, *first.inputs[len(first.outputs) :]}
    body = []
    for node in graph:
        if node in needed and not own.isdisjoint(node.inputs):
            body.append(node)
            own.update(node.outputs)
    return body


def _copy(node: ir.Node, values: dict[Any, Any], first: str, layer: str) -> ir.Node:
    outputs = [ir.Value(name=f"{each.name}_{layer}", type=each.type, shape=each.shape) for each in node.outputs]
    scopes = node.metadata_props.get(SCOPES, "").replace(f"'{first}'", f"'{layer}'").replace(f"'{first}.", f"'{layer}.")
    inputs = [values.get(each, each) for each in node.inputs]
    values.update(zip(node.outputs, outputs, strict=True))
    return ir.Node(
        node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, metadata_props={SCOPES: scopes}
    )


def _bypass(mark: ir.Node, values: Sequence[Any]) -> None:
    for output, value in zip(mark.outputs, values, strict=True):
        output.replace_all_uses_with(value, replace_graph_outputs=True)


def _text(node: ir.Node, name: str) -> str:
    return node.attributes[name].as_string()
