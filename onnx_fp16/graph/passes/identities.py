"""Lets the readers of an Identity, or of a Dropout that is off, read its input. Outputs keep their names."""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes import Context


def bypass_identities(context: Context) -> int:
    uses = edit.use_counts(context.model.graph)

    def copied_input(node: NodeProto) -> str:
        op = walk.op(node)
        is_off = op == "Dropout" and not walk.input_at(node, 2) and not any(uses[n] for n in node.output[1:] if n)
        return node.input[0] if op == "Identity" or is_off else ""

    return bypass(context, copied_input)


def bypass(context: Context, unchanged_input: Callable[[NodeProto], str]) -> int:
    """Let the readers of each node read the input that `unchanged_input` names for it, if it names one."""
    graph = context.model.graph
    returned = set(edit.returned_names(graph))
    aliases: dict[str, str] = {}
    for scope in walk.graphs(graph):
        for node in scope.node:
            source = unchanged_input(node)
            if source and context.may_change(node) and node.output[0] not in returned:
                aliases[node.output[0]] = aliases.get(source, source)
    edit.redirect(graph, aliases)
    return len(aliases)
