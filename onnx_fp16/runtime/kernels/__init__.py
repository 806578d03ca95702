"""Operators whose CUDA kernel holds an intermediate in fp16, spelled out far enough to round it.

Each entry adds the nodes that compute the operator's first output, and returns that value. The
simulation rounds it like any other.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_fp16.runtime.kernels import standard
from onnx_fp16.runtime.kernels.base import Kernel, rounded

__all__ = ["KERNELS", "Kernel", "rounded"]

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
}
