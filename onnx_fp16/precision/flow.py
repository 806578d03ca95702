"""A model as one flat graph of steps, each of which gets one precision.

An ordinary node is one step. If, Loop and Scan are one step for each value that they pass on, which
joins the ends that must agree: an If's result in both branches, a Loop's state going in and coming
out. Rules therefore need not know about subgraphs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.schemas import Formal, Signature, Signatures
from onnx_fp16.graph.stored import stored_tensors
from onnx_fp16.graph.types import FLOAT, HALF, TYPE_ATTRIBUTES, infer_types
from onnx_fp16.precision.operators import CONTROL, DATA_INPUTS, half_kernel


class Port(NamedTuple):
    """A place where a step reads or writes a value."""

    value: str
    position: int
    flexible: bool
    """Whether it becomes fp16 with its step. If not it is fp32 whatever the step is."""
    info: ValueInfoProto | None = None
    """Set if the place is an input or output of a subgraph, and not of the node."""


@dataclass(eq=False, slots=True)
class Step:
    key: str
    op: str
    node: NodeProto
    inputs: list[str]
    outputs: list[str]
    reads: list[Port] = field(default_factory=list)
    """The fp32 tensors among `inputs`."""
    writes: list[Port] = field(default_factory=list)
    signature: Signature | None = None

    @property
    def flexible(self) -> bool:
        return any(port.flexible for port in self.reads) or any(port.flexible for port in self.writes)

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
        self.inputs = {value.name for value in model.graph.input} - {
            name for name, stored in self.stored.items() if not stored.overridable
        }
        self.outputs = {value.name for value in model.graph.output}
        self.home: dict[str, GraphProto] = {}
        """The scope that defines each value."""
        self._signatures = Signatures(model)
        self.steps = list(self._steps(model.graph))
        self.producer = {name: step for step in self.steps for name in step.outputs if name}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            for name in dict.fromkeys(filter(None, step.inputs)):
                self.readers[name].append(step)

    def is_constant(self, value: str) -> bool:
        return value in self.stored and not self.stored[value].overridable

    def scalar(self, value: str) -> float | None:
        return self.stored[value].scalar() if value in self.stored else None

    def computed(self, step: Step) -> list[str]:
        """The fp32 inputs that are not stored."""
        return list(dict.fromkeys(port.value for port in step.reads if not self.is_constant(port.value)))

    def downstream(self, values: Iterable[str], through: Callable[[Step, str], bool]) -> list[Step]:
        """The steps that the values reach, where `through(step, value)` lets each in."""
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
        """The steps that the values come from, as far as `through` lets each in."""
        found: dict[Step, None] = {}
        pending = list(values)
        while pending:
            step = self.producer.get(pending.pop())
            if step is not None and step not in found and through(step):
                found[step] = None
                pending += inputs(step) if inputs else step.data
        return list(found)

    def regions(self, steps: Iterable[Step], links: Callable[[Step], Iterable[str]]) -> list[list[Step]]:
        """Group the steps that are connected by the values that `links` gives for each."""
        members = list(steps)
        touching: dict[str, list[Step]] = defaultdict(list)
        for step in members:
            for value in links(step):
                touching[value].append(step)
        seen: set[Step] = set()
        regions = []
        for start in members:
            if start not in seen:
                seen.add(start)
                region = [start]
                for step in region:  # Grows as it is walked.
                    fresh = [other for value in links(step) for other in touching.pop(value, ())]
                    region += [other for other in dict.fromkeys(fresh) if other not in seen]
                    seen.update(fresh)
                regions.append(region)
        return regions

    def float_links(self, step: Step) -> list[str]:
        return self.computed(step) + [port.value for port in step.writes]

    def _steps(self, graph: GraphProto) -> Iterator[Step]:
        self.home.update(dict.fromkeys(walk.defined_names(graph), graph))
        for node in graph.node:
            op = walk.op(node)
            for inner in walk.subgraphs(node):
                yield from self._steps(inner)
            if op in CONTROL:
                yield from (self._joint(node, *ends) for ends in _ends(node, walk.opset(self.model)))
            elif op != "Constant":
                yield self._ordinary(node, op)

    def _joint(self, node: NodeProto, reads: list[Port], writes: list[Port]) -> Step:
        reads, writes = ([port for port in ports if port.value] for ports in (reads, writes))
        inputs, outputs = ([port.value for port in ports] for ports in (reads, writes))
        reads, writes = ([port for port in ports if self.types.get(port.value) == FLOAT] for ports in (reads, writes))
        return Step((outputs or inputs)[0], node.op_type, node, inputs, outputs, reads, writes)

    def _ordinary(self, node: NodeProto, op: str) -> Step:
        inputs, outputs, signature = list(node.input), list(node.output), self._signatures(node)
        step = Step(walk.key(node), op, node, inputs, outputs, signature=signature)
        found = [self.types.get(name, "") for name in (*inputs, *outputs)]
        if FLOAT not in found and not walk.subgraphs(node):
            return step
        # Cast converts no container, so sequences, optionals and maps stay fp32 with what they hold.
        held = any("float" in text and not text.startswith("tensor") for text in found)
        foreign_bodies = walk.subgraphs(node)
        frozen = held or foreign_bodies or (HALF in found and op != "Cast")
        can_halve = _halvable(op, signature) if signature and not frozen else None
        for at, name in enumerate(inputs):
            if found[at] == FLOAT:
                step.reads.append(Port(name, at, bool(signature and can_halve and can_halve(signature.input(at)))))
        steered = any(port.flexible for port in step.reads) or bool(signature and type_attribute(op, signature))
        for at, name in enumerate(outputs):
            if found[len(inputs) + at] == FLOAT:
                free = steered and signature and can_halve and can_halve(signature.output(at))
                step.writes.append(Port(name, at, bool(free)))
        for body in foreign_bodies:
            step.inputs += [value.name for value in body.output]
            step.reads += [Port(v.name, 0, False, v) for v in body.output if self.types.get(v.name) == FLOAT]
        return step


@cache
def type_attribute(op: str, signature: Signature) -> str | None:
    """The attribute that sets the type of the operator's output."""
    if op == "ConstantOfShape":
        return "value"
    return next((name for name in TYPE_ATTRIBUTES if name in signature.attributes), None)


@cache
def _halvable(op: str, signature: Signature) -> Callable[[Formal], bool]:
    """A node must match a kernel as a whole, so where there is one it says what becomes fp16."""
    own = {formal.variable for formal in (*signature.inputs, *signature.outputs)}
    variables = own.intersection(half_kernel(op, signature.version)) or own
    return lambda formal: HALF in formal.types and formal.variable in variables


def _ends(node: NodeProto, opset: int) -> Iterator[tuple[list[Port], list[Port]]]:
    """For each value that a control-flow node passes on, where it is read and where it is written."""
    given = [Port(name, at, True) for at, name in enumerate(node.input)]
    results = [Port(name, at, True) for at, name in enumerate(node.output)]
    bodies = walk.subgraphs(node)
    taken = [Port(value.name, 0, True, value) for value in bodies[0].input]
    returned = [[Port(value.name, 0, True, value) for value in body.output] for body in bodies]
    if node.op_type == "If":
        yield from ((ends, [result]) for result, *ends in zip(results, *returned, strict=True))
        return
    if node.op_type == "Loop":  # The trip count and the condition come first.
        given, taken, back = given[2:], taken[2:], returned[0][1:]
        carried = len(given)
    else:
        given, back = given[opset < 9 :], returned[0]
        carried = len(given) - walk.attribute(node, "num_scan_inputs")
    for at in range(carried):
        yield [given[at], back[at]], [results[at], taken[at]]
    yield from (([outer], [inner]) for outer, inner in zip(given[carried:], taken[carried:], strict=True))
    yield from (([inner], [outer]) for inner, outer in zip(back[carried:], results[carried:], strict=True))
