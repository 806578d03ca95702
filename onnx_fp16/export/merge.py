"""Joins a decoder's first step and its later steps into one graph, as optimum's merged decoders are."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnx_fp16.graph.io import SWITCH


def merge_decoders(first: ir.Model, later: ir.Model) -> ir.Model:
    """One `If` on `use_cache_branch`, with the weights stored once outside it. Consumes both models.

    The inputs are those of `later`, and the outputs those of `first`. An output that `later` lacks, the
    cross-attention cache that the caller already has, is empty there.
    """
    inputs = {value.name: _like(value, value.name) for value in later.graph.inputs}
    outputs = [_like(value, value.name) for value in first.graph.outputs]
    computed = {value.name: value for value in later.graph.outputs}
    later.graph.outputs[:] = [computed.get(o.name) or _empty_like(o, later.graph) for o in outputs]
    for output, value in zip(outputs, later.graph.outputs, strict=True):
        if output.name in computed:
            output.shape = value.shape

    weights = _make_branch(first.graph, "first", inputs) + _make_branch(later.graph, "later", inputs)
    switch = ir.val(SWITCH, ir.DataType.BOOL, [1])
    branches = {"then_branch": later.graph, "else_branch": first.graph}
    choice = ir.node("If", [switch], branches, outputs=outputs, name="/If")
    graph = ir.Graph(
        [*inputs.values(), switch],
        outputs,
        nodes=[choice],
        initializers=weights,
        opset_imports={**first.opset_imports, **later.opset_imports},
        name="merged_decoder",
    )
    merged = ir.Model(graph, ir_version=first.ir_version, producer_name=first.producer_name)
    common.DeduplicateHashedInitializersPass()(merged)
    return merged


def _make_branch(graph: ir.Graph, label: str, inputs: dict[str | None, ir.Value]) -> list[ir.Value]:
    """Make `graph` read the outer inputs, give its values names of their own, and take its weights out."""
    graph.name = label
    for value in graph.inputs:
        value.replace_all_uses_with(inputs[value.name])
    graph.inputs.clear()
    weights = list(graph.initializers.values())
    graph.initializers.clear()
    for node in graph.all_nodes():
        node.name = f"/{label}{node.name}"
        for value in node.outputs:
            value.name = f"{label}/{value.name}"
    if label == "later":
        for weight in weights:
            weight.name = f"{label}/{weight.name}"
    return weights


def _like(value: ir.Value, name: str | None) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=value.shape)


def _empty_like(output: ir.Value, graph: ir.Graph) -> ir.Value:
    assert output.shape is not None
    # No rows, rather than no tokens: transformers.js and optimum both know the placeholder in this form.
    shape = [0, *(dim if isinstance(dim, int) else 1 for dim in output.shape[1:])]
    empty = ir.val(output.name, ir.DataType.FLOAT, shape)
    value = ir.tensor(np.zeros(shape, np.float32))
    graph.append(ir.node("Constant", [], {"value": value}, outputs=[empty], name=f"/{output.name}"))
    return empty
