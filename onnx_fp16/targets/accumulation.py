"""Which operators hold a running sum in the half type, and how long each sum is. `simulation/sums/` repeats them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onnx import NodeProto

from onnx_fp16.graph import einsum, walk
from onnx_fp16.graph.operators import ops
from onnx_fp16.graph.shapes import Shape

PRODUCTS = ops("MatMul Gemm Conv ConvTranspose Einsum ms.FusedMatMul")
POOLS = ops("AveragePool GlobalAveragePool")
REDUCTIONS = ops("ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare")
ATTENTION = ops("Attention ms.Attention ms.MultiHeadAttention ms.GroupQueryAttention")
EVERY_KIND = PRODUCTS | POOLS | REDUCTIONS | ATTENTION | ops("ms.MatMulNBits")

LONGEST_OF_LIKE_TERMS = 256
"""So many like terms, added one by one in fp16, are within 1 %. 512 are not, and 4096 ones make 2048."""


@dataclass(frozen=True)
class HalfSums:
    """How a runtime adds up in the half type."""

    operators: frozenset[str]
    terms_per_rounding: int = 1
    """How many terms it adds in fp32 before it rounds the running sum."""
    starts_from_bias: bool = False
    """Whether the bias is the first term, and so raises the running sum all the way."""
    longest: int | None = None
    """A sum of more terms is split or made in fp32 whatever the samples show. So is one of an unknown number."""


def terms(node: NodeProto, shapes: Mapping[str, Shape]) -> int | None:
    """How many terms each element of a product or a pool adds up. None if that depends on the input."""
    first, second = (shapes.get(walk.input_at(node, at)) for at in (0, 1))
    match node.op_type:
        case "Conv":
            return _product(second[1:]) if second else None
        case "ConvTranspose":
            if not second or not (channels := _product(second[:1])) or not (taps := _product(second[2:])):
                return None
            overlap = taps / math.prod(walk.attribute(node, "strides", []))
            return math.ceil(channels / walk.attribute(node, "group", 1) * max(overlap, 1))
        case "AveragePool":
            return math.prod(walk.attribute(node, "kernel_shape"))
        case "GlobalAveragePool":
            return _product(first[2:]) if first else None
        case "Einsum":
            return einsum.terms(node, shapes)
        case "MatMulNBits":
            return walk.attribute(node, "K")
    first_axis, second_axis = -1 - walk.attribute(node, "transA", 0), -2 + walk.attribute(node, "transB", 0)
    found = [axes[max(axis, -len(axes))] for axes, axis in ((first, first_axis), (second, second_axis)) if axes]
    return next((size for size in found if isinstance(size, int)), None)


def _product(sizes: Shape) -> int | None:
    known = [size for size in sizes if isinstance(size, int)]
    return math.prod(known) if len(known) == len(sizes) else None
