"""onnxruntime's CUDA provider."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from onnx_fp16.graph.fusion import Fusion, attention, embedding, gated_gelu, gelu, projections, rotary, skip_norm
from onnx_fp16.targets import common
from onnx_fp16.targets.cuda import load_time, rounding, serving
from onnx_fp16.targets.half import FLOAT16, HalfType
from onnx_fp16.targets.target import Target

_HALF_SQUARES = "it holds a row's mean square in fp16, so it is wrong once the root of that reaches 256"

_FUSIONS = (
    *common.STANDARD_FUSIONS,
    Fusion("BiasGelu", 2, ("Gelu", *gelu.ROOTS), gelu.bias_gelu),
    Fusion("BiasSplitGelu", 2, gated_gelu.ROOTS, gated_gelu.bias_split_gelu),
    Fusion("EmbedLayerNormalization", 2, embedding.ROOTS, embedding.embed_layer_norm, narrows=_HALF_SQUARES),
    Fusion("SkipLayerNormalization", 2, skip_norm.ROOTS, skip_norm.skip_layer_norm, narrows=_HALF_SQUARES),
    Fusion("SkipSimplifiedLayerNormalization", 2, skip_norm.ROOTS, skip_norm.skip_rms_norm, narrows=_HALF_SQUARES),
    Fusion("RotaryEmbedding", 2, rotary.ROOTS, rotary.rotary_embedding),
    Fusion("Attention", 2, attention.ROOTS, attention.packed_attention),
    Fusion("MultiHeadAttention", 2, attention.ROOTS, attention.multi_head_attention),
    Fusion("PackedProjections", 2, projections.ROOTS, projections.packed_projections),
)


def target(half: HalfType) -> Target:
    table = Path(__file__).with_name(f"kernels-{half.name}.json")  # Made by tools/kernel_table.py.
    return Target(
        name="cuda",
        label="CUDA",
        half=half,
        backends=("cuda", "simulated"),
        uses_tf32=True,
        tf32_remedy='Give the CUDA provider the option {"use_tf32": 0}',
        half_kernel=partial(common.kernel_in_table, table),
        unstable=common.unstable_operators(half, "CUDA"),
        # Few of onnxruntime's fused operators have a bfloat16 kernel.
        fusions=_FUSIONS if half is FLOAT16 else common.STANDARD_FUSIONS,
        inner_rounding=rounding.INNER_ROUNDING,
        spelled_out=rounding.SPELLED_OUT,
        inner_values=rounding.INNER_VALUES,
        folded_scale=load_time.folded_alpha,
        finish=serving.refuse_old_releases,
        serving=serving.serving,
        guard_against_rewrites=load_time.guard_against_rewrites,
    )
