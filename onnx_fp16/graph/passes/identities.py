"""Lets the readers of an Identity, or of a Dropout that is off, read its input. Outputs keep their names."""

from __future__ import annotations

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes import Context


def bypass_identities(context: Context) -> int:
    graph = context.model.graph
    uses, returned = edit.use_counts(graph), set(edit.returned_names(graph))
    aliases: dict[str, str] = {}
    for scope in walk.graphs(graph):
        for node in scope.node:
            op = walk.op(node)
            is_off = op == "Dropout" and not walk.input_at(node, 2) and not any(uses[n] for n in node.output[1:] if n)
            if (op == "Identity" or is_off) and context.may_change(node) and node.output[0] not in returned:
                aliases[node.output[0]] = aliases.get(node.input[0], node.input[0])
    edit.redirect(graph, aliases)
    return len(aliases)
