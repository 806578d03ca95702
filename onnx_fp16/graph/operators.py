"""Sets of operators that behave alike, whatever their precision and wherever they run."""

from __future__ import annotations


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

LINEAR_INPUTS: dict[str, tuple[int, int, int]] = {
    **dict.fromkeys(PRODUCTS, (0, 1, 2)),
    "com.microsoft.MatMulNBits": (0, 2, 5),
}
"""For each product, the positions of its two factors and of its bias. A quantised weight's factor is its scales."""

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

DEQUANTISERS = ops("DequantizeLinear ms.DequantizeLinear")
QUANTISERS = ops("QuantizeLinear ms.QuantizeLinear DynamicQuantizeLinear")

INTEGER_MATRIX = ops(
    """MatMulInteger ConvInteger QLinearMatMul QLinearConv ms.QGemm ms.QAttention ms.MatMulIntegerToFloat
    ms.DynamicQuantizeMatMul ms.DynamicQuantizeLSTM"""
)
"""The products that quantise both of their factors."""
