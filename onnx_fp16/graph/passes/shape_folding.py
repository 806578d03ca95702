"""Stores the sizes that a graph reads from static axes of its values."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, numpy_helper

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.shapes import certain_shapes
from onnx_fp16.graph.stored import Stored, stored_tensors

_DYNAMIC = -1


def fold_shapes(context: Context) -> int:
    model = context.model
    if not any(node.op_type == "Shape" for node in walk.nodes(model.graph)):
        return 0
    shapes, stored = certain_shapes(model), stored_tensors(model)
    returned = set(edit.returned_names(model.graph))
    sizes: dict[str, np.ndarray] = {}
    found: np.ndarray | None
    changes = 0
    for graph in walk.graphs(model.graph):
        folded = set()
        for node in graph.node:
            if walk.op(node) == "Shape" and node.input[0] in shapes:
                axes = [size if isinstance(size, int) else _DYNAMIC for size in shapes[node.input[0]]]
                found = np.array(axes[walk.attribute(node, "start") : walk.attribute(node, "end")], np.int64)
            elif node.input and node.input[0] in sizes:
                found = _picked(node, sizes[node.input[0]], stored)
            else:
                continue
            if found is None or not context.may_change(node):
                continue
            sizes[node.output[0]] = found
            if _DYNAMIC not in found and node.output[0] not in returned:
                edit.add_initializer(model, graph, numpy_helper.from_array(found, node.output[0]))
                folded.add(node.output[0])
        changes += edit.remove_nodes(graph, folded)
    return changes


def _picked(node: NodeProto, sizes: np.ndarray, stored: dict[str, Stored]) -> np.ndarray | None:
    """The part of a shape that a Gather or a forward Slice takes."""
    if walk.op(node) not in ("Gather", "Slice") or sizes.ndim != 1 or len(node.input) < 2:
        return None
    arguments = [stored[name].small_value() if name in stored else None for name in node.input[1:]]
    known = [argument for argument in arguments if argument is not None]
    if len(known) < len(arguments):
        return None
    if node.op_type == "Gather":
        in_range = ((known[0] >= -len(sizes)) & (known[0] < len(sizes))).all()
        return np.asarray(sizes[known[0]]) if in_range else None
    if any(argument.size != 1 for argument in known) or (len(known) == 4 and known[3].item() != 1):
        return None
    return sizes[known[0].item() : known[1].item()]
