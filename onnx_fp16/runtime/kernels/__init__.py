"""Operators whose CUDA kernel holds an intermediate in fp16, spelled out far enough to round it.

Each entry adds the nodes that compute the operator's first output, and returns that value. The
simulation rounds it like any other.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.edit import Builder
from onnx_fp16.runtime.kernels import attention, fused, standard
from onnx_fp16.runtime.kernels.base import Kernel, rounded

__all__ = ["KERNELS", "Kernel", "held_values", "holds_values", "rounded"]

KERNELS: dict[str, Callable[[Kernel], str]] = {
    "ReduceMean": standard.reduce_mean,
    "ReduceSumSquare": standard.reduce_sum_square,
    "ReduceL2": standard.reduce_l2,
    "ReduceLogSum": standard.reduce_log_sum,
    "CumSum": standard.cumulative_sum,
    "Sum": standard.variadic_sum,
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

_INSIDES: dict[str, Callable[[Builder, NodeProto, fused.Store], object]] = {
    "com.microsoft.Attention": attention.open_up,
    "com.microsoft.MultiHeadAttention": attention.open_up,
    "com.microsoft.SkipLayerNormalization": fused.skip_statistics,
    "com.microsoft.SkipSimplifiedLayerNormalization": fused.skip_statistics,
    "com.microsoft.BiasGelu": fused.biased,
    "com.microsoft.FastGelu": fused.biased,
    "com.microsoft.BiasSplitGelu": fused.biased,
}


def holds_values(node: NodeProto) -> bool:
    """Whether `held_values` can see into this operator."""
    return walk.op(node) in _INSIDES


def held_values(build: Builder, node: NodeProto) -> list[str]:
    """Add nodes that compute what a fused fp32 node would hold in fp16, so that its range can be measured."""
    held: list[str] = []

    def note(value: str) -> str:
        held.append(value)
        return value

    inside = _INSIDES[walk.op(node)]
    if inside is not attention.open_up or attention.can_open(build, node):
        inside(build, node, note)
    return held
