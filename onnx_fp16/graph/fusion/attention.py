"""Scaled dot-product attention over [batch, heads, length, head size]."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion.scores import Scores, attention_bias, find_scores, is_same_for_all_heads, scaled_value
from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.passes.folding import MAX_BYTES
from onnx_fp16.graph.sizes import Dims, Size
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.storage import tensors

ROOTS = ("Softmax",)

_AS_IT_IS = (0, 1, 2, 3)
_SWAP_HEADS = (0, 2, 1, 3)
_FIRST_OPSET = 10  # The simulation of these operators needs its Slice.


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


def packed_attention(view: View, node: NodeProto) -> bool:
    """Self-attention with its three projections, whose weights become one."""
    found = _match(view, node)
    if found is None or not all(operand.flat and operand.is_private for operand in found.operands):
        return False
    layers = [layer for operand in found.operands if (layer := _projection(view, operand.flat))]
    if len(layers) < 3 or len({source for source, *_ in layers}) > 1:
        return False
    stored = [view.stored[weight].tensor for _, weight, _ in layers]
    if sum(map(tensors.byte_size, stored)) > MAX_BYTES:
        return False
    widths = [tensor.dims[1] for tensor in stored]
    biases = [
        tensors.to_array(view.stored[bias].tensor) if bias else np.zeros(width, np.float32)
        for (*_, bias), width in zip(layers, widths, strict=True)
    ]
    source, first_weight, _ = layers[0]
    weights = view.store(np.hstack([tensors.to_array(tensor) for tensor in stored]), f"{first_weight}_qkv")
    inputs = [source, weights, view.store(np.hstack(biases), f"{weights}_bias"), "", ""]
    query, key, _ = found.operands
    return _replace(view, found, "Attention", inputs, query.flat_scale * key.flat_scale, qkv_hidden_sizes=widths)


def multi_head_attention(view: View, node: NodeProto) -> bool:
    """Any other attention. Projections, rotary positions and the cache stay outside."""
    found = _match(view, node)
    if found is None:
        return False
    query, key, value = found.operands
    is_flat = bool(key.flat and value.flat)
    if not is_flat and found.head_sizes[0] != found.head_sizes[1]:
        return False
    width = view.build.constant([0, 0, found.heads * found.head_sizes[0]], np.int64)
    inputs = [query.flat or view.build("Reshape", _arranged(view, query, _SWAP_HEADS), width)]
    inputs += [operand.flat if is_flat else _arranged(view, operand, _AS_IT_IS) for operand in (key, value)]
    scale = query.flat_scale * (key.flat_scale if is_flat else key.scale)
    return _replace(view, found, "MultiHeadAttention", [*inputs, "", ""], scale)


def _match(view: View, softmax: NodeProto) -> Attention | None:
    axis = walk.attribute(softmax, "axis", -1 if view.opset >= 13 else 1)
    scores = find_scores(view, softmax.input[0]) if axis in (-1, 3) and view.opset >= _FIRST_OPSET else None
    probabilities = _after_guard(view, softmax.output[0])
    weighted, guarded = view.reader(probabilities, "MatMul"), probabilities != softmax.output[0]
    if scores is None or weighted is None or weighted.input[0] != probabilities:
        return None
    names = (*scores.product.input, weighted.input[1])
    query, key, value = shapes = [view.shape(name) or () for name in names]
    if any(len(shape) != 4 for shape in shapes) or view.types.get(probabilities) != FLOAT:
        return None
    batch, heads, length, size = query
    if not (isinstance(heads, int) and isinstance(size, int)) or (isinstance(value[3], Size) and value[3] != key[2]):
        return None
    value_size = value[3] if isinstance(value[3], int) else size  # A cache may leave its head size open.
    if any(shape[0] != batch or (isinstance(shape[1], int) and shape[1] != heads) for shape in (key, value)):
        return None
    if guarded and not is_same_for_all_heads(view, scores):
        return None
    operands = (
        _operand(view, names[0], _AS_IT_IS, may_scale=True),
        _operand(view, names[1], (0, 1, 3, 2), may_scale=True),
        _operand(view, names[2], _AS_IT_IS, may_scale=False),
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


def _operand(view: View, value: str, perm: tuple[int, ...], may_scale: bool) -> Operand:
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
    split = view.producer(value, "Reshape") if perm == _SWAP_HEADS else None
    before, after = view.shape(split.input[0]) if split is not None else None, view.shape(value)
    if split is None or not before or not after or len(before) != 3 or before[:2] != after[:2]:
        return Operand(value, perm, scale, "", scale, False)
    flat, factor = unscaled(split.input[0]) or (split.input[0], 1.0)
    return Operand(value, perm, scale, flat, scale * factor, is_private)


def _projection(view: View, value: str) -> tuple[str, str, str] | None:
    """The input, weight and bias of the layer that computes the value. A shared weight would be stored twice."""
    value, bias = view.with_vector(view.inner(value, "Add")) or (value, "")
    product = view.inner(value, "MatMul")
    weight = view.weight(product.input[1]) if product is not None else None
    if product is None or weight is None or len(weight.dims) != 2 or view.uses[product.input[1]] > 1:
        return None
    return product.input[0], product.input[1], bias


def _arranged(view: View, operand: Operand, order: tuple[int, ...]) -> str:
    perm = tuple(operand.perm[axis] for axis in order)
    return operand.source if perm == _AS_IT_IS else view.build("Transpose", operand.source, perm=perm)


def _replace(view: View, found: Attention, op: str, inputs: list[str], scale: float, **attributes: Any) -> bool:
    build, last = view.build, found.weighted
    bias, has_key = attention_bias(view, found.scores, found.lengths, found.guarded)
    attributes |= {"num_heads": found.heads, "scale": scale * found.scores.scale}
    transpose = view.reader(last.output[0], "Transpose")
    is_swapped = transpose is not None and tuple(walk.attribute(transpose, "perm", ())) == _SWAP_HEADS
    last = transpose if transpose is not None and is_swapped else last
    merge = view.reader(last.output[0], "Reshape") if is_swapped else None
    merged = (*(view.shape(last.output[0]) or ())[:2], found.heads * found.head_sizes[1])
    is_merged = merge is not None and view.shape(merge.output[0]) == merged
    last = merge if merge is not None and is_merged else last
    if is_merged and not has_key:
        return view.replace(last, f"com.microsoft.{op}", [*inputs, bias], **attributes)
    view.import_domain("com.microsoft")
    result = build(op, *inputs, bias, domain="com.microsoft", **attributes)
    if has_key:
        chosen = [has_key, result, build.constant(0)]
        if is_merged:
            return view.replace(last, "Where", chosen)
        result = build("Where", *chosen)
    split = [result, build.constant([0, 0, found.heads, found.head_sizes[1]], np.int64)]
    if is_swapped:
        return view.replace(last, "Reshape", split)
    return view.replace(last, "Transpose", [build("Reshape", *split)], perm=_SWAP_HEADS)
