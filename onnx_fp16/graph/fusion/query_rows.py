"""Rearranges the queries on their way into MultiHeadAttention, and its result on the way out. This has two uses.

Grouped queries. Heads that share their keys become further rows of one head, so the keys and the cache are never
repeated. GroupQueryAttention would do that too, but it refuses a batch that adds several tokens to a cache.

Alignment. With a bias, onnxruntime picks its memory-efficient kernel if the queries' length is a multiple of 8. Before
Hopper that kernel then raises unless the keys' length is aligned too. In just that case one spare row is added.

Both are one Gather each way, over [batch, length × heads, head size], with indices that all layers share.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.sizes import Dims

FIRST_OPSET = 11  # Range, and negative indices.
_ALIGNMENT = 8


class Rows(NamedTuple):
    inwards: str
    outwards: str
    bias: str


def may_be_misaligned(lengths: Dims) -> bool:
    queries, keys = lengths
    queries_are_odd = isinstance(queries, int) and queries % _ALIGNMENT != 0
    keys_are_aligned = isinstance(keys, int) and keys % _ALIGNMENT == 0
    return not (queries == keys or queries_are_odd or keys_are_aligned)


def rows_for(view: View, bias: str, key_heads: int, groups: int) -> Rows:
    """The indices for attention with this bias, whose last two axes give the lengths."""
    key = ("rows", bias, key_heads, groups)
    if key in view.memo:
        return view.memo[key]
    build = view.build

    def number(value: int | list[int]) -> str:
        return build.constant(value, np.int64)

    def unless_aligned(length: str) -> str:
        """1 if the length is no multiple of the alignment, and else 0."""
        rest = build("Mod", length, number(_ALIGNMENT))
        return build("Div", build("Add", rest, number(_ALIGNMENT - 1)), number(_ALIGNMENT))

    def regrouped(first: str, outer: int, inner: int) -> str:
        """Consecutive indices of all queries' heads, with two axes of heads swapped."""
        end = build("Add", first, build("Mul", rows, number(key_heads)))
        indices = build("Range", first, end, number(1))
        if groups == 1:
            return indices
        return build("Transpose", build("Reshape", indices, number([-1, outer, inner])), perm=[0, 2, 1])

    queries, keys = (build("Gather", build("Shape", bias), number(axis)) for axis in (2, 3))
    rows = build("Mul", queries, number(groups))
    spare = build("Mul", build("Sub", number(1), unless_aligned(rows)), unless_aligned(keys))
    taken = build("Range", build("Sub", number(0), spare), rows, number(1))  # The spare row, -1, comes first.
    by_row = build("Reshape", regrouped(number(0), key_heads, groups), number([-1, key_heads]))
    view.memo[key] = Rows(
        inwards=build("Gather", by_row, taken),
        outwards=build(
            "Reshape",
            regrouped(build("Mul", spare, number(key_heads)), groups, key_heads),
            number([-1, key_heads * groups]),
        ),
        bias=build("Gather", bias, build("Div", taken, number(groups)), axis=2),
    )
    return view.memo[key]


def rearranged(view: View, flat: str, indices: str, heads: int, head_size: int) -> str:
    """From [batch, length, width], and to it. `indices` has a row for each new row, with one index for each head."""
    build = view.build
    by_head = build("Reshape", flat, build.constant([0, -1, head_size], np.int64))
    return build(
        "Reshape", build("Gather", by_head, indices, axis=1), build.constant([0, 0, heads * head_size], np.int64)
    )
