"""The start of BERT: the sum of a word's, a position's and perhaps a segment's row, and a LayerNorm."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion import skip_norm
from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.sizes import Dims

ROOTS = skip_norm.ROOTS


class _Lookup(NamedTuple):
    table: str
    ids: str
    shape: Dims
    """Of the ids."""


def embed_layer_norm(view: View, node: NodeProto) -> bool:
    norm = skip_norm.any_norm(view, node)
    if norm is None or not norm.centred or not norm.shift or view.uses[norm.source] != norm.reads:
        return False
    total, shape = view.producer(norm.source, "Add"), view.shape(norm.source) or ()
    terms = [term for name in total.input for term in _terms(view, name)] if total else []
    lookups = [lookup for term in terms if (lookup := _lookup(view, term, norm.sizes))]
    if len(lookups) != len(terms) or len(terms) not in (2, 3) or len(shape) != 3:
        return False

    # Only the positions may be shared by the batch. They are always passed, so that they are looked up like any id.
    *others, positions = sorted(lookups, key=lambda lookup: lookup.shape != shape[:2])
    rows, length = positions.shape if len(positions.shape) == 2 else (0, 0)
    fits = rows in (1, shape[0]) and (length == shape[1] or view.sizes.is_at_most(length, shape[1]))
    if not fits or any(lookup.shape != shape[:2] for lookup in others):
        view.decline(norm.last, "its ids are not known to have one shape")
        return False

    def ids(lookup: _Lookup) -> str:
        """The fused kernel refuses a negative id, and on CUDA reads past its table for a large one.

        Looking the id up among the rows' numbers treats both as Gather does, and is the cast to int32 too.
        """
        rows = np.arange(view.stored[lookup.table].dims[0], dtype=np.int32)
        return view.build("Gather", view.store(rows, f"{lookup.table}_rows"), lookup.ids)

    words, *segments = others
    segment_ids, segment_table = (ids(segments[0]), segments[0].table) if segments else ("", "")
    inputs = [
        ids(words),
        segment_ids,
        words.table,
        positions.table,
        segment_table,
        norm.scale_or_ones(view),
        norm.shift,
    ]
    op = "com.microsoft.EmbedLayerNormalization"
    view.replace(norm.last, op, [*inputs, "", ids(positions)], epsilon=norm.epsilon, mask_index_type=0)
    del norm.last.output[1:]
    return True


def _terms(view: View, value: str) -> list[str]:
    addition = view.inner(value, "Add")
    return list(addition.input) if addition else [value]


def _lookup(view: View, value: str, width: tuple[int, ...]) -> _Lookup | None:
    gather = view.inner(value, "Gather")
    table = view.weight(gather.input[0]) if gather else None
    if gather is None or table is None or walk.attribute(gather, "axis") or tuple(table.dims[1:]) != width:
        return None
    return _Lookup(gather.input[0], gather.input[1], view.shape(gather.input[1]) or ())
