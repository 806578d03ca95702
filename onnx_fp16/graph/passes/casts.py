"""Leaves Cast as the only operator that changes a type, and no Cast that changes nothing."""

from __future__ import annotations

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.passes import Context


def simplify_casts(context: Context) -> int:
    casts = [node for node in walk.nodes(context.model.graph) if walk.op(node) in ("Cast", "CastLike")]
    found = types.infer_types(context.model) if casts else {}
    changes = 0
    for node in casts:
        if node.output[0] not in found:
            continue
        target = found[node.output[0]]
        if found.get(node.input[0]) == target:
            edit.become(node, "Identity", node.input[:1])
            changes += 1
        elif node.op_type == "CastLike":
            node.op_type = "Cast"
            del node.input[1:]
            edit.set_attribute(node, "to", types.element_type(target))
            changes += 1
    return changes
