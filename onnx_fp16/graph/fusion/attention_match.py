"""Recognises scaled dot-product attention over [batch, heads, length, head size], and traces its operands back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion.scores import Scores, find_scores, is_same_for_all_heads, scaled_value
from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.sizes import Dims, Size
from onnx_fp16.graph.types import FLOAT

AS_IT_IS = (0, 1, 2, 3)
SWAP_HEADS = (0, 2, 1, 3)
_FIRST_OPSET = 10  # The simulation of the fused operators needs its Slice.


class Operand(NamedTuple):
    """The queries, keys or values, traced back through transposes and scalings."""

    source: str
    perm: tuple[int, ...]
    """Takes the source to [batch, heads, length, head size]."""
    scale: float
    flat: str
    """The [batch, length, width] that the source was split from, if any."""
    flat_scale: float
    is_private: bool
    """Whether nothing else reads what lies between `flat` and the product."""


@dataclass(frozen=True)
class Attention:
    scores: Scores
    operands: tuple[Operand, Operand, Operand]
    weighted: NodeProto
    """The product of the probabilities and the values."""
    guarded: bool
    heads: int
    head_sizes: tuple[int, int]
    """Of the queries and keys, and of the values."""
    lengths: Dims


def match(view: View, softmax: NodeProto) -> Attention | None:
    probabilities = _after_guard(view, softmax.output[0])
    if view.last_reader(probabilities, "MatMul") is None or view.types.get(probabilities) != FLOAT:
        return None
    found = _attention_or_reason(view, softmax, probabilities)
    if isinstance(found, str):
        view.decline(softmax, found)
        return None
    return found


def _attention_or_reason(view: View, softmax: NodeProto, probabilities: str) -> Attention | str:
    weighted, guarded = view.reader(probabilities, "MatMul"), probabilities != softmax.output[0]
    if view.opset < _FIRST_OPSET:
        return f"the opset is below {_FIRST_OPSET}"
    if weighted is None or weighted.input[0] != probabilities:
        return "its probabilities are not only multiplied with the values"
    scores = find_scores(view, softmax.input[0])
    if scores is None:
        return "its scores are not just a scaled product with masks of their own shape"
    names = (*scores.product.input, weighted.input[1])
    query, key, value = shapes = [view.shape(name) or () for name in names]
    if any(len(shape) != 4 for shape in shapes):
        return "its queries, keys and values are not known to have an axis for the heads"
    if walk.attribute(softmax, "axis", -1 if view.opset >= 13 else 1) not in (-1, 3):
        return "its Softmax is not over the keys"
    batch, heads, length, size = query
    if not (isinstance(heads, int) and isinstance(size, int)):
        return "the number of its heads, or their size, is not known to be fixed"
    if isinstance(value[3], Size) and value[3] != key[2]:
        return "the size of its values is not known"
    value_size = value[3] if isinstance(value[3], int) else size  # A cache may leave its head size open.
    if any(shape[0] != batch or (isinstance(shape[1], int) and shape[1] != heads) for shape in (key, value)):
        return "its keys and values are not known to have the batch and the heads of its queries"
    if guarded and not is_same_for_all_heads(view, scores):
        return "it gives zeros for a query without keys, and its mask differs by head"
    operands = (
        trace_operand(view, names[0], AS_IT_IS, may_scale=True),
        trace_operand(view, names[1], (0, 1, 3, 2), may_scale=True),
        trace_operand(view, names[2], AS_IT_IS, may_scale=False),
    )
    return Attention(scores, operands, weighted, guarded, heads, (size, value_size), (length, key[3]))


def _after_guard(view: View, probabilities: str) -> str:
    """Past `Where(IsNaN(p), 0, p)`, which is how torch exports a query with no key to attend to."""
    where = view.last_reader(probabilities, "Where")
    test = view.inner(where.input[0], "IsNaN") if where is not None else None
    if where is None or test is None or view.uses[probabilities] != 2:
        return probabilities
    is_guard = test.input[0] == where.input[2] == probabilities and view.scalar(where.input[1]) == 0
    return where.output[0] if is_guard else probabilities


def trace_operand(view: View, value: str, perm: tuple[int, ...], may_scale: bool) -> Operand:
    def unscaled(name: str) -> tuple[str, float] | None:
        return scaled_value(view, view.inner(name, "Mul", "Div")) if may_scale else None

    scale, is_private = 1.0, True
    while True:
        is_private &= view.uses[value] == 1
        if (transpose := view.producer(value, "Transpose")) is not None:
            own = walk.attribute(transpose, "perm", (3, 2, 1, 0))
            value, perm = transpose.input[0], tuple(own[axis] for axis in perm)
        elif scaled := unscaled(value):
            value, scale = scaled[0], scale * scaled[1]
        else:
            break
    split = view.producer(value, "Reshape") if perm == SWAP_HEADS else None
    before, after = view.shape(split.input[0]) if split is not None else None, view.shape(value)
    if split is None or not before or not after or len(before) != 3 or before[:2] != after[:2]:
        return Operand(value, perm, scale, "", scale, False)
    flat, factor = unscaled(split.input[0]) or (split.input[0], 1.0)
    return Operand(value, perm, scale, flat, scale * factor, is_private)
