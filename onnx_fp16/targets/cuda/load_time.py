"""What onnxruntime does to a graph as it loads it, where that matters in half precision."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.order import sort_scopes
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.targets.half import HalfType


def folded_alpha(flow: Flow, step: Step) -> tuple[float, list[Step]]:
    """The factor `alpha` that a product hands to cuBLAS, and the steps that onnxruntime folds into it.

    Those are the Mul and Div by a scalar just before a MatMul, and just after it.
    """
    if step.op not in ("MatMul", "Gemm", "com.microsoft.FusedMatMul"):
        return 1.0, []
    alpha = walk.attribute(step.node, "alpha", 1.0)
    if step.op == "Gemm":
        return alpha, []
    neighbours = [flow.producer[name] for name in step.inputs if name in flow.producer]
    readers = flow.readers.get(step.key, [])
    if len(readers) == 1 and step.key not in flow.outputs:
        neighbours += readers
    folded = []
    for neighbour in neighbours:
        factor = _scalar_factor(flow, neighbour)
        if factor is not None:
            alpha *= factor
            folded.append(neighbour)
    return alpha, folded


def _scalar_factor(flow: Flow, step: Step) -> float | None:
    """What the step multiplies by, if it is a Mul or a Div by a stored number."""
    if step.op == "Mul":
        for name in step.inputs:
            if (factor := flow.scalar(name)) is not None:
                return factor
    if step.op == "Div" and (divisor := flow.scalar(step.inputs[1])):
        return 1 / divisor
    return None


def guard_against_rewrites(model: ModelProto, half: HalfType) -> None:
    _shield_layer_norms(model, half)
    _shield_batch_transposes(model, half)


def _shield_batch_transposes(model: ModelProto, half: HalfType) -> None:
    """Keep a Transpose that moves the batch axis, as after an LSTM, apart from a MatMul of another rank.

    With a Cast between the two, onnxruntime swaps the Cast and the Transpose, gives up on fusing them, and crashes on
    what it has left. The CPU provider adds such a Cast itself. A Reshape to the same shape launches no kernel.
    """
    if not any(_moves_the_batch(node) for node in walk.nodes(model.graph)):
        return
    flow, build = Flow(model), edit.Builder(model)
    for step in flow.steps:
        if not _moves_the_batch(step.node):
            continue
        rank = len(walk.attribute(step.node, "perm"))
        values = [step.key, *(reader.key for reader in flow.readers.get(step.key, ()) if reader.op == "Cast")]
        products = [reader for name in values for reader in flow.readers.get(name, ()) if reader.op == "MatMul"]
        others = [flow.producer.get(name) for each in products for name in each.inputs if name not in values]
        would_fuse = all(other and len(walk.attribute(other.node, "perm", ())) == rank for other in others)
        if not would_fuse and any(flow.types.get(name) == half.tensor_type for name in values):
            step.node.output[0] = build.names.fresh(f"{step.key}_transposed")
            build("Reshape", step.node.output[0], build.constant([0] * rank, np.int64), output=step.key)
            flow.home[step.key].node.extend(build.take())
    sort_scopes(model)


def _moves_the_batch(node: NodeProto) -> bool:
    perm = walk.attribute(node, "perm", []) if node.op_type == "Transpose" else []
    return len(perm) > 2 and 0 in perm[-2:] and [axis for axis in perm if axis] == list(range(1, len(perm)))


def _shield_layer_norms(model: ModelProto, half: HalfType) -> None:
    """Keep a spelled-out LayerNorm that is wholly fp32 apart from the Cast before it.

    From opset 17 onnxruntime fuses that Cast in, and then refuses its own result. A Sum of one input
    changes nothing and, unlike an Identity, is still there when the fusion looks.
    """
    if walk.opset(model) < 17 or not any(node.op_type == "ReduceMean" for node in walk.nodes(model.graph)):
        return
    flow, build = Flow(model), edit.Builder(model)
    for step in flow.steps:
        if step.op != "Cast":
            continue
        widens = flow.types.get(step.inputs[0]) == half.tensor_type and flow.types.get(step.key) == FLOAT
        if widens and _starts_layer_norm(flow, step.key):
            step.node.output[0] = build.names.fresh(f"{step.key}_cast")
            build("Sum", step.node.output[0], output=step.key)
            flow.home[step.key].node.extend(build.take())
    sort_scopes(model)


def _starts_layer_norm(flow: Flow, value: str) -> bool:
    """Whether the value is averaged, centred, divided and multiplied, in that order."""
    values = [value]
    for op in ("ReduceMean", "Sub", "Div", "Mul"):
        values = [reader.key for name in values for reader in flow.readers.get(name, ()) if reader.op == op]
    return bool(values)
