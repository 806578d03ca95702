"""Replaces attention by onnxruntime's fused operators."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion import query_rows
from onnx_fp16.graph.fusion.attention_cache import find_cache, without_repeats
from onnx_fp16.graph.fusion.attention_match import AS_IT_IS, SWAP_HEADS, Attention, Operand, match
from onnx_fp16.graph.fusion.projections import pack, projection
from onnx_fp16.graph.fusion.scores import Term, attention_bias, is_same_for_all_heads
from onnx_fp16.graph.fusion.view import View

ROOTS = ("Softmax",)


def packed_attention(view: View, node: NodeProto) -> bool:
    """Self-attention with its three projections, whose weights become one."""
    found = match(view, node)
    if found is None or not all(operand.flat and operand.is_private for operand in found.operands):
        return False
    if found.head_sizes[0] != found.head_sizes[1]:  # Once the layer is wide, CUDA's kernel refuses that.
        return False
    layers = [layer for operand in found.operands if (layer := projection(view, operand.flat))]
    if len(layers) < 3 or len({layer.source for layer in layers}) > 1 or not (packed := pack(view, layers, True)):
        return False
    query, key, _ = found.operands
    found = _with_a_bias(view, found)
    bias, has_key = attention_bias(view, found.scores, found.lengths, found.guarded)
    attributes = {"num_heads": found.heads, "scale": query.flat_scale * key.flat_scale * found.scores.scale}
    inputs = [layers[0].source, packed.weight, packed.bias, "", "", bias]
    fused = view.add("com.microsoft.Attention", inputs, node, qkv_hidden_sizes=packed.widths, **attributes)
    return _deliver(view, found, fused.output[0], has_key)


def multi_head_attention(view: View, node: NodeProto) -> bool:
    """Any other attention, with its cache and its grouped queries. Projections and rotary positions stay outside."""
    found = match(view, node)
    if found is None:
        return False
    query, *others = found.operands
    found, can_rearrange = _with_a_bias(view, found), view.opset >= query_rows.FIRST_OPSET
    is_misaligned = query_rows.may_be_misaligned(found.lengths)
    if is_misaligned and not can_rearrange:
        view.decline(node, f"its keys may have any length, which needs opset {query_rows.FIRST_OPSET}")
        return False
    (key, value), groups = (others[0], others[1]), 1
    if can_rearrange and is_same_for_all_heads(view, found.scores):
        (key, value), groups = without_repeats(view, (key, value))
    is_flat, has_one_size = bool(key.flat and value.flat), found.head_sizes[0] == found.head_sizes[1]
    if not is_flat and not has_one_size:
        view.decline(node, "its keys and values differ in size, and do not come straight from projections")
        return False

    build, key_heads = view.build, found.heads // groups
    cache = find_cache(view, found, (key, value))
    bias, has_key = attention_bias(view, found.scores, found.lengths, found.guarded, cache.length if cache else ())
    width = build.constant([0, 0, found.heads * found.head_sizes[0]], np.int64)
    queries = query.flat or build("Reshape", _arranged(view, query, SWAP_HEADS), width)
    rows = query_rows.rows_for(view, bias, key_heads, groups) if groups > 1 or is_misaligned else None
    if rows:
        queries, bias = query_rows.rearranged(view, queries, rows.inwards, key_heads, found.head_sizes[0]), rows.bias

    if cache:
        inputs = [queries, *cache.new, "", "", bias, *cache.past]
    else:
        inputs = [queries, *(each.flat if is_flat else _arranged(view, each, AS_IT_IS) for each in (key, value))]
        inputs += ["", "", bias]
    scale = query.flat_scale * (key.flat_scale if is_flat else key.scale) * found.scores.scale
    fused = view.add("com.microsoft.MultiHeadAttention", inputs, node, num_heads=key_heads, scale=scale)
    if cache:
        fused.output.extend(map(view.release, cache.present))
    result = fused.output[0]
    if rows:
        result = query_rows.rearranged(view, result, rows.outwards, found.heads, found.head_sizes[1])
    return _deliver(view, found, result, has_key)


def _with_a_bias(view: View, found: Attention) -> Attention:
    """Without one, onnxruntime may pick the kernels that it took from TensorRT, which add their products up in fp16."""
    if found.scores.terms:
        return found
    zero = view.build.constant(0, name="no_mask")
    view.sizes.shapes[zero] = ()
    return replace(found, scores=replace(found.scores, terms=(Term(zero),)))


def _arranged(view: View, operand: Operand, order: tuple[int, ...]) -> str:
    perm = tuple(operand.perm[axis] for axis in order)
    return operand.source if perm == AS_IT_IS else view.build("Transpose", operand.source, perm=perm)


def _deliver(view: View, found: Attention, result: str, has_key: str) -> bool:
    """Put the result, which is [batch, length, width], in the place of as many of the last nodes as it can take."""
    build = view.build
    if has_key:
        result = build("Where", has_key, result, build.constant(0))
    split = build.constant([0, 0, found.heads, found.head_sizes[1]], np.int64)
    transpose = view.reader(found.weighted.output[0], "Transpose")
    if transpose is None or tuple(walk.attribute(transpose, "perm", ())) != SWAP_HEADS:
        return view.replace(found.weighted, "Transpose", [build("Reshape", result, split)], perm=SWAP_HEADS)
    merge = view.reader(transpose.output[0], "Reshape")
    merged = (*(view.shape(transpose.output[0]) or ())[:2], found.heads * found.head_sizes[1])
    if merge is None or view.shape(merge.output[0]) != merged:
        return view.replace(transpose, "Reshape", [result, split])
    return view.rename(result, merge)
