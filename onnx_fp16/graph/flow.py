"""A model as one flat graph of steps, through which values can be followed in both directions.

An ordinary node is one step. An If, a Loop or a Scan is one step for each value that it passes on, and
that step joins the places that must agree on the value's type. For example, an If with one result is a
step that reads what each branch returns and writes the If's output. A Loop's state is a step that reads
the initial value and what the body returns, and writes the body's input and the final value.

The nodes inside subgraphs are steps like any other, so code that follows values need not know about scopes.
This relies on the canonical form, in which a value's name is unique across all scopes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.operators import CONTROL, DATA_INPUTS
from onnx_fp16.graph.schemas import Signature, Signatures
from onnx_fp16.graph.stored import stored_tensors
from onnx_fp16.graph.types import FLOAT, infer_types


@dataclass(eq=False, slots=True)
class Port:
    """A place where a step reads or writes a value."""

    value: str
    position: int
    """Among the inputs or outputs of the node."""
    info: ValueInfoProto | None = None
    """Set if the place is an input or output of a subgraph, and not of the node."""


@dataclass(eq=False, slots=True)
class Step:
    key: str
    """The first output, which identifies the step."""
    op: str
    node: NodeProto
    inputs: list[str]
    outputs: list[str]
    reads: list[Port] = field(default_factory=list)
    """Where it reads a `tensor(float)`."""
    writes: list[Port] = field(default_factory=list)
    """Where it writes one."""
    signature: Signature | None = None
    """None for control flow, and for an operator that neither ONNX nor onnxruntime knows."""

    @property
    def data(self) -> list[str]:
        """The inputs whose values reach the outputs: not the shape of a Reshape, for one."""
        positions = DATA_INPUTS.get(self.op, range(len(self.inputs)))
        return [self.inputs[at] for at in positions if at < len(self.inputs) and self.inputs[at]]


class Flow:
    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.stored = stored_tensors(model)
        self.types = infer_types(model, stored=self.stored)
        self.inputs = {value.name for value in model.graph.input if not self.is_constant(value.name)}
        """What callers can feed."""
        self.outputs = {value.name for value in model.graph.output}
        self.home: dict[str, GraphProto] = {}
        """The scope that defines each value."""
        self._signatures = Signatures(model)
        self.steps = list(self._steps(model.graph))
        """In the order of the nodes. The steps of a subgraph come before those of the node that holds it."""
        self.producer = {name: step for step in self.steps for name in step.outputs if name}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            for name in dict.fromkeys(filter(None, step.inputs)):
                self.readers[name].append(step)

    def is_constant(self, value: str) -> bool:
        return value in self.stored and not self.stored[value].overridable

    def scalar(self, value: str) -> float | None:
        """The number that a constant of one element holds. None for any other value."""
        return self.stored[value].scalar() if value in self.stored else None

    def computed(self, step: Step) -> list[str]:
        """The float inputs of the step that are not constants."""
        return list(dict.fromkeys(port.value for port in step.reads if not self.is_constant(port.value)))

    def float_links(self, step: Step) -> list[str]:
        """The float values that connect the step to others."""
        return self.computed(step) + [port.value for port in step.writes]

    def downstream(self, values: Iterable[str], through: Callable[[Step, str], bool]) -> list[Step]:
        """The steps that the values reach. `through(step, value)` says whether a value gets into a step."""
        found: dict[Step, None] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            for step in self.readers.get(value, ()):
                if step not in found and through(step, value):
                    found[step] = None
                    pending += step.outputs
        return list(found)

    def upstream(
        self, values: Iterable[str], through: Callable[[Step], bool], inputs: Callable[[Step], list[str]] | None = None
    ) -> list[Step]:
        """The steps that the values come from, as far as `through` accepts each.

        From a step the search goes on to its `data`, or to the values that `inputs` gives for it.
        """
        found: dict[Step, None] = {}
        pending = list(values)
        while pending:
            step = self.producer.get(pending.pop())
            if step is not None and step not in found and through(step):
                found[step] = None
                pending += inputs(step) if inputs else step.data
        return list(found)

    def regions(self, steps: Iterable[Step], links: Callable[[Step], Iterable[str]]) -> list[list[Step]]:
        """Group the steps into connected regions. Two are connected if `links` gives both the same value."""
        members = list(steps)
        touching: dict[str, list[Step]] = defaultdict(list)
        for step in members:
            for value in links(step):
                touching[value].append(step)
        seen: set[Step] = set()
        regions = []
        for start in members:
            if start in seen:
                continue
            seen.add(start)
            region = [start]
            for step in region:  # The list grows as it is walked.
                for value in links(step):
                    for neighbour in touching.pop(value, ()):
                        if neighbour not in seen:
                            seen.add(neighbour)
                            region.append(neighbour)
            regions.append(region)
        return regions

    def _steps(self, graph: GraphProto) -> Iterator[Step]:
        self.home.update(dict.fromkeys(walk.defined_names(graph), graph))
        for node in graph.node:
            op, bodies = walk.op(node), walk.subgraphs(node)
            for body in bodies:
                yield from self._steps(body)
            if op in CONTROL:
                for reads, writes in _passed_values(node, walk.opset(self.model)):
                    yield self._control_step(node, reads, writes)
            elif op != "Constant":
                yield self._ordinary_step(node, op, bodies)

    def _control_step(self, node: NodeProto, reads: list[Port], writes: list[Port]) -> Step:
        inputs = [port.value for port in reads if port.value]
        outputs = [port.value for port in writes if port.value]
        key = (outputs or inputs)[0]
        return Step(key, node.op_type, node, inputs, outputs, self._floats(reads), self._floats(writes))

    def _ordinary_step(self, node: NodeProto, op: str, bodies: list[GraphProto]) -> Step:
        step = Step(walk.key(node), op, node, list(node.input), list(node.output), signature=self._signatures(node))
        step.reads = [Port(name, at) for at, name in enumerate(step.inputs) if self.types.get(name) == FLOAT]
        step.writes = [Port(name, at) for at, name in enumerate(step.outputs) if self.types.get(name) == FLOAT]
        for body in bodies:  # An operator such as SequenceMap reads what its body returns.
            step.inputs += [value.name for value in body.output]
            step.reads += self._floats(_declared_ports(body.output))
        return step

    def _floats(self, ports: list[Port]) -> list[Port]:
        return [port for port in ports if self.types.get(port.value) == FLOAT]


def _declared_ports(values: Iterable[ValueInfoProto]) -> list[Port]:
    return [Port(value.name, 0, value) for value in values]


def _passed_values(node: NodeProto, opset: int) -> Iterator[tuple[list[Port], list[Port]]]:
    """For each value that a control-flow node passes on, where it is read and where it is written."""
    node_inputs = [Port(name, at) for at, name in enumerate(node.input)]
    node_outputs = [Port(name, at) for at, name in enumerate(node.output)]
    bodies = walk.subgraphs(node)
    if node.op_type == "If":
        branch_outputs = [_declared_ports(branch.output) for branch in bodies]
        for result, *returned in zip(node_outputs, *branch_outputs, strict=True):
            yield returned, [result]
        return

    body_inputs, body_outputs = _declared_ports(bodies[0].input), _declared_ports(bodies[0].output)
    if node.op_type == "Loop":  # The trip count and the condition come first.
        node_inputs, body_inputs, body_outputs = node_inputs[2:], body_inputs[2:], body_outputs[1:]
        states = len(node_inputs)
    else:
        if opset < 9:  # The first Scan also took the lengths of its sequences.
            node_inputs = node_inputs[1:]
        states = len(node_inputs) - walk.attribute(node, "num_scan_inputs")
    for at in range(states):
        yield [node_inputs[at], body_outputs[at]], [node_outputs[at], body_inputs[at]]
    for whole, one_slice in zip(node_inputs[states:], body_inputs[states:], strict=True):
        yield [whole], [one_slice]
    for one_slice, stacked in zip(body_outputs[states:], node_outputs[states:], strict=True):
        yield [one_slice], [stacked]
