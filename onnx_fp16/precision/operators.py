"""What is known about operators and about fp16, as data."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

HALF_MAX = 65504.0
HALF_MIN_NORMAL = 2.0**-14


def ops(names: str) -> frozenset[str]:
    """A set of operators, where `ms.` is short for `com.microsoft.`."""
    return frozenset(name.replace("ms.", "com.microsoft.") for name in names.split())


CONTROL = ops("If Loop Scan")
LOOKUPS = ops("Gather GatherElements GatherND")
SIZES = ops("Shape Size")
COMPARISONS = ops("Equal Greater GreaterOrEqual Less LessOrEqual")
ROUNDINGS = ops("Ceil Floor Round Mod")

PRODUCTS = ops("MatMul Gemm Conv ConvTranspose ms.FusedMatMul")
"""Linear in each of the first two inputs, with an optional bias as the third."""

MATRIX = PRODUCTS | ops(
    """Einsum LSTM GRU RNN DeformConv Attention ms.Attention ms.MultiHeadAttention ms.GroupQueryAttention
    ms.MatMulNBits ms.MatMulBnb4 ms.FusedConv ms.FusedGemm ms.NhwcConv"""
)

MOVES = (
    CONTROL
    | LOOKUPS
    | ops(
        """Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Concat Where Pad Trilu
        Compress DepthToSpace SpaceToDepth ReverseSequence Scatter ScatterND ScatterElements Dropout"""
    )
)
"""Each element of the output is, as a rule, an element of an input."""

DATA_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(MOVES - CONTROL - {"Concat"}, (0,)),
    **dict.fromkeys(ops("Pad Scatter ScatterND ScatterElements"), (0, 2)),
    **dict.fromkeys(SIZES | ops("ConstantOfShape EyeLike RandomNormalLike RandomUniformLike"), ()),
    "Where": (1, 2),
}
"""The inputs whose values reach the output, where not all do."""

SUMS = ops("ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp CumSum")

UNSTABLE: dict[str, str] = {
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

QUANTISERS = ops("QuantizeLinear DequantizeLinear ms.QuantizeLinear ms.DequantizeLinear")


def half_kernel(op: str, version: int) -> list[str]:
    """The type variables that CUDA's kernel for this revision takes in fp16; none if there is none."""
    revisions = _kernels().get(op, {})
    known = [int(first) for first in revisions if int(first) <= version]
    return revisions[str(max(known))] if known else []


@cache
def _kernels() -> dict[str, dict[str, list[str]]]:
    # Made by tools/cuda_kernel_table.py.
    return json.loads(Path(__file__).with_name("cuda_kernels.json").read_bytes())["operators"]
