"""A model as patterns see it, and the edit that replaces a match."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.order import sort_scopes
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.sizes import Dims, Sizes
from onnx_fp16.graph.stored import Stored

Pattern = Callable[["View", NodeProto], bool]
"""Replaces the match that starts from a node, and says whether there was one."""


class View:
    """Serves one sweep. It shows a pattern the nodes of one scope, and none that is protected."""

    def __init__(self, context: Context) -> None:
        self.context, self.model, self.opset = context, context.model, walk.opset(context.model)
        self.memo: dict[tuple[object, ...], Any] = {}
        """What was built for an earlier match in this scope."""
        self.declined: dict[str, str] = {}
        """Why each node that nearly matched was left as it is, by its label."""
        self._producers: dict[str, NodeProto] = {}
        self._readers: dict[str, NodeProto] = {}
        self._graph = self.model.graph

    def sweep(self, roots: Iterable[str], pattern: Pattern) -> int:
        """Try the pattern on every node with one of these operators. Returns the number of matches."""
        matches, roots = 0, frozenset(roots)
        for graph in list(walk.graphs(self.model.graph)):
            self._graph = graph
            nodes = [node for node in graph.node if self.context.may_change(node)]
            self._producers = {name: node for node in nodes for name in node.output if name}
            self._readers = {name: node for node in nodes for name in node.input if name}
            self.memo = {}
            matches += sum(pattern(self, node) for node in nodes if walk.op(node) in roots)
        if matches:
            sort_scopes(self.model)
            prune(self.model)
        return matches

    @cached_property
    def build(self) -> edit.Builder:
        return edit.Builder(self.model)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.context.model, self.context.protected)

    @cached_property
    def types(self) -> dict[str, str]:
        return types.infer_types(self.model)

    @cached_property
    def uses(self) -> dict[str, int]:
        return edit.use_counts(self.model.graph)

    @cached_property
    def stored(self) -> dict[str, Stored]:
        return self.context.fixed_tensors()

    @cached_property
    def flow(self) -> Flow:
        """As the model was when this was first asked for."""
        return Flow(edit.copy(self.model))

    def decline(self, node: NodeProto, reason: str) -> None:
        self.declined[walk.label(node)] = reason

    def shape(self, value: str) -> Dims | None:
        return self.sizes.shapes.get(value)

    def producer(self, value: str, *ops: str) -> NodeProto | None:
        node = self._producers.get(value)
        return node if node is not None and walk.op(node) in ops and value in node.output else None

    def inner(self, value: str, *ops: str, uses: int = 1) -> NodeProto | None:
        """The value's producer, if nothing outside the match needs the value."""
        node = self.producer(value, *ops)
        return node if node is not None and self.uses[value] == uses else None

    def last_reader(self, value: str, *ops: str) -> NodeProto | None:
        node = self._readers.get(value)
        return node if node is not None and walk.op(node) in ops and value in node.input else None

    def reader(self, value: str, *ops: str) -> NodeProto | None:
        """The one node that reads the value."""
        return self.last_reader(value, *ops) if self.uses[value] == 1 else None

    def weight(self, value: str) -> TensorProto | None:
        stored = self.stored.get(value)
        return stored.tensor if stored and stored.tensor.data_type == TensorProto.FLOAT else None

    def scalar(self, value: str) -> float | None:
        return self.stored[value].scalar() if value in self.stored else None

    def with_scalar(self, node: NodeProto | None) -> tuple[str, float] | None:
        """The computed operand of a binary node, and the stored number that is its other."""
        if node is None:
            return None
        for value, constant in operand_orders(node):
            if (number := self.scalar(constant)) is not None:
                rank = len(self.stored[constant].dims)
                shape = self.shape(value) if rank else None
                return (value, number) if rank <= (1 if shape is None else len(shape)) else None
        return None

    def with_vector(self, node: NodeProto | None) -> tuple[str, str] | None:
        """The computed operand of a binary node, and the stored vector as long as its last axis."""
        for value, vector in operand_orders(node) if node is not None else ():
            tensor = self.weight(vector)
            if tensor is not None and len(tensor.dims) == 1 and (self.shape(value) or ())[-1:] == tuple(tensor.dims):
                return value, vector
        return None

    def store(self, values: np.ndarray, stem: str) -> str:
        name = self.build.names.fresh(stem)
        edit.add_initializer(self.model, self._graph, self.context.scratch.tensor(values, name))
        return name

    def replace(self, node: NodeProto, op: str, inputs: Iterable[str], **attributes: Any) -> bool:
        """Turn the last node of a match into `op`, and add what was built for it. The sweep clears the rest."""
        domain, _, op_type = op.rpartition(".")
        names = list(inputs)
        while not names[-1]:
            names.pop()
        edit.become(node, op_type, names, **attributes)
        if domain:
            node.domain = domain
            edit.import_domain(self.model, domain)
        return self.finish()

    def finish(self) -> bool:
        """Add what was built for a match."""
        self._graph.node.extend(self.build.take())
        return True

    def add(self, op: str, inputs: Iterable[str], like: NodeProto, **attributes: Any) -> NodeProto:
        """Build a fused node with one output, named after a node of the match."""
        domain, _, op_type = op.rpartition(".")
        if domain:
            edit.import_domain(self.model, domain)
        names, output = list(inputs), self.build.names.fresh(f"{walk.key(like)}_fused")
        while not names[-1]:
            names.pop()
        name = self.build.names.fresh(f"{walk.label(like)}/{op_type}")
        node = helper.make_node(op_type, names, [output], name, domain=domain, **attributes)
        self.build.add(node)
        return node

    def rename(self, result: str, last: NodeProto) -> bool:
        """Let the built node that writes `result` write the output of the match's last node."""
        built = self.build.take()
        for node in built:
            if node.output[0] == result:
                node.output[0] = self.release(last.output[0])
        self._graph.node.extend(built)
        return True

    def release(self, value: str) -> str:
        """Take the name from the node that writes it, so that a fused node can write it."""
        node = self._producers[value]
        node.output[list(node.output).index(value)] = self.build.names.fresh("replaced")
        return value


def operand_orders(node: NodeProto) -> list[tuple[str, str]]:
    """A binary node's operands, both ways round if it commutes."""
    first, second = node.input
    return [(first, second), (second, first)] if node.op_type in ("Add", "Mul") else [(first, second)]
