"""Operators whose CUDA kernel holds an intermediate in fp16, spelled out far enough to round it.

Every other operator is taken to compute in fp32 and to round only its outputs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnx import NodeProto

from onnx_fp16.graph.edit import Builder
from onnx_fp16.targets.cuda.rounding import attention, fused, standard
from onnx_fp16.targets.kernel import Kernel, Store

INNER_ROUNDING: dict[str, Callable[[Kernel], str]] = {
    **standard.REDUCTIONS,
    "Elu": standard.exponential_unit,
    "Selu": standard.exponential_unit,
    "Softplus": standard.softplus,
    "RotaryEmbedding": fused.rotary,
    "com.microsoft.RotaryEmbedding": fused.rotary,
    "com.microsoft.QuickGelu": fused.quick_gelu,
    "com.microsoft.BiasAdd": fused.bias_add,
    "MatMul": standard.product,
    "Gemm": standard.product,
    "com.microsoft.FusedMatMul": standard.product,
    "com.microsoft.Attention": attention.attention,
    "com.microsoft.MultiHeadAttention": attention.multi_head_attention,
    "com.microsoft.GroupQueryAttention": attention.group_query_attention,
    "com.microsoft.SkipLayerNormalization": fused.skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": fused.skip_norm,
    "com.microsoft.EmbedLayerNormalization": fused.embed_norm,
    "com.microsoft.BiasGelu": fused.bias_gelu,
    "com.microsoft.FastGelu": fused.bias_gelu,
    "com.microsoft.BiasSplitGelu": fused.bias_split_gelu,
}
"""ONNX's own Attention is not here: its scores are fp32."""

SPELLED_OUT: dict[str, Callable[[Builder, NodeProto], str]] = {
    "com.microsoft.BiasSplitGelu": partial(fused.split_gelu, store=str),
    "com.microsoft.BiasAdd": partial(fused.sum_with_bias, store=str),
}


def _stored_by(spell_out: Callable[[Builder, NodeProto, Store], object], build: Builder, node: NodeProto) -> list[str]:
    """The values that `spell_out` would round, left unrounded."""
    stored: list[str] = []

    def note(value: str) -> str:
        stored.append(value)
        return value

    spell_out(build, node, note)
    return stored


def _stored_by_attention(build: Builder, node: NodeProto) -> list[str]:
    if not attention.can_open(build, node):
        return []
    return _stored_by(attention.open_up, build, node)


INNER_VALUES: dict[str, Callable[[Builder, NodeProto], list[str]]] = {
    "com.microsoft.Attention": _stored_by_attention,
    "com.microsoft.MultiHeadAttention": _stored_by_attention,
    "com.microsoft.SkipLayerNormalization": partial(_stored_by, fused.skip_statistics),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_stored_by, fused.skip_statistics),
    "com.microsoft.BiasGelu": partial(_stored_by, fused.biased),
    "com.microsoft.FastGelu": partial(_stored_by, fused.biased),
    "com.microsoft.BiasSplitGelu": partial(_stored_by, fused.biased),
}
