"""onnxruntime's CUDA provider, computing in float16."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

from onnx_fp16.graph.fusion import Fusion, attention, gated_gelu, gelu, norms, skip_norm
from onnx_fp16.graph.operators import ops
from onnx_fp16.targets.cuda import load_time, rounding
from onnx_fp16.targets.half import FLOAT16
from onnx_fp16.targets.target import Target

_UNSTABLE = {
    **dict.fromkeys(
        ops("ReduceSum ReduceL1 ReduceLogSum ReduceLogSumExp"), "a long sum can pass 65504, where fp16 ends"
    ),
    "ReduceMean": "CUDA stores the sum in fp16 before dividing, so 768 values of 100 overflow",
    **dict.fromkeys(ops("ReduceL2 ReduceSumSquare LpNormalization"), "squares overflow fp16 from 256 on"),
    "CumSum": "CUDA keeps the running sum in fp16, where 2048 + 1 is 2048",
    "ReduceProd": "a long product leaves fp16's range of 6e-8 to 65504",
    "com.microsoft.Inverse": "inverting amplifies fp16's rounding error of 5e-4",
    **dict.fromkeys(ops("RandomUniform RandomUniformLike"), "in fp16 about 1 draw in 4096 is exactly 1"),
}

_HALF_SQUARES = "it holds a row's mean square in fp16, so it is wrong once the root of that reaches 256"

_FUSIONS = (
    Fusion("LayerNormalization", 1, norms.ROOTS, norms.layer_norm, revision=17),
    Fusion("RMSNormalization", 1, norms.ROOTS, norms.rms_norm, revision=23),
    Fusion("Gelu", 1, gelu.ROOTS, gelu.gelu, revision=20),
    Fusion("BiasGelu", 2, ("Gelu", *gelu.ROOTS), gelu.bias_gelu),
    Fusion("BiasSplitGelu", 2, gated_gelu.ROOTS, gated_gelu.bias_split_gelu, needs_cuda=True),
    Fusion("SkipLayerNormalization", 2, skip_norm.ROOTS, skip_norm.skip_layer_norm, narrows=_HALF_SQUARES),
    Fusion("SkipSimplifiedLayerNormalization", 2, skip_norm.ROOTS, skip_norm.skip_rms_norm, narrows=_HALF_SQUARES),
    Fusion("Attention", 2, attention.ROOTS, attention.packed_attention),
    Fusion("MultiHeadAttention", 2, attention.ROOTS, attention.multi_head_attention),
)


def _half_kernel(op: str, version: int) -> list[str]:
    """The table has an entry for each revision at which an operator's kernels change."""
    revisions = _kernel_table().get(op, {})
    earlier = [int(first) for first in revisions if int(first) <= version]
    if not earlier:
        return []
    return revisions[str(max(earlier))]


@cache
def _kernel_table() -> dict[str, dict[str, list[str]]]:
    # Made by tools/cuda_kernel_table.py.
    return json.loads(Path(__file__).with_name("kernels.json").read_bytes())["operators"]


CUDA = Target(
    name="cuda",
    label="CUDA",
    half=FLOAT16,
    provider="cuda",
    half_kernel=_half_kernel,
    unstable=_UNSTABLE,
    fusions=_FUSIONS,
    inner_rounding=rounding.INNER_ROUNDING,
    inner_values=rounding.INNER_VALUES,
    folded_scale=load_time.folded_alpha,
    guard_against_rewrites=load_time.guard_against_rewrites,
)
