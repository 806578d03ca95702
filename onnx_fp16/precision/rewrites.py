"""What onnxruntime does to a graph as it loads it, where that matters in fp16."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.order import sort_nodes
from onnx_fp16.graph.types import FLOAT, HALF
from onnx_fp16.precision.flow import Flow, Step


def folded_alpha(flow: Flow, step: Step) -> tuple[float, list[Step]]:
    """The factor that a product hands to cuBLAS in fp16, and the scalar Mul and Div folded into it."""
    if step.op not in ("MatMul", "Gemm", "com.microsoft.FusedMatMul"):
        return 1.0, []
    alpha = walk.attribute(step.node, "alpha", 1.0)
    if step.op == "Gemm":
        return alpha, []
    neighbours = [flow.producer[name] for name in step.inputs if name in flow.producer]
    after = flow.readers.get(step.key, [])
    if len(after) == 1 and step.key not in flow.outputs:
        neighbours += after
    scales = []
    for neighbour in neighbours:
        if (factor := _factor(flow, neighbour)) is not None:
            alpha *= factor
            scales.append(neighbour)
    return alpha, scales


def alpha_error(alpha: float) -> float:
    """What a product is multiplied by when its `alpha` is rounded to fp16."""
    with np.errstate(over="ignore"):
        return float(np.float16(alpha)) / alpha if alpha else 1.0


def _factor(flow: Flow, step: Step) -> float | None:
    if step.op == "Mul":
        return next((found for found in map(flow.scalar, step.inputs) if found is not None), None)
    divisor = flow.scalar(step.inputs[1]) if step.op == "Div" else None
    return 1 / divisor if divisor else None


def shield_layer_norms(model: ModelProto) -> None:
    """Keep a spelled-out LayerNorm that is wholly fp32 apart from the Cast before it.

    From opset 17 onnxruntime fuses that Cast in, and then refuses its own result. A Sum of one input
    changes nothing and, unlike an Identity, is still there when the fusion looks.
    """
    if walk.opset(model) < 17 or not any(node.op_type == "ReduceMean" for node in walk.nodes(model.graph)):
        return
    flow, build = Flow(model), edit.Builder(model)
    for step in flow.steps:
        if step.op == "Cast" and (flow.types.get(step.inputs[0]), flow.types.get(step.key)) == (HALF, FLOAT):
            values = [step.key]
            for op in ("ReduceMean", "Sub", "Div", "Mul"):
                values = [reader.key for value in values for reader in flow.readers.get(value, ()) if reader.op == op]
            if values:
                step.node.output[0] = build.names.fresh(f"{step.key}_cast")
                build("Sum", step.node.output[0], output=step.key)
                flow.home[step.key].node.extend(build.take())
    for graph in walk.graphs(model.graph):
        sort_nodes(graph)
