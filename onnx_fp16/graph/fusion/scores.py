"""What goes into attention's Softmax: a scaled product, and masks. The masks become one additive bias."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from onnx import NodeProto

from onnx_fp16.graph.fusion.size_reads import read_sum, size_vector
from onnx_fp16.graph.fusion.view import View, operand_orders
from onnx_fp16.graph.sizes import Dims

_MAX_DEPTH = 6
_WEAKEST_FILL = -1e9  # Adding this much to a score is as good as putting it in the score's place.
_FINITE_MASK = -1e30  # Stays finite when a kernel multiplies it by log2(e).


class Term(NamedTuple):
    """A value that is added to the scores, or a condition and what is added where it holds and where not."""

    value: str
    choices: tuple[float, float] | None = None


@dataclass(frozen=True)
class Scores:
    product: NodeProto
    scale: float = 1.0
    terms: tuple[Term, ...] = ()


def find_scores(view: View, value: str, depth: int = _MAX_DEPTH) -> Scores | None:
    node = view.inner(value, "MatMul", "Mul", "Div", "Add", "Where") if depth else None
    if node is None:
        return None
    if node.op_type == "MatMul":
        return Scores(node)
    if scaled := scaled_value(view, node):
        inner = find_scores(view, scaled[0], depth - 1)
        return replace(inner, scale=inner.scale * scaled[1]) if inner and not inner.terms else None
    for source, term in _masked(view, node):
        if (inner := find_scores(view, source, depth - 1)) and _keeps_the_shape(view, source, value):
            return replace(inner, terms=(*inner.terms, term))
    return None


def _keeps_the_shape(view: View, scores: str, masked: str) -> bool:
    """The keys' axis needs no proof: if a mask widened that, the product with the values would raise."""
    before, after = view.shape(scores), view.shape(masked)
    return before is not None and after is not None and before[:-1] == after[:-1]


def scaled_value(view: View, node: NodeProto | None) -> tuple[str, float] | None:
    """The operand and the positive factor of a product with a number."""
    found = view.with_scalar(node) if node is not None and node.op_type in ("Mul", "Div") else None
    if node is None or found is None or not 0 < found[1] < math.inf:
        return None
    return found[0], found[1] if node.op_type == "Mul" else 1 / found[1]


def _masked(view: View, node: NodeProto) -> list[tuple[str, Term]]:
    """The ways to read the node as scores with a mask."""
    if node.op_type == "Add":
        return [(source, Term(other)) for source, other in operand_orders(node)]
    if node.op_type != "Where":
        return []
    condition, *branches = node.input
    first, second = (min(view.scalar(name) or 0.0, 0.0) for name in branches)
    is_mask = min(first, second) <= _WEAKEST_FILL and max(first, second) == 0
    return [(branches[first < second], Term(condition, (first, second)))] if is_mask else []


def is_same_for_all_heads(view: View, scores: Scores) -> bool:
    shapes = [view.shape(term.value) for term in scores.terms]
    return all(shape is not None and shape[-3:-2] in ((), (1,)) for shape in shapes)


def attention_bias(
    view: View, scores: Scores, lengths: Dims, guarded: bool, keys: Sequence[tuple[str, int]] = ()
) -> tuple[str, str]:
    """Build the bias, in the shape that fused operators need: four axes, the last two in full.

    `guarded` says that the source gives zeros for a query with every key at minus infinity, where a fused
    operator gives NaN. The bias is then finite, and the second result says which queries have a key.
    `keys` says where to read the number of keys, if not at its origin.
    """
    key, build = (scores.terms, lengths, guarded), view.build
    if scores.terms and key not in view.memo:
        terms = [
            build("Where", value, *map(build.constant, choices)) if choices else value
            for value, choices in scores.terms
        ]
        bias, has_key = reduce(lambda total, term: build("Add", total, term), terms), ""
        shapes = [view.shape(term.value) or () for term in scores.terms]
        if not any(len(shape) == 4 and shape[2:] == lengths for shape in shapes):
            count = read_sum(view, keys) if keys else size_vector(view, lengths[1:])
            bias = build("Expand", bias, build("Concat", size_vector(view, (1, 1, lengths[0])), count, axis=0))
        if guarded:
            greatest = build.with_axes("Squeeze", build.with_axes("ReduceMax", bias, [3]), [1])
            has_key = build("Greater", greatest, build.constant(-math.inf))
            bias = build("Max", bias, build.constant(_FINITE_MASK))
        view.memo[key] = bias, has_key
    return view.memo.get(key, ("", ""))
