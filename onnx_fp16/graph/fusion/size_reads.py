"""Reads each dynamic size where it first appears.

Exports read sizes from the values inside attention, which would keep those alive beside the fused operator.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.passes.duplicates import merge_duplicates
from onnx_fp16.graph.passes.identities import bypass_identities
from onnx_fp16.graph.sizes import Dim, Dims, Size

_ARITHMETIC = ("Shape", "Gather", "Slice", "Concat", "Unsqueeze", "Squeeze", "Reshape", "Cast", "Where", "Expand")


def simplify_sizes(context: Context) -> None:
    View(context).sweep(_ARITHMETIC, _simplify)
    bypass_identities(context)
    prune(context.model)
    merge_duplicates(context)
    prune(context.model)
    View(context).sweep(["Unsqueeze"], _join_unsqueezes)


def size_vector(view: View, dims: Dims) -> str:
    """Build the vector of these sizes, each of which is fixed or has an origin."""
    build, parts = view.build, []
    for fixed, run in groupby(dims, lambda size: isinstance(size, int)):
        sizes = list(run)
        if fixed:
            parts.append(build.constant(np.array(sizes), np.int64, "sizes"))
        parts += [read_sum(view, places) for size in sizes if (places := places_to_read(view, size))]
    return build("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]


def places_to_read(view: View, size: Dim) -> list[tuple[str, int]]:
    """The values and axes whose sizes add up to this one.

    A cache's length is read from its two parts, so that fused attention can be the one that joins them.
    """
    if not isinstance(size, Size) or not size.origin:
        return []
    value, axis = size.origin
    concat = view.producer(value, "Concat")
    if concat is None or len(view.shape(value) or ()) != 4 or walk.attribute(concat, "axis") % 4 != axis:
        return [size.origin]
    places = []
    for name in concat.input:
        part = (view.shape(name) or (0,) * 4)[axis]
        places.append(part.origin if isinstance(part, Size) and part.origin else (name, axis))
    return places


def read_sum(view: View, places: Sequence[tuple[str, int]]) -> str:
    """Build the sum of these values' sizes on these axes, as a vector."""
    return reduce(partial(view.build, "Add"), (_read(view, *place) for place in places))


def _read(view: View, value: str, axis: int) -> str:
    build = view.build
    if view.opset >= 15:
        return build("Shape", value, start=axis, end=axis + 1)
    return build("Gather", build("Shape", value), build.constant([axis], np.int64))


def _simplify(view: View, node: NodeProto) -> bool:
    return _read_at_origin(view, node) or _skip_idle_slice(view, node) or _expand_only_what_grows(view, node)


def _is_readable(content: np.ndarray) -> bool:
    return bool(content.size) and all(isinstance(size, int) or (size and size.origin) for size in content.flat)


def _read_at_origin(view: View, node: NodeProto) -> bool:
    content = view.sizes.contents.get(node.output[0])
    if content is None or not _is_readable(content) or view.types.get(node.output[0]) != "tensor(int64)":
        return False
    vector = size_vector(view, tuple(content.flat))
    return view.replace(node, "Identity" if content.ndim else "Squeeze", [vector])


def _skip_idle_slice(view: View, node: NodeProto) -> bool:
    """Each layer cuts the mask to the length that it has already, and then gets a mask of its own."""
    if node.op_type != "Slice" or len(shape := view.shape(node.input[0]) or ()) < 4:
        return False
    steps = view.sizes.contents.get(node.input[4]) if walk.input_at(node, 4) else np.ones(1)
    is_idle = steps is not None and all(steps == 1) and shape == view.shape(node.output[0])
    return is_idle and view.replace(node, "Identity", node.input[:1])


def _expand_only_what_grows(view: View, node: NodeProto) -> bool:
    target = view.sizes.contents.get(node.input[1]) if node.op_type == "Expand" else None
    shape = view.shape(node.input[0])
    if target is None or shape is None or target.shape != (len(shape),) or not _is_readable(target):
        return False
    grown = tuple(
        1 if isinstance(own, Size) and own == size and own.origin == size.origin else size
        for own, size in zip(shape, target, strict=True)
    )
    return grown != tuple(target) and view.replace(node, "Expand", [node.input[0], size_vector(view, grown)])


def _join_unsqueezes(view: View, node: NodeProto) -> bool:
    earlier = view.inner(node.input[0], "Unsqueeze")
    if earlier is None:
        return False
    first, second = (view.stored.get(walk.input_at(step, 1)) for step in (earlier, node))
    before, after = (stored.small_value() if stored else None for stored in (first, second))
    if before is None or after is None or not before.size or not 0 <= before.min() <= before.max() < after.min():
        return False
    return view.replace(node, "Unsqueeze", [earlier.input[0], view.build.constant(np.append(before, after), np.int64)])
