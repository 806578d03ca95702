"""Lets a Reshape copy the axes that it leaves alone, in place of computing them.

torch knows that splitting the heads leaves the batch and the length as they are, but writes each as a formula of the
input's size, such as `samples // 320`. Nothing that reads the graph later can tell that this is the length which the
value already has, so its attention could not be fused. A 0 in the target says just that.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir


def copy_unchanged_axes(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type == "Reshape" and (target := _constant_target(node)):
            constant = ir.node("Constant", [], {"value": ir.tensor(np.array(target, np.int64))})
            graph.insert_before(node, constant)
            node.replace_input_with(1, constant.outputs[0])
            node.attributes.pop("allowzero", None)


def _constant_target(reshape: ir.Node) -> list[int] | None:
    """None unless every computed size in the target is the size that the source has on that axis."""
    source, target = reshape.inputs
    concat = target.producer() if target else None
    before, after = source.shape if source else None, reshape.outputs[0].shape
    if concat is None or concat.op_type != "Concat" or before is None or after is None:
        return None
    sizes: list[int] = []
    for part in filter(None, concat.inputs):
        axis, stored = len(sizes), ir.convenience.get_const_tensor(part)
        if stored is not None and stored.numpy().all():
            sizes += stored.numpy().tolist()
        elif stored is None and axis < min(len(before), len(after)) and _is_same_symbol(before[axis], after[axis]):
            sizes.append(0)
        else:
            return None
    return sizes if len(sizes) == len(after) else None


def _is_same_symbol(first: int | ir.SymbolicDim, second: int | ir.SymbolicDim) -> bool:
    return isinstance(first, ir.SymbolicDim) and first.value is not None and first == second
