"""Lets readers share one of several equal nodes or initializers. Outputs keep their names."""

from __future__ import annotations

import hashlib
from collections import ChainMap
from itertools import islice

from onnx import GraphProto, NodeProto, TensorProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.schemas import Signatures
from onnx_fp16.storage import tensors

RANDOM_OPS = frozenset(
    {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def merge_duplicates(context: Context) -> int:
    model = context.model
    signatures = Signatures(model)
    fixed = set(edit.returned_names(model.graph)) | context.protected
    aliases: dict[str, str] = {}

    def is_pure(node: NodeProto) -> bool:
        signature = signatures(node)
        known = signature is not None and signature.onnx_schema is not None
        return known and node.op_type not in RANDOM_OPS and not walk.subgraphs(node)

    def visit(graph: GraphProto, outer: ChainMap[object, NodeProto]) -> None:
        inputs = {value.name for value in graph.input} if model.ir_version >= 4 else set()
        aliases.update(_equal_tensors([t for t in graph.initializer if t.name not in fixed and t.name not in inputs]))
        seen = outer.new_child()
        for node in graph.node:
            edit.redirect_inputs(node, aliases)
            for inner in walk.subgraphs(node):
                visit(inner, seen)
            if is_pure(node) and fixed.isdisjoint(node.output):
                attributes = tuple(sorted(attribute.SerializeToString() for attribute in node.attribute))
                identity = (walk.op(node), tuple(node.input), attributes, tuple(map(bool, node.output)))
                first = seen.setdefault(identity, node)
                if first is not node:
                    aliases.update({old: new for old, new in zip(node.output, first.output, strict=True) if old})

    visit(model.graph, ChainMap())
    return len(aliases)


def _equal_tensors(candidates: list[TensorProto]) -> dict[str, str]:
    """Tells tensors apart by type and shape, then by a first chunk, and only then reads them whole."""
    groups = [[tensor for tensor in candidates if tensor.data_type != TensorProto.STRING]]
    for chunk_count in (0, 1, None):
        finer: dict[object, list[TensorProto]] = {}
        for group in groups:
            for tensor in group:
                digest = hashlib.sha256()
                # Transposing a first chunk would take all of its matrix.
                for chunk in islice(tensors.chunks(tensor, in_order=chunk_count is None), chunk_count):
                    digest.update(chunk[:4096] if chunk_count else chunk)
                finer.setdefault((tensor.data_type, *tensor.dims, digest.digest()), []).append(tensor)
        groups = [group for group in finer.values() if len(group) > 1]
    return {tensor.name: group[0].name for group in groups for tensor in group[1:]}
