"""Quantises a model's matrices to 4 bits, one at a time. The result is the reference of the conversion."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from onnx_fp16.errors import InputError
from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.progress import advance
from onnx_fp16.runtime.executor import quantise
from onnx_fp16.storage import tensors
from onnx_fp16.storage.scratch import Scratch

OPERATOR = "com.microsoft.MatMulNBits"
_BLOCK = 32  # As in the files of transformers.js.
_ELEMENTS_AT_ONCE = 2**22


def with_four_bits(model: ModelProto, blocked: Collection[str], scratch: Scratch) -> ModelProto | None:
    """None if it has no such matrix. One that is also read in another way, as a tied embedding is, stays as it is."""
    flow = Flow(edit.copy(model))

    def is_layer(node: NodeProto, name: str) -> bool:
        scales = [walk.attribute(node, each, 1.0) for each in ("alpha", "beta")]
        is_plain = walk.op(node) in ("MatMul", "Gemm") and scales == [1, 1] and not walk.attribute(node, "transA")
        return (
            is_plain
            and [at for at, each in enumerate(node.input) if each == name] == [1]
            and walk.key(node) not in blocked
        )

    matrices = {
        name: stored
        for name, stored in flow.stored.items()
        if stored.is_fixed and stored.tensor.data_type == TensorProto.FLOAT and name not in flow.outputs
        if len(stored.dims) == 2 and min(stored.dims) >= _BLOCK // 2
        if (readers := flow.readers.get(name)) and all(is_layer(step.node, name) for step in readers)
    }
    packed: dict[tuple[str, int], list[str]] = {}

    def rewrite(build: edit.Builder, node: NodeProto) -> None:
        name, is_transposed = walk.input_at(node, 1), walk.attribute(node, "transB", 0)
        if name not in matrices:
            return build.add(node)
        if (name, is_transposed) not in packed:
            advance("quantise", len(packed), len(matrices))
            values = tensors.to_array(matrices[name].tensor)
            parts = _quantised(values.T if is_transposed else values, name)
            packed[name, is_transposed] = [build.names.fresh(f"{name}_{part}") for part in ("Q4", "scales")]
            for own, part in zip(packed[name, is_transposed], parts, strict=True):
                edit.add_initializer(flow.model, flow.model.graph, scratch.tensor(part, own))
        terms, columns = matrices[name].dims[:: -1 if is_transposed else 1]
        bias, result = walk.input_at(node, 2), node.output[0]
        edit.become(
            node,
            "MatMulNBits",
            [node.input[0], *packed[name, is_transposed]],
            K=terms,
            N=columns,
            bits=4,
            block_size=_BLOCK,
        )
        node.domain, node.output[0] = "com.microsoft", build.names.fresh(f"{result}_product") if bias else result
        build.add(node)
        if bias:
            build("Add", node.output[0], bias, output=result)

    if not matrices:
        return None
    edit.rewrite_nodes(flow.model, rewrite)
    edit.import_domain(flow.model, "com.microsoft")
    prune(flow.model, only=set(matrices))
    return flow.model


def _quantised(matrix: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each column is quantised alone, so a large matrix goes to the worker in pieces."""
    if not np.isfinite(matrix).all():
        raise InputError(f"The weight {name!r} holds NaN or infinity, so it cannot be quantised.")
    step = max(_ELEMENTS_AT_ONCE // len(matrix), 1)
    pieces = [quantise(matrix[:, start : start + step], _BLOCK) for start in range(0, matrix.shape[1], step)]
    return np.concatenate([blocks for blocks, _ in pieces]), np.concatenate([scales for _, scales in pieces]).ravel()


def count_matrices(model: ModelProto) -> int:
    return len({node.input[1] for node in walk.nodes(model.graph) if walk.op(node) == OPERATOR})
