"""Turns an fp16 model into an fp32 one that rounds wherever fp16 would.

onnxruntime's CPU provider computes fp16 nodes in fp32 and drops the casts between them. It keeps a
Cast 32→16→32 between fp32 nodes, so overflow, underflow and rounding all show, at native speed.
"""

from __future__ import annotations

from collections import ChainMap

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.schemas import Signatures
from onnx_fp16.graph.types import FLOAT, HALF
from onnx_fp16.precision.flow import Flow
from onnx_fp16.precision.operators import CONTROL, LOOKUPS, SIZES, ops
from onnx_fp16.runtime.kernels import KERNELS, Kernel, rounded
from onnx_fp16.runtime.session import RunError
from onnx_fp16.storage import tensors

_EXACT = (
    CONTROL
    | LOOKUPS
    | ops(
        """Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Concat Where Relu Neg Abs
        MaxPool ConstantOfShape"""
    )
)
"""Their outputs are fp16 values if their inputs are."""


def simulate(model: ModelProto) -> ModelProto:
    """The simulation of a mended model. Its fp16 outputs, and fp16 containers, come as fp32."""
    flow = Flow(edit.copy(model))
    if any("float16" in found for found in flow.types.values()):
        _Simulation(flow).graph(flow.model.graph, ChainMap())
    return flow.model


class _Simulation:
    def __init__(self, flow: Flow) -> None:
        self.flow, self.build, self.signatures = flow, edit.Builder(flow.model), Signatures(flow.model)
        self.narrow = {name for name in (*flow.stored, *flow.inputs) if flow.types.get(name) == HALF}
        """Values that stay fp16, so that weights stay in their files. Readers widen them."""

    def graph(self, graph: GraphProto, outer: ChainMap[str, str]) -> None:
        widened = outer.new_child()
        nodes: list[NodeProto] = []
        for node in graph.node:
            for inner in walk.subgraphs(node):
                self.graph(inner, widened)
            self.node(node, widened)
            nodes += self.build.take()
        for value in graph.output:
            if value.name in self.narrow and graph is not self.flow.model.graph:
                value.name = self.build("Cast", value.name, to=TensorProto.FLOAT)
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.name not in self.narrow:
                _widen_type(value.type)
        edit.set_nodes(graph, nodes + self.build.take())

    def node(self, node: NodeProto, widened: ChainMap[str, str]) -> None:
        op, found = walk.op(node), self.flow.types
        if unknown := [name for name in node.output if name and name not in found]:
            raise RunError(f"the type of {unknown[0]!r}, from {op}, is unknown, so it cannot be rounded")
        if op == "Constant" or op in SIZES:
            self.build.add(node)
            return
        # A lookup widens only the rows that it reads.
        native = (op in LOOKUPS and node.input[0] in self.narrow) or self.needs_half(node)
        for at, name in enumerate(node.input):
            if found.get(name) == HALF and native != (name in self.narrow):
                if native:
                    node.input[at] = self.build("Cast", name, to=TensorProto.FLOAT16)
                else:
                    node.input[at] = widened.get(name) or self.build("Cast", name, to=TensorProto.FLOAT)
                    widened[name] = node.input[at]
        key = walk.key(node)
        if not native:
            _widen_attributes(node)
        if op in _EXACT and not native:
            self.build.add(node)
            return
        results = {}
        for at, name in enumerate(node.output):
            if found.get(name) == HALF:
                node.output[at] = results[name] = self.build.names.fresh(f"{name}_unrounded")
        if key in results and op in KERNELS and not native:
            results[key] = KERNELS[op](Kernel(self.build, node, self.flow, self.flow.producer[key]))
        else:
            self.build.add(node)
        for name, result in results.items():
            if native:
                self.build("Cast", result, to=TensorProto.FLOAT, output=name)
            else:
                rounded(self.build, result, name)

    def needs_half(self, node: NodeProto) -> bool:
        """Whether the operator has no fp32 form, or looks at the bits."""
        halves = [at for at, name in enumerate(node.input) if self.flow.types.get(name) == HALF]
        signature = self.signatures(node) if halves else None
        return node.op_type == "BitCast" or bool(
            signature and any(FLOAT not in signature.input(at).types for at in halves)
        )


def _widen_attributes(node: NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name in types.TYPE_ATTRIBUTES and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type == TensorProto.FLOAT16:
            tensors.assign(attribute.t, tensors.to_array(attribute.t).astype(np.float32))
        elif attribute.HasField("tp"):
            _widen_type(attribute.tp)


def _widen_type(declared: TypeProto) -> None:
    match declared.WhichOneof("value"):
        case "tensor_type" if declared.tensor_type.elem_type == TensorProto.FLOAT16:
            declared.tensor_type.elem_type = TensorProto.FLOAT
        case "sequence_type":
            _widen_type(declared.sequence_type.elem_type)
        case "optional_type":
            _widen_type(declared.optional_type.elem_type)
