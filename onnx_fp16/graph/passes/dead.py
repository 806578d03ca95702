"""Removes the nodes and stored tensors that no output depends on. Inputs that can be fed stay."""

from __future__ import annotations

from collections.abc import Collection

from onnx import GraphProto, ModelProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes import Context


def remove_dead(context: Context) -> int:
    return prune(context.model)


def prune(model: ModelProto, only: Collection[str] | None = None) -> int:
    """Remove what is unused; with `only`, just the values named there."""
    live: set[str] = set()

    def stays(name: str) -> bool:
        return name in live or (only is not None and name not in only)

    def visit(graph: GraphProto) -> int:
        live.update(value.name for value in graph.output)
        removed = 0
        for node in reversed(graph.node):
            if any(stays(name) for name in node.output if name):
                live.update(node.input)
                removed += sum(visit(inner) for inner in walk.subgraphs(node))
        removed += edit.retain(graph.node, lambda node: any(stays(name) for name in node.output if name))
        if model.ir_version >= 4:
            live.update(value.name for value in graph.input)
        else:
            unused = {tensor.name for tensor in graph.initializer if not stays(tensor.name)}
            edit.retain(graph.input, lambda value: value.name not in unused)
        removed += edit.retain(graph.initializer, lambda tensor: stays(tensor.name))
        return removed + edit.retain(graph.sparse_initializer, lambda sparse: stays(sparse.values.name))

    return visit(model.graph)
