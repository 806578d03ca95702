"""Models that are only loaded and never run, to ask onnxruntime what it makes of a graph or of one node."""

from __future__ import annotations

from onnx import ModelProto, TensorProto, helper

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.storage import tensors


def without_weights(model: ModelProto) -> ModelProto:
    """The graph with all its faults, and with an input in place of each large tensor."""
    model = edit.copy(model)
    names = edit.Names.of(model)

    def as_input(tensor: TensorProto) -> str:
        name = names.fresh("weight")
        model.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        return name

    for graph in list(walk.graphs(model.graph)):
        for node in graph.node:
            value = walk.attribute(node, "value") if walk.op(node) == "Constant" else None
            if value is not None and tensors.is_reference(value):
                edit.become(node, "Identity", [as_input(value)])
        declared = {value.name for value in graph.input}
        large = [tensor for tensor in graph.initializer if tensors.is_reference(tensor) and tensor.name not in declared]
        readers = [helper.make_node("Identity", [as_input(tensor)], [tensor.name]) for tensor in large]
        edit.retain(graph.initializer, lambda tensor: not tensors.is_reference(tensor))
        edit.set_nodes(graph, [*readers, *graph.node])
    return model


def node_alone(flow: Flow, step: Step) -> ModelProto | None:
    """None unless the node reads only tensors of known types."""
    reads = dict.fromkeys(filter(None, step.inputs))
    if not all(flow.types.get(name, "").startswith("tensor") for name in reads):
        return None
    inputs = [helper.make_tensor_value_info(name, types.element_type(flow.types[name]), None) for name in reads]
    outputs = [helper.make_empty_tensor_value_info(name) for name in step.outputs if name]
    graph = helper.make_graph([step.node], "alone", inputs, outputs)
    return helper.make_model(graph, opset_imports=flow.model.opset_import, ir_version=flow.model.ir_version)
