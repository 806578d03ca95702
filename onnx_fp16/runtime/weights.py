"""Lets a session compute from weights as a checkpoint stores them, with no copy on disk and no Transpose in a run."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.order import sort_scopes
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.storage import tensors

Widened = tuple[str, str, int, list[int], bool]
"""An input that the worker reads and feeds itself: its name, file, offset and shape, and whether it is in bfloat16."""


def take_borrowed(model: ModelProto) -> list[Widened]:
    """Rewrite the model, so that onnxruntime finds only references that it knows."""
    found = [(tensor, source) for tensor in model.graph.initializer if (source := tensors.borrowed(tensor))]
    if not found:
        return []
    build, widened, narrow = edit.Builder(model), [], {}
    for tensor, source in found:
        name, rank = tensor.name, len(tensor.dims)
        if source.is_transposed:
            tensor.name, tensor.dims[-2:] = build.names.fresh(f"{name}_as_stored"), tensor.dims[:-3:-1]
            build("Transpose", tensor.name, perm=[*range(rank - 2), rank - 1, rank - 2], output=name)
        tensors.refer(tensor, source.span)
        if source.element != TensorProto.FLOAT:
            path, offset, _ = source.span
            widened.append((tensor.name, path, offset, list(tensor.dims), source.element == TensorProto.BFLOAT16))
            narrow[tensor.name] = build.names.fresh(f"{name}_narrow")
            tensor.name, tensor.data_type = narrow[tensor.name], source.element
    model.graph.node.extend(build.take())
    _look_up_before_widening(model, narrow)
    uses = edit.use_counts(model.graph)
    edit.retain(model.graph.initializer, lambda tensor: uses[tensor.name] > 0)
    widened = [each for each in widened if uses[each[0]]]
    model.graph.input.extend(helper.make_tensor_value_info(each[0], TensorProto.FLOAT, each[3]) for each in widened)
    sort_scopes(model)
    multiply_without_transposing(model)
    return widened


def _look_up_before_widening(model: ModelProto, narrow: dict[str, str]) -> None:
    def rewrite(build: edit.Builder, node: NodeProto) -> None:
        build.add(node)
        if walk.op(node) == "Gather" and node.input[0] in narrow and build.opset >= 13:
            result, node.input[0], node.output[0] = node.output[0], narrow[node.input[0]], build.names.fresh("rows")
            build("Cast", node.output[0], to=TensorProto.FLOAT, output=result)

    edit.rewrite_nodes(model, rewrite)


def multiply_without_transposing(model: ModelProto) -> None:
    """onnxruntime would transpose a matrix anew in each run, which for one token takes far longer than the product."""
    swaps = [node for node in walk.nodes(model.graph) if walk.op(node) == "Transpose"]
    sources = {node.output[0]: node.input[0] for node in swaps if walk.attribute(node, "perm") == [1, 0]}
    bypassed, in_fp32 = set(), _stored_or_widened(model) if sources else set()
    for node in walk.nodes(model.graph):
        if walk.op(node) == "MatMul" and sources.get(node.input[1]) in in_fp32:
            bypassed.add(node.input[1])
            edit.become(node, "FusedMatMul", [node.input[0], sources[node.input[1]]], transB=1)
            node.domain = "com.microsoft"
    if bypassed:
        edit.import_domain(model, "com.microsoft")
        prune(model, only=bypassed)


def _stored_or_widened(model: ModelProto) -> set[str]:
    """The fp32 values that may be weights. Inferring the types of all values would take far longer."""
    stored = (tensor for graph in walk.graphs(model.graph) for tensor in graph.initializer)
    casts = (node for node in walk.nodes(model.graph) if walk.op(node) == "Cast")
    return {
        *(tensor.name for tensor in stored if tensor.data_type == TensorProto.FLOAT),
        *(value.name for value in model.graph.input if value.type.tensor_type.elem_type == TensorProto.FLOAT),
        *(node.output[0] for node in casts if walk.attribute(node, "to") == TensorProto.FLOAT),
    }
