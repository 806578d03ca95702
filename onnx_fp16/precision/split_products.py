"""Computes an fp32 product in parts, so that it keeps its digits on a GPU that rounds each factor to TF32.

Each factor is the sum of a `high` part, which TF32 holds exactly, and a small `low` part. Then

    a · b = high(a) · high(b) + high(a) · low(b) + low(a) · high(b)

to about 21 bits. A factor that was widened from a half type has no low part. A weight stays one fp32 tensor in the
file, and the runtime folds its parts into constants as it loads it.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection

from onnx import ModelProto, NodeProto

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import PRODUCTS
from onnx_fp16.targets import Target
from onnx_fp16.targets.half import HALF_TYPES

SPLITTER = 2.0**13 + 1  # fp32 has 13 more bits than TF32.

_MARK = secrets.token_hex(8)  # No file can come with it.
_HALVES = {half.tensor_type for half in HALF_TYPES.values()}


def assumes_tf32(config: OptimizationConfig, target: Target) -> bool:
    """With fp16 off, the arithmetic is the source's own, and the file is as a rule meant for a CPU."""
    return target.uses_tf32 and config.tf32 and config.fp16


def can_be_split(step: Step) -> bool:
    return step.op in PRODUCTS or (step.op == "Einsum" and len(step.inputs) == 2)


def marked(model: ModelProto, keys: Collection[str]) -> ModelProto:
    """A copy in which these products can be found again after a conversion has renamed their outputs."""
    result = edit.copy(model)
    for node in walk.nodes(result.graph):
        if walk.key(node) in keys:
            node.doc_string += _MARK
    return result


def is_marked(node: NodeProto) -> bool:
    return node.doc_string.endswith(_MARK)


def split_marked(model: ModelProto) -> None:
    flow = Flow(model)
    widened = {step.key for step in flow.steps if step.op == "Cast" and flow.types.get(step.inputs[0]) in _HALVES}

    def rewrite(build: edit.Builder, node: NodeProto) -> None:
        if is_marked(node):
            node.doc_string = node.doc_string.removesuffix(_MARK)
            if not widened.issuperset(node.input[:2]):
                _split(build, node, widened)
                return
        build.add(node)

    edit.rewrite_nodes(model, rewrite)


def high_part(build: edit.Builder, value: str) -> str:
    """Veltkamp's splitting: with c = x * (2**13 + 1), the value c - (c - x) is x without its last 13 bits."""
    spread = build("Mul", value, build.constant(SPLITTER, name="tf32_splitter"))
    return build("Sub", spread, build("Sub", spread, value))


def _split(build: edit.Builder, node: NodeProto, exact: Collection[str]) -> None:
    factors, result = list(node.input[:2]), node.output[0]
    highs = [name if name in exact else high_part(build, name) for name in factors]
    corrections = []
    for at, name in enumerate(factors):
        if name in exact:
            continue
        correction = edit.copy(node)
        correction.input[:] = highs
        correction.input[at] = build("Sub", name, highs[at])
        if node.op_type == "Gemm" and build.opset < 11:  # There its bias is not optional.
            correction.input.append(build.constant([0.0]))
        correction.output[0] = build.names.fresh(f"{result}_low")
        correction.name = build.names.fresh(f"{walk.label(node)}/low")
        build.add(correction)
        corrections.append(correction.output[0])
    node.input[:2] = highs
    node.output[0] = build.names.fresh(f"{result}_high")
    build.add(node)
    build("Add", node.output[0], build("Add", *corrections) if len(corrections) > 1 else corrections[0], output=result)


def is_correction(flow: Flow, step: Step) -> bool:
    """Whether the product reads a low part, and so is work that a split has added."""

    def operands(value: str, op: str) -> list[str]:
        source = flow.producer.get(value)
        return source.inputs if source and source.op == op else ["", ""]

    def is_low(value: str) -> bool:
        whole, high = operands(value, "Sub")
        multiplied, factor = operands(operands(high, "Sub")[0], "Mul")
        return multiplied == whole and flow.scalar(factor) == SPLITTER

    return can_be_split(step) and any(map(is_low, step.inputs[:2]))
