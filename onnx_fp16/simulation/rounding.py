"""Turns a half-precision model into an fp32 one that rounds wherever the target would.

On x86, onnxruntime's CPU provider computes fp16 nodes in fp32 and drops the casts between them, which hides every
overflow. On ARM64 it rounds in its own way. But on both it keeps a Cast 32→16→32 between fp32 nodes. So each
half-precision node becomes an fp32 node with such a pair after it:

    y = Mul(a, b)    becomes    y = Cast<fp32>(Cast<fp16>(Mul(a, b)))

The invariant is that a value keeps its name, and holds in fp32 exactly what it would hold in the half type.
Weights and the model's inputs are the exception: they keep their type, so that weights stay in their files,
and each reader widens them.
"""

from __future__ import annotations

from collections import ChainMap

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from onnx_fp16.errors import RunError
from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.operators import CONTROL, LOOKUPS, SIZES, ops
from onnx_fp16.graph.schemas import Signatures
from onnx_fp16.simulation.sums import with_sum_errors
from onnx_fp16.storage import tensors
from onnx_fp16.targets import Target
from onnx_fp16.targets.kernel import Kernel, rounded

UNROUNDED = "_unrounded"
"""Follows a value's name, in the output of the node that computes it."""

_EXACT = (
    CONTROL
    | LOOKUPS
    | ops(
        """Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Concat Where Relu Neg Abs
        MaxPool ConstantOfShape"""
    )
)
"""Their outputs need no rounding: the half type holds them if it holds their inputs."""


def simulate(model: ModelProto, target: Target, steps_sums: bool = True) -> ModelProto:
    """The simulation of a canonical model. Its half-precision outputs, and such containers, come as fp32.

    Without `steps_sums`, the error of a sum that the target holds in the half type is only estimated.
    """
    flow = Flow(edit.copy(model))
    if not any(target.half.name in spelled for spelled in flow.types.values()):
        return flow.model
    simulation = _Simulation(flow, target)
    simulation.rewrite_graph(flow.model.graph, ChainMap())
    if target.half_sums and simulation.sums:
        return with_sum_errors(flow.model, simulation.sums, target.half_sums, target.half, steps_sums)
    return flow.model


class _Simulation:
    def __init__(self, flow: Flow, target: Target) -> None:
        self.flow, self.target, self.half = flow, target, target.half
        self.build = edit.Builder(flow.model)
        self.signatures = Signatures(flow.model)
        self.narrow = set(filter(self.is_half, (*flow.stored, *flow.inputs)))
        """The values that keep the half type."""
        self.sums: dict[str, str] = {}
        """The outputs of the nodes that add up in the half type, each with any bias that a later Add gives it."""
        self.initializers = {tensor.name for graph in walk.graphs(flow.model.graph) for tensor in graph.initializer}

    def is_half(self, value: str) -> bool:
        """Whether the value has the half type in the model that is simulated."""
        return self.flow.types.get(value) == self.half.tensor_type

    def rewrite_graph(self, graph: GraphProto, outer: ChainMap[str, str]) -> None:
        """`outer` has the fp32 copies of narrow values that the enclosing scopes have made."""
        widened = outer.new_child()
        nodes: list[NodeProto] = []
        for node in graph.node:
            for body in walk.subgraphs(node):
                self.rewrite_graph(body, widened)
            self.rewrite_node(node, widened)
            nodes += self.build.take()
        if graph is not self.flow.model.graph:
            for value in graph.output:
                if value.name in self.narrow:
                    value.name = self.build("Cast", value.name, to=TensorProto.FLOAT)
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.name not in self.narrow:
                types.widen(value.type, self.half.element)
        edit.set_nodes(graph, nodes + self.build.take())

    def rewrite_node(self, node: NodeProto, widened: ChainMap[str, str]) -> None:
        op = walk.op(node)
        for name in filter(None, node.output):
            if name not in self.flow.types:
                raise RunError(f"the type of {name!r}, from {op}, is unknown, so it cannot be rounded")
        if op == "Constant" or op in SIZES:
            self.build.add(node)
        elif (op in LOOKUPS and node.input[0] in self.narrow) or self.needs_half_inputs(node):
            self.run_in_half(node)  # For a lookup, this widens only the rows that it reads.
        else:
            self.run_in_fp32(node, widened)

    def run_in_half(self, node: NodeProto) -> None:
        for at, name in enumerate(node.input):
            if self.is_half(name) and name not in self.narrow:
                node.input[at] = self.build("Cast", name, to=self.half.element)
        results = self.rename_half_outputs(node)
        self.build.add(node)
        for name, result in results.items():
            self.build("Cast", result, to=TensorProto.FLOAT, output=name)

    def run_in_fp32(self, node: NodeProto, widened: ChainMap[str, str]) -> None:
        for at, name in enumerate(node.input):
            if name in self.narrow:
                if name not in widened:
                    widened[name] = self.build("Cast", name, to=TensorProto.FLOAT)
                node.input[at] = widened[name]
        self.widen_attributes(node)
        op, key = walk.op(node), walk.key(node)
        if op in _EXACT:
            self.build.add(node)
            return
        results = self.rename_half_outputs(node)
        if key in results and self.target.half_sums and op in self.target.half_sums.operators:
            self.sums[results[key]] = self.bias_after(key)
            self.build.add(node)
        elif key in results and op in self.target.inner_rounding:
            kernel = Kernel(self.build, node, self.flow, self.flow.producer[key], self.half)
            results[key] = self.target.inner_rounding[op](kernel)
        else:
            self.build.add(node)
        for name, result in results.items():
            rounded(self.build, result, self.half, output=name)

    def bias_after(self, value: str) -> str:
        """The stored vector that is added to the value next, which onnxruntime fuses into a MatMul. Or else empty."""
        readers = self.flow.readers.get(value, [])
        if len(readers) != 1 or readers[0].op != "Add" or self.flow.home[readers[0].key] is not self.flow.home[value]:
            return ""
        stored = (name for name in readers[0].inputs if name in self.initializers)
        matrix = self.flow.stored.get(self.flow.producer[value].inputs[-1])
        return next((name for name in stored if matrix and self.flow.stored[name].dims == matrix.dims[1:][-1:]), "")

    def rename_half_outputs(self, node: NodeProto) -> dict[str, str]:
        """Free the names of the node's half-precision outputs. Returns the new name for each."""
        results = {}
        for at, name in enumerate(node.output):
            if self.is_half(name):
                node.output[at] = results[name] = self.build.names.fresh(name + UNROUNDED)
        return results

    def needs_half_inputs(self, node: NodeProto) -> bool:
        """Whether the operator looks at the bits, or has no fp32 form."""
        if node.op_type == "BitCast":
            return True
        positions = [at for at, name in enumerate(node.input) if self.is_half(name)]
        signature = self.signatures(node) if positions else None
        return signature is not None and any(types.FLOAT not in signature.input(at).types for at in positions)

    def widen_attributes(self, node: NodeProto) -> None:
        for attribute in node.attribute:
            if attribute.name in types.TYPE_ATTRIBUTES and attribute.i == self.half.element:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == self.half.element:
                tensors.assign(attribute.t, tensors.to_array(attribute.t).astype(np.float32))
            elif attribute.HasField("tp"):
                types.widen(attribute.tp, self.half.element)
