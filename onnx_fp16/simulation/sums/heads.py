"""Takes the queries, keys and values of a fused attention apart by head."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.edit import Builder
from onnx_fp16.simulation.sums.steps import axis_size, ints
from onnx_fp16.targets.cuda.rounding import attention


class Heads(NamedTuple):
    """Each is [batch, heads of the keys, rows, head size]. Queries that share a head of the keys are its rows."""

    query: str
    key: str
    value: str
    scale: str
    as_output: Callable[[str], str]
    """Brings a result that is laid out as the queries are into the layout of the node's output."""


def by_head(build: Builder, node: NodeProto) -> Heads | None:
    """None for a form of the operator that this does not know."""
    if walk.op(node) in ("Attention", "com.microsoft.GroupQueryAttention"):
        query, key, value = (walk.input_at(node, at) for at in range(3))
        first_past = 4 if node.op_type == "Attention" else 3
        past = [name for name in node.input[first_past : first_past + 2] if name]
    elif attention.can_open(build, node):
        query, key, value, past, *_ = attention.open_up(build, node, str)
    else:
        return None
    if not value:
        return None
    query_heads = walk.attribute(node, "q_num_heads") or walk.attribute(node, "num_heads")
    key_heads = walk.attribute(node, "kv_num_heads", query_heads)
    query, key, value = (
        _apart(build, name, count) for name, count in ((query, query_heads), (key, key_heads), (value, key_heads))
    )
    if past:
        key, value = (build("Concat", old, new, axis=2) for old, new in zip(past, (key, value), strict=True))
    size = axis_size(build, query, 3)
    if scale := walk.attribute(node, "scale"):
        factor = build.constant(scale)
    else:
        factor = build("Reciprocal", build("Sqrt", build("Cast", size, to=TensorProto.FLOAT)))

    def as_output(result: str) -> str:
        # An output of three axes has its heads side by side in the last.
        side_by_side = build("Div", axis_size(build, node.output[0], -1), axis_size(build, result, 3))
        others = build("Div", axis_size(build, query, 1), side_by_side)
        sizes = [ints(build, 0), others, side_by_side, axis_size(build, query, 2), ints(build, -1)]
        ordered = build("Transpose", build("Reshape", result, build("Concat", *sizes, axis=0)), perm=[0, 1, 3, 2, 4])
        return build("Reshape", ordered, build("Shape", node.output[0]))

    shared = build("Concat", ints(build, 0), axis_size(build, key, 1), ints(build, -1), size, axis=0)
    return Heads(build("Reshape", query, shared), key, value, factor, as_output)


def _apart(build: Builder, value: str, heads: int | None) -> str:
    """Only ONNX's own Attention may leave the number of heads out, and then its inputs are apart already."""
    if not heads:
        return value
    size = build(
        "Div",
        build("Size", value),
        build("Mul", build("Mul", axis_size(build, value, 0), axis_size(build, value, -2)), ints(build, heads)),
    )
    return attention.by_head(build, value, heads, size)
