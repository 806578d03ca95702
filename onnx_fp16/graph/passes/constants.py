"""Turns Constant nodes into initializers, the one form that the other passes then deal with."""

from __future__ import annotations

from onnx import TensorProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes import Context


def lift_constants(context: Context) -> int:
    model = context.model
    if model.ir_version < 4:  # There it would add an input for each.
        return 0
    returned = set(edit.returned_names(model.graph))
    changes = 0
    for graph in walk.graphs(model.graph):
        lifted = set()
        for node in graph.node:
            dense = walk.op(node) == "Constant" and node.attribute[0].name == "value"
            if dense and node.output[0] not in returned:
                tensor: TensorProto = graph.initializer.add()
                tensor.CopyFrom(node.attribute[0].t)
                tensor.name = node.output[0]
                lifted.add(tensor.name)
        changes += edit.remove_nodes(graph, lifted)
    return changes
