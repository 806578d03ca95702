"""Rotary positions: `x * cos + rotate_half(x) * sin`, which is seven nodes for the queries and seven for the keys.

The fused operator takes a table of angles and each token's row in it. The model's own `cos` and `sin` become that
table, with a row for each token. So the angles stay as the model computes them, whatever its scaling or its padding.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion.attention_match import AS_IT_IS, SWAP_HEADS, trace_operand
from onnx_fp16.graph.fusion.view import View, operand_orders
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.storage import tensors

ROOTS = ("Add",)

_FIRST_OPSET = 11
_KEEPING_HALVES = ("Cos", "Sin", "Cast", "Identity")


def rotary_embedding(view: View, node: NodeProto) -> bool:
    for straight, turned in operand_orders(node):
        first, second = view.inner(straight, "Mul"), view.inner(turned, "Mul")
        if first is None or second is None:
            continue
        for rotated, sin in operand_orders(second):
            source = _before_rotation(view, rotated)
            if source and source in first.input:
                return _replace(view, node, source, first.input[first.input[0] == source], sin)
    return False


def _before_rotation(view: View, value: str) -> str:
    """The `x` of `Concat(-x[..., half:], x[..., :half])`. Empty if the value is not that."""
    concat = view.inner(value, "Concat")
    if concat is None or len(concat.input) != 2 or walk.attribute(concat, "axis") not in (-1, 3):
        return ""
    negation = view.inner(concat.input[0], "Neg")
    upper = view.inner(negation.input[0], "Slice") if negation else None
    lower = view.inner(concat.input[1], "Slice")
    if upper is None or lower is None or upper.input[0] != lower.input[0]:
        return ""
    shape = view.shape(upper.input[0]) or ()
    if len(shape) != 4 or not isinstance(size := shape[3], int):
        return ""
    is_halved = _taken(view, lower, size) == range(size // 2) and _taken(view, upper, size) == range(size // 2, size)
    return upper.input[0] if is_halved and size % 2 == 0 else ""


def _taken(view: View, node: NodeProto, size: int) -> range | None:
    """The places that a Slice takes of the last of four axes."""
    numbers = [view.sizes.contents.get(name, np.array([])).tolist() for name in node.input[1:]]
    if len(numbers) < 3 or numbers[2] not in ([3], [-1]) or numbers[3:] not in ([], [[1]]):
        return None
    bounds = [*numbers[0], *numbers[1]]
    return range(size)[bounds[0] : bounds[1]] if len(bounds) == 2 and all(isinstance(n, int) for n in bounds) else None


def _replace(view: View, node: NodeProto, source: str, cos: str, sin: str) -> bool:
    shape, angles = view.shape(source), view.shape(cos)
    assert shape
    batch, heads, length, size = shape
    if view.opset < _FIRST_OPSET or view.types.get(source) != FLOAT or not isinstance(heads, int):
        return False
    assert isinstance(size, int)
    if angles != view.shape(sin) or angles not in ((batch, 1, length, size), (1, 1, length, size)):
        view.decline(node, "its angles are not known to be one row for each token")
        return False
    if not _has_equal_halves(view, cos, size) or not _has_equal_halves(view, sin, size):
        view.decline(node, "the two halves of its angles are not known to be equal")
        return False

    build, operand = view.build, trace_operand(view, source, AS_IT_IS, may_scale=False)
    key = ("rotary", cos, sin, batch)
    if key not in view.memo:
        view.memo[key] = [_token_rows(view, cos, operand.source), _table(view, cos, size), _table(view, sin, size)]
    if operand.perm != SWAP_HEADS:
        return view.replace(node, "com.microsoft.RotaryEmbedding", [source, *view.memo[key]])
    # Turning the tokens before their heads are split lets fused attention do the splitting.
    flat = operand.flat or build("Reshape", operand.source, build.constant([0, 0, heads * size], np.int64))
    turned = view.add("com.microsoft.RotaryEmbedding", [flat, *view.memo[key]], node).output[0]
    split = build("Reshape", turned, build.constant([0, 0, heads, size], np.int64))
    return view.replace(node, "Transpose", [split], perm=SWAP_HEADS)


def _has_equal_halves(view: View, value: str, size: int) -> bool:
    """Follows the value back, through what treats all of its last axis alike, to `Concat(a, a)` or a stored table."""
    while (view.shape(value) or ())[-1:] == (size,):
        if value in view.stored:
            table = tensors.to_array(view.stored[value].tensor)
            return np.array_equal(table[..., : size // 2], table[..., size // 2 :])
        step = view.flow.producer.get(value)
        if step is None:
            return False
        if step.op == "Concat":
            is_last_axis = walk.attribute(step.node, "axis") in (-1, len(view.shape(value) or ()) - 1)
            return is_last_axis and len(step.inputs) == 2 and step.inputs[0] == step.inputs[1]
        picks_rows = (
            step.op == "Gather" and not walk.attribute(step.node, "axis") and len(view.shape(step.inputs[0]) or ()) > 1
        )
        if step.op == "Mul" and (scaled := view.with_scalar(step.node)):
            value = scaled[0]
        elif picks_rows or step.op in (*_KEEPING_HALVES, "Unsqueeze", "Squeeze", "Reshape", "Expand"):
            value = step.inputs[0]
        else:
            return False
    return False


def _table(view: View, angles: str, size: int) -> str:
    build = view.build
    rows = build("Reshape", angles, build.constant([-1, size], np.int64))
    return build("Slice", rows, *(build.constant([number], np.int64) for number in (0, size // 2, 1)))


def _token_rows(view: View, angles: str, tokens: str) -> str:
    """[batch, length]: each token's row of the table."""
    build = view.build

    def number(value: int | list[int]) -> str:
        return build.constant(value, np.int64)

    sizes = build("Shape", angles)
    count = build("Mul", build("Gather", sizes, number(0)), build("Gather", sizes, number(2)))
    rows = build("Reshape", build("Range", number(0), count, number(1)), build("Gather", sizes, number([0, 2])))
    if (view.shape(angles) or ())[:1] == (view.shape(tokens) or ())[:1]:
        return rows
    return build(
        "Expand", rows, build("Concat", build("Gather", build("Shape", tokens), number([0])), number([1]), axis=0)
    )
