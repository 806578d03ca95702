"""Edits that let this machine run what the target can: operators that the CPU lacks, and types that numpy lacks."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, TensorProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.storage import tensors
from onnx_fp16.targets import HalfType, Target


def spell_out(model: ModelProto, target: Target) -> None:
    """Replace the fp32 operators that only the target has by nodes that compute the same."""

    def rewrite(build: edit.Builder, node: NodeProto) -> None:
        if walk.op(node) in target.spelled_out:
            build("Identity", target.spelled_out[walk.op(node)](build, node), output=node.output[0])
        else:
            build.add(node)

    if any(walk.op(node) in target.spelled_out for node in walk.nodes(model.graph)):
        edit.rewrite_nodes(model, rewrite)


def widen_interface(model: ModelProto, half: HalfType) -> None:
    """Make the model's half-precision inputs and outputs fp32, with a Cast behind each."""
    graph, build = model.graph, edit.Builder(model)
    inputs = [value for value in graph.input if value.type.tensor_type.elem_type == half.element]
    outputs = [value for value in graph.output if value.type.tensor_type.elem_type == half.element]
    inner = {value.name: build.names.fresh(f"{value.name}_{half.label}") for value in (*inputs, *outputs)}
    if not inner:
        return
    fed = {value.name for value in inputs}
    edit.rename(model, {name: renamed for name, renamed in inner.items() if name not in fed})
    edit.redirect(graph, inner)
    for default in graph.initializer:
        if default.name in fed:
            tensors.assign(default, tensors.to_array(default).astype("float32"))
    for name in sorted(fed):
        build("Cast", name, to=half.element, output=inner[name])
    nodes = [*build.take(), *graph.node]
    for name in inner:
        if name not in fed:
            build("Cast", inner[name], to=TensorProto.FLOAT, output=name)
    edit.set_nodes(graph, nodes + build.take())
    for value in (*inputs, *outputs):
        value.type.tensor_type.elem_type = TensorProto.FLOAT
