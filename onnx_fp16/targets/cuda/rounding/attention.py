"""onnxruntime's attention operators. Their unfused kernels store the projections and the scores in fp16.

The CPU's kernel still does the masking, the softmax and the cache. It gets the rounding error of the
scores as part of its bias, and so sees the rounded scores.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_fp16.errors import RunError
from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.edit import Builder
from onnx_fp16.targets.kernel import Kernel, Store

_FIRST_OPSET = 10  # Slice with computed bounds.
_END = np.iinfo(np.int64).max
_COMMON_ATTRIBUTES = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_SHARED_BUFFER = {"Attention": 6, "MultiHeadAttention": 8}
"""The input that says how much of a cache of fixed length is in use."""


class _Inside(NamedTuple):
    query: str
    key: str
    value: str
    past: list[str]
    exact_scores: str
    scores: str


def attention(kernel: Kernel) -> str:
    build, node = kernel.build, kernel.node
    inside = _inside(kernel)
    mask, bias = walk.input_at(node, 3), _bias(kernel, 5, inside.exact_scores, inside.scores)
    if mask and not inside.past:  # Some forms of mask exist for this operator alone, so it projects by the identity.
        packed = build("Concat", *inside[:3], axis=2)
        width = _axis(build, packed, 2)
        identity = build("EyeLike", build("ConstantOfShape", build("Concat", width, width, axis=0)))
        # onnxruntime infers the output's width from this bias, and takes a computed length for 0.
        zeros = walk.input_at(node, 2) and build("Mul", node.input[2], build.constant(0))
        node.input[:] = [packed, identity, zeros, mask, "", bias]
        return kernel.plain()
    present = "".join(node.output[1:])
    halves = []  # MultiHeadAttention returns the keys and the values of its cache apart.
    if present or inside.past:
        halves = [build.names.fresh("present"), build.names.fresh("present")]
    node.op_type, node.input[:] = "MultiHeadAttention", [*inside[:3], "", mask, bias, *inside.past]
    node.output[1:] = halves
    edit.retain(node.attribute, lambda attribute: attribute.name in _COMMON_ATTRIBUTES)
    result = kernel.plain()
    if present:
        build("Concat", *(build.with_axes("Unsqueeze", half, [0]) for half in halves), axis=0, output=present)
    return result


def multi_head_attention(kernel: Kernel) -> str:
    inside = _inside(kernel)
    bias = _bias(kernel, 5, inside.exact_scores, inside.scores)
    kernel.node.input[:6] = [*inside[:3], "", walk.input_at(kernel.node, 4), bias]
    return kernel.plain()


def group_query_attention(kernel: Kernel) -> str:
    """Rotary positions and the cache's layout are inside it, so a copy of the node gives the scores."""
    build, node = kernel.build, kernel.node
    node.input.extend([""] * (11 - len(node.input)))
    probe = edit.copy(node)
    probe.name, probe.input[10] = build.names.fresh("scores"), ""
    probe.output[:] = [build.names.fresh("scores") for _ in range(4)]
    edit.retain(probe.attribute, lambda attribute: attribute.name != "softcap")
    edit.set_attribute(probe, "qk_output", 1)
    build.add(probe)
    exact, stored = probe.output[3], kernel.round(probe.output[3])
    if cap := walk.attribute(node, "softcap"):  # The bias is added after it.
        limit = build.constant(cap)
        exact, stored = (build("Mul", build("Tanh", build("Div", name, limit)), limit) for name in (exact, stored))
    node.input[10] = _bias(kernel, 10, exact, stored)
    return kernel.plain()


def can_open(build: Builder, node: NodeProto) -> bool:
    """Whether `open_up` knows this form of Attention or MultiHeadAttention."""
    is_packed = node.op_type == "MultiHeadAttention" and not walk.input_at(node, 2)
    is_special = walk.input_at(node, _SHARED_BUFFER[node.op_type]) or walk.attribute(node, "do_rotary")
    return build.opset >= _FIRST_OPSET and not is_packed and not is_special


def open_up(build: Builder, node: NodeProto, store: Store) -> _Inside:
    """Add nodes that compute what the operator holds inside."""
    heads = walk.attribute(node, "num_heads")
    if node.op_type == "Attention":
        query, key, value = _projections(build, node, store)
        cache = walk.input_at(node, 4)
        past = [build("Gather", cache, build.constant(half, np.int64)) for half in (0, 1)] if cache else []
    else:
        query, key, value = _biased(build, node, store)
        past = [name for name in node.input[6:8] if name]
    split = build("Reshape", query, build.constant([0, 0, heads, -1], np.int64))
    size = _axis(build, split, 3)
    keys = by_head(build, key, heads, size)
    keys = build("Concat", past[0], keys, axis=2) if past else keys
    product = build("MatMul", build("Transpose", split, perm=[0, 2, 1, 3]), build("Transpose", keys, perm=[0, 1, 3, 2]))
    if scale := walk.attribute(node, "scale"):
        exact = build("Mul", product, build.constant(scale))
    else:
        exact = build("Div", product, build("Sqrt", build("Cast", size, to=TensorProto.FLOAT)))
    return _Inside(query, key, value, past, exact, store(exact))


def _inside(kernel: Kernel) -> _Inside:
    if not can_open(kernel.build, kernel.node):
        raise RunError(
            f"the fp16 {kernel.node.op_type} {walk.label(kernel.node)!r} cannot be simulated: it has packed inputs, "
            f"rotary positions or a shared cache buffer, or the opset is below {_FIRST_OPSET}"
        )
    return open_up(kernel.build, kernel.node, kernel.round)


def _bias(kernel: Kernel, at: int, exact: str, stored: str) -> str:
    error, own = kernel.build("Sub", stored, exact), walk.input_at(kernel.node, at)
    return kernel.build("Add", error, own) if own else error


def _projections(build: Builder, node: NodeProto, store: Store) -> list[str]:
    packed = store(build("MatMul", *node.input[:2]))
    packed = store(build("Add", packed, node.input[2])) if walk.input_at(node, 2) else packed
    if widths := walk.attribute(node, "qkv_hidden_sizes"):
        return _thirds(build, packed, build.constant(widths[:1], np.int64))
    return _thirds(build, packed, build("Div", _axis(build, packed, 2), build.constant([3], np.int64)))


def _biased(build: Builder, node: NodeProto, store: Store) -> list[str]:
    query, key, value = node.input[:3]
    if not walk.input_at(node, 3):
        return [query, key, value]
    own, *others = _thirds(build, node.input[3], _axis(build, query, 2))
    # Keys and values that come split into heads get no bias. 1 for three axes, 0 for four.
    rank = build("Cast", build("Size", build("Shape", key)), to=TensorProto.FLOAT)
    is_flat = build("Sub", build.constant(4), rank)
    start = build.constant([0], np.int64)
    biases = [
        build("Mul", build("Slice", bias, start, _axis(build, name, -1)), is_flat)
        for name, bias in zip((key, value), others, strict=True)
    ]
    return [store(build("Add", *pair)) for pair in zip((query, key, value), (own, *biases), strict=True)]


def _thirds(build: Builder, packed: str, width: str) -> list[str]:
    """Split the last axis into the queries and keys, of this width each, and the values."""
    start, end, last = (build.constant([number], np.int64) for number in (0, _END, -1))
    bounds = [start, width, build("Add", width, width), end]
    return [build("Slice", packed, bounds[at], bounds[at + 1], last) for at in range(3)]


def by_head(build: Builder, key: str, heads: int, size: str) -> str:
    """[batch, heads, length, size], from that or from [batch, length, heads × size]."""
    same, rest, count = (build.constant([number], np.int64) for number in (0, -1, heads))
    length, side_by_side = _axis(build, key, -2), build("Div", _axis(build, key, -1), size)
    apart = build("Reshape", key, build("Concat", same, rest, length, side_by_side, size, axis=0))
    ordered = build("Transpose", apart, perm=[0, 1, 3, 2, 4])
    return build("Reshape", ordered, build("Concat", same, count, length, size, axis=0))


def _axis(build: Builder, value: str, axis: int) -> str:
    return build("Gather", build("Shape", value), build.constant([axis], np.int64))
