"""Folds a BatchNormalization into the weights of the Conv before it."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.folding import MAX_BYTES
from onnx_fp16.storage import tensors


def fold_batchnorm(context: Context) -> int:
    model = context.model
    if not any(node.op_type == "BatchNormalization" for node in walk.nodes(model.graph)):
        return 0
    known = {name: s.tensor for name, s in context.fixed_tensors().items() if s.tensor.data_type == TensorProto.FLOAT}
    uses, names = edit.use_counts(model.graph), edit.Names.of(model)
    changes = 0
    for graph in walk.graphs(model.graph):
        convs = {node.output[0]: node for node in graph.node if walk.op(node) == "Conv" and context.may_change(node)}
        folded = []
        for norm in graph.node:
            if walk.op(norm) != "BatchNormalization" or not context.may_change(norm):
                continue
            conv = convs.get(norm.input[0])
            # A weight that something else reads would be stored twice.
            if conv is None or uses[norm.input[0]] > 1 or uses[conv.input[1]] > 1:
                continue
            if (parameters := _folded(conv, norm, known)) is None:
                continue
            stems = (conv.input[1], walk.input_at(conv, 2) or norm.input[2])
            del conv.input[1:]
            for stem, values in zip(stems, parameters, strict=True):
                conv.input.append(names.fresh(f"{stem}_folded"))
                edit.add_initializer(model, graph, context.scratch.tensor(values, conv.input[-1]))
            conv.output[0], norm.output[0] = norm.output[0], conv.output[0]
            folded.append(norm.output[0])
        changes += edit.remove_nodes(graph, folded)
    return changes


def _folded(conv: NodeProto, norm: NodeProto, known: dict[str, TensorProto]) -> tuple[np.ndarray, np.ndarray] | None:
    inference = (
        not any(norm.output[1:]) and not walk.attribute(norm, "training_mode") and walk.attribute(norm, "spatial", 1)
    )
    needed = [name for name in (conv.input[1], *norm.input[1:], *conv.input[2:]) if name]
    if not inference or not all(name in known for name in needed):
        return None
    kernel = known[needed[0]]
    if tensors.byte_size(kernel) > MAX_BYTES or any(known[name].dims != kernel.dims[:1] for name in needed[1:]):
        return None
    scale, shift, mean, variance, *bias = (tensors.to_array(known[name]).astype(np.float64) for name in needed[1:])
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + walk.attribute(norm, "epsilon", 1e-5))
        weight = tensors.to_array(kernel) * gain.astype(np.float32).reshape(-1, *[1] * (len(kernel.dims) - 1))
        offset = (((bias[0] if bias else 0) - mean) * gain + shift).astype(np.float32)
    return (weight, offset) if np.isfinite(weight).all() and np.isfinite(offset).all() else None
