"""What holds for every runtime."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

from onnx_fp16.graph.fusion import Fusion, gelu, norms
from onnx_fp16.graph.operators import MATRIX, ops
from onnx_fp16.targets import accumulation
from onnx_fp16.targets.half import HalfType

STANDARD_FUSIONS = (
    Fusion("LayerNormalization", 1, norms.ROOTS, norms.layer_norm, revision=17),
    Fusion("RMSNormalization", 1, norms.ROOTS, norms.rms_norm, revision=23),
    Fusion("Gelu", 1, gelu.ROOTS, gelu.gelu, revision=20),
)
"""Those whose result is an operator of ONNX's own."""

_SWEPT = ops(
    """ms.BiasGelu ms.FastGelu ms.GatherBlockQuantized ms.Gelu ms.MatMulNBits ms.QuickGelu ms.RotaryEmbedding
    ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization"""
)


def unstable_operators(half: HalfType, runtime: str) -> dict[str, str]:
    """A type with a short range overflows in these, and one with few digits loses their small terms."""
    label, count = half.label, half.largest_count
    reasons = {
        "CumSum": f"{runtime} keeps the running sum in {label}, where {count} + 1 is {count}",
        "com.microsoft.Inverse": f"inverting amplifies {label}'s rounding error of {half.rounding_text}",
        **dict.fromkeys(ops("RandomUniform RandomUniformLike"), f"in {label} about 1 draw in {2 * count} is exactly 1"),
    }
    sums, squares = (
        ops("ReduceSum ReduceL1 ReduceLogSum ReduceLogSumExp"),
        ops("ReduceL2 ReduceSumSquare LpNormalization"),
    )
    if half.has_wide_range:
        lost = f"a long sum loses its small terms; {half.stall_text}"
        return reasons | dict.fromkeys(sums | squares | ops("ReduceMean ReduceProd"), lost)
    return reasons | {
        **dict.fromkeys(sums, f"a long sum can pass {half.largest:g}, where {label} ends"),
        **dict.fromkeys(squares, f"squares overflow {label} from {half.largest**0.5:.0f} on"),
        "ReduceMean": f"{runtime} holds the sum in {label} before it divides, and a long sum can pass {half.largest:g}",
        "ReduceProd": f"a long product leaves {label}'s range of 6e-8 to {half.largest:g}",
    }


def unswept(table: Path, half: HalfType, runtime: str) -> dict[str, str]:
    """For a runtime that adds up in the half type: the operators that are never trusted with it.

    Those are the matrix operators whose sums cannot be split, and those of onnxruntime's own that tests/runtimes has
    not compared with their simulation.
    """
    own = {op for op in _read(table) if op.startswith("com.microsoft.")} - _SWEPT
    unsplittable = MATRIX - accumulation.PRODUCTS - _SWEPT
    return {
        **dict.fromkeys(own, f"how {runtime} rounds inside it is not known"),
        **dict.fromkeys(unsplittable, f"{runtime} adds its products up in {half.label}; {half.stall_text}"),
    }


def kernel_in_table(table: Path, op: str, version: int) -> list[str]:
    """A table from `tools/` has an entry for each revision at which an operator's kernels change."""
    revisions = _read(table).get(op, {})
    earlier = [int(first) for first in revisions if int(first) <= version]
    return revisions[str(max(earlier))] if earlier else []


@cache
def _read(table: Path) -> dict[str, dict[str, list[str]]]:
    return json.loads(table.read_bytes())["operators"]
