"""Computes the nodes whose inputs are all stored, unless the file would grow by it."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.schemas import Signatures
from onnx_fp16.graph.shapes import declared_shape
from onnx_fp16.storage import tensors

MAX_BYTES = 256 * 2**20
"""Folding holds a node's inputs in memory, so bigger ones are left to the runtime."""

_FREE_GROWTH = 256  # About what a node takes in the file.

# Operators on which ONNX's reference implementation and onnxruntime leave no room to differ.
_FOLDABLE = frozenset(
    """Abs Add And Cast Ceil Concat ConstantOfShape Cos Div Equal Exp Expand Flatten Floor Gather Greater
    GreaterOrEqual Less LessOrEqual Log Max Min Mul Neg Not Or Pow Range Reciprocal Reshape Shape Sin Size
    Slice Split Sqrt Squeeze Sub Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
_PLAIN_TYPES = frozenset(
    {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64}
)


def fold_constants(context: Context, only_for_running: bool = False) -> int:
    """A model that is `only_for_running` is never written, so its fp16 weights may be widened too."""
    model, readable = context.model, _PLAIN_TYPES | ({TensorProto.FLOAT16} if only_for_running else set())
    known = {name: s.tensor for name, s in context.fixed_tensors().items() if s.tensor.data_type in readable}
    uses, returned = edit.use_counts(model.graph), set(edit.returned_names(model.graph))
    signatures = Signatures(model)
    changes = 0
    for graph in walk.graphs(model.graph):
        folded = set()
        for node in graph.node:
            if walk.op(node) not in _FOLDABLE or not all(name in known for name in node.input if name):
                continue
            signature = signatures(node)
            if not (signature and signature.onnx_schema and context.may_change(node)):
                continue
            if not returned.isdisjoint(node.output) or not all(node.output):
                continue
            inputs = {name: known[name] for name in node.input if name}
            room = MAX_BYTES if only_for_running else _room(node, inputs, uses)
            results = _evaluate(node, inputs, signature.onnx_schema, model, room)
            for name, values in zip(node.output, results, strict=False):
                known[name] = context.scratch.tensor(values, name)
                edit.add_initializer(model, graph, known[name])
                folded.add(name)
            if results:
                uses.subtract(node.input)
        changes += edit.remove_nodes(graph, folded)
    return changes


def _room(node: NodeProto, inputs: dict[str, TensorProto], uses: Counter[str]) -> int:
    """The bytes that the outputs may take: those of the inputs that nothing else reads."""
    reads = Counter(node.input)
    return _FREE_GROWTH + sum(tensors.byte_size(t) for name, t in inputs.items() if uses[name] == reads[name])


def _evaluate(
    node: NodeProto, inputs: dict[str, TensorProto], schema: onnx.defs.OpSchema, model: ModelProto, room: int
) -> list[np.ndarray]:
    """The node's outputs, or none if they are too big or cannot be had."""
    from onnx.reference import ReferenceEvaluator

    if sum(map(tensors.byte_size, inputs.values())) > MAX_BYTES:
        return []
    try:
        declared = {name: helper.make_tensor_type_proto(t.data_type, list(t.dims)) for name, t in inputs.items()}
        small = {name: tensor for name, tensor in inputs.items() if not tensors.is_reference(tensor)}
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node, declared, small, None, list(model.opset_import)
        )
        shapes: list[Any] = [declared_shape(inferred[name]) for name in node.output]
        elements = [inferred[name].tensor_type.elem_type for name in node.output]
        dtypes = [helper.tensor_dtype_to_np_dtype(element) for element in elements]
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True))
        if size > room or not _PLAIN_TYPES.issuperset(elements):
            return []
        evaluator = ReferenceEvaluator(node, opsets={node.domain: walk.opset(model)})
        with np.errstate(all="raise", under="ignore"):
            results: Any = evaluator.run(None, {name: tensors.to_array(tensor) for name, tensor in inputs.items()})
    except Exception:  # Whatever is wrong with the node is for the runtime to report.
        return []
    agree = all(r.shape == s and r.dtype == d for r, s, d in zip(results, shapes, dtypes, strict=True))
    return list(results) if agree else []
