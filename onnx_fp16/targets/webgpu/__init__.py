"""onnxruntime's WebGPU provider, which onnxruntime-web and transformers.js use in a browser."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from onnx_fp16.graph.operators import MATRIX
from onnx_fp16.targets import accumulation, common
from onnx_fp16.targets.cuda import load_time
from onnx_fp16.targets.cuda.rounding import standard
from onnx_fp16.targets.half import HalfType
from onnx_fp16.targets.target import Target

_TABLE = Path(__file__).with_name("kernels.json")  # Made by tools/webgpu_kernel_table.py.

# A sum of this many like terms is still within 1 % in fp16. One of 4096 ones is 2048.
_LONGEST_SUM = 512


def target(half: HalfType) -> Target:
    unsimulated_sums = MATRIX - accumulation.SUMMING - {"com.microsoft.MatMulNBits"}
    return Target(
        name="webgpu",
        label="WebGPU",
        half=half,
        has_tensor_cores=False,
        backends=("webgpu", "simulated"),
        half_kernel=partial(common.kernel_in_table, _TABLE),
        unstable={
            **common.unstable_operators(half, "WebGPU"),
            **dict.fromkeys(unsimulated_sums, f"WebGPU adds its products up in {half.label}; {half.stall_text}"),
        },
        fusions=common.STANDARD_FUSIONS,
        terms_per_rounding=1,
        longest_sum=_LONGEST_SUM,
        inner_rounding={**standard.REDUCTIONS, **accumulation.inner_rounding(1)},
        guard_against_rewrites=load_time.guard_against_rewrites,
    )
