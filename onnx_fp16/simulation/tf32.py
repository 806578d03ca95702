"""Gives fp32 products the 10 bits that NVIDIA's GPUs give them by default.

From Ampere on, the factors of an fp32 MatMul or Conv are rounded to TF32, which has fp32's range and fp16's digits.
"""

from __future__ import annotations

from onnx import ModelProto, NodeProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import PRODUCTS, ops
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.precision.split_products import high_part, is_marked

_FACTORS = {
    **dict.fromkeys(PRODUCTS | ops("Einsum ms.FusedConv ms.FusedGemm ms.Attention"), 2),
    **dict.fromkeys(ops("LSTM GRU RNN Attention ms.MultiHeadAttention"), 3),
}
"""For each operator that uses TF32, how many of its first inputs are factors."""

_LARGEST = 1e30  # Beyond this, a value times the splitter would overflow.


def fp32_products(flow: Flow) -> list[Step]:
    """A search only marks the products that it would split, since it is quicker not to round them."""
    products = (step for step in flow.steps if step.op in _FACTORS and flow.types.get(step.key) == FLOAT)
    return [step for step in products if not is_marked(step.node)]


def round_factors(model: ModelProto, keys: frozenset[str]) -> None:
    """Round the factors of the nodes with these first outputs."""

    def rewrite(build: edit.Builder, node: NodeProto) -> None:
        for at, name in enumerate(node.input[: _FACTORS[walk.op(node)]] if walk.key(node) in keys else ()):
            node.input[at] = name and _rounded(build, name)
        build.add(node)

    if keys:
        edit.rewrite_nodes(model, rewrite)


def _rounded(build: edit.Builder, value: str) -> str:
    rounded = high_part(build, value)
    if build.opset < 9:
        return rounded
    return build("Where", build("Less", build("Abs", value), build.constant(_LARGEST)), rounded, value)
