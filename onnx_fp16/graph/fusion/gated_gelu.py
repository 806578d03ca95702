"""GEGLU, as in diffusion models: one half of a biased layer times the Gelu of the other."""

from __future__ import annotations

from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion.view import View, operand_orders

ROOTS = ("Mul",)

_WIDTHS = (2560, 5120, 10240)  # The kernel is compiled for these.


def bias_split_gelu(view: View, node: NodeProto) -> bool:
    for left, gate in operand_orders(node):
        gelu = view.inner(gate, "Gelu", "com.microsoft.Gelu")
        if gelu is None or walk.attribute(gelu, "approximate", b"none") != b"none":
            continue
        halves = [_half(view, name, at) for at, name in enumerate((left, gelu.input[0]))]
        if halves[0] is None or halves[1] is None or halves[0].input[0] != halves[1].input[0]:
            continue
        reads = 1 if halves[0].op_type == "Split" else 2
        if biased := view.with_vector(view.inner(halves[0].input[0], "Add", uses=reads)):
            return view.replace(node, "com.microsoft.BiasSplitGelu", biased)
    return False


def _half(view: View, value: str, at: int) -> NodeProto | None:
    """The node that cuts the value out of a last axis, if it is the first half or the second as `at` says."""
    cut = view.inner(value, "Split", "Slice")
    whole = view.shape(cut.input[0]) if cut is not None else None
    if cut is None or whole is None or len(whole) != 3 or not isinstance(whole[2], int) or whole[2] not in _WIDTHS:
        return None
    size = whole[2] // 2
    if view.shape(value) != (*whole[:2], size):
        return None
    if cut.op_type == "Split":
        return cut if list(cut.output[at::2]) == [value] else None
    is_forward = not walk.input_at(cut, 4) or view.scalar(cut.input[4]) == 1
    return cut if is_forward and view.scalar(walk.input_at(cut, 1)) == at * size else None
