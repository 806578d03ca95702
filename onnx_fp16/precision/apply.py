"""Applies a plan. This alone inserts casts: one for each value and type, and none that cancel."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.order import sort_nodes
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.types import FLOAT, HALF
from onnx_fp16.precision.flow import Flow, Port, Step, type_attribute
from onnx_fp16.precision.operators import HALF_MAX
from onnx_fp16.precision.plan import Plan, Rescale
from onnx_fp16.precision.regions import reads_any_precision
from onnx_fp16.precision.rewrites import shield_layer_norms
from onnx_fp16.storage import tensors
from onnx_fp16.storage.scratch import Scratch

_ELEMENT = {True: TensorProto.FLOAT16, False: TensorProto.FLOAT}
_SUFFIX = {True: "fp16", False: "fp32"}


def apply_plan(model: ModelProto, plan: Plan, scratch: Scratch) -> ModelProto:
    """A converted copy of the model. Big tensors are converted when they are read."""
    converted = edit.copy(model)
    _Conversion(converted, plan, scratch).run()
    shield_layer_norms(converted)
    return converted


def saturate(flow: Flow, plan: Plan, scratch: Scratch) -> None:
    """Replace the plan's mask constants by their stand-ins."""
    for name, stand_in in plan.saturated.items():
        tensor = flow.stored[name].tensor if name in flow.stored else walk.attribute(flow.producer[name].node, "value")
        was_reference, values = tensors.is_reference(tensor), tensors.to_array(tensor)
        beyond = np.isfinite(values) & (np.abs(values) > HALF_MAX)
        tensors.assign(tensor, np.where(beyond, np.copysign(np.float32(stand_in), values), values))
        if was_reference:
            scratch.spill(tensor)


class _Conversion:
    def __init__(self, model: ModelProto, plan: Plan, scratch: Scratch) -> None:
        self.model, self.plan, self.scratch = model, plan, scratch
        self.flow, self.build = Flow(model), edit.Builder(model)
        self.half: set[str] = set()
        """The values that were fp32 and now are fp16."""
        self.twins: dict[tuple[str, bool, int], str] = {}
        """Where a value is to be had in a precision, times 2**-shift."""
        self.copies: dict[str, list[str]] = defaultdict(list)
        self.replaced: set[str] = set()
        """Values that may have lost all their readers."""
        self.aliases: dict[str, str] = {}

    def run(self) -> None:
        saturate(self.flow, self.plan, self.scratch)
        self.half.update(self.plan.half_io & self.flow.inputs)
        self.half.update(name for name, shift in self.plan.half_tensors.items() if not shift)
        for step in self.flow.steps:
            self.retype_outputs(step)
        for step in self.flow.steps:
            self.reuse_cast(step)
        self.see_through_identities()
        for step in self.flow.steps:
            self.rewire(step)
        renames = self.deliver_outputs()
        edit.redirect(self.model.graph, self.aliases)
        self.store_tensors()
        for graph in walk.graphs(self.model.graph):
            sort_nodes(graph)
        edit.rename(self.model, renames)
        self.drop_replaced({renames.get(name, name) for name in self.replaced})

    def runs_in_half(self, step: Step, port: Port) -> bool:
        return port.flexible and step.key not in self.plan.kept

    def retype_outputs(self, step: Step) -> None:
        widens = step.op == "Cast" and self.flow.types.get(step.inputs[0]) == HALF
        halved = [port for port in step.writes if self.runs_in_half(step, port)]
        if widens or not halved or step.key in self.plan.rescaled:
            return
        for port in halved:
            self.half.add(port.value)
            if port.info:
                declare(port.info, True)
        name_half_output(step.node, step)

    def reuse_cast(self, step: Step) -> None:
        """A Cast between the two precisions that the model already has is one that need not be made."""
        if step.op != "Cast":
            return
        source, result = step.inputs[0], step.key
        ends = (self.flow.types.get(source), self.flow.types.get(result))
        if ends == (HALF, FLOAT):
            self.twins[result, True, 0] = source
        elif ends == (FLOAT, HALF) and source not in self.half and self.flow.home[source] is self.flow.home[result]:
            self.twins.setdefault((source, True, 0), result)

    def see_through_identities(self) -> None:
        """Let a subgraph read the fp16 value behind an fp32 Identity.

        onnxruntime would drop the Identity and the casts round it, and leave the subgraph without its input.
        """
        flow = self.flow
        _, *bodies = walk.graphs(self.model.graph)
        captured = dict.fromkeys(
            name
            for body in bodies
            for node in body.node
            for name in node.input
            if flow.home.get(name, body) is not body
        )
        for value in captured:
            source = value
            while source not in self.half and (step := flow.producer.get(source)) and step.op == "Identity":
                source = step.inputs[0]
            twin = source if source in self.half else self.twins.get((source, True, 0))
            if twin and source != value:
                self.twins[value, True, 0] = twin

    def rewire(self, step: Step) -> None:
        rescale = self.plan.rescaled.get(step.key)
        for port in step.reads:
            half = self.runs_in_half(step, port)
            if reads_any_precision(step):
                half = port.value in self.half or (self.narrows(step) and half and self.is_widened(port.value))
            shift = (*rescale.shifts, sum(rescale.shifts))[port.position] if rescale else 0
            name = self.get(port.value, half, shift)
            if port.info:
                port.info.name = self.within(name, port.value)
                declare(port.info, half)
            else:
                step.node.input[port.position] = name
            if half and self.narrows(step):
                edit.become(step.node, "Identity", [name])
                self.aliases[step.key] = self.aliases.get(name, name)
                self.replaced.add(step.key)
        if rescale:
            self.scale_back(step, rescale)

    def narrows(self, step: Step) -> bool:
        return step.op == "Cast" and self.flow.types.get(step.key) == HALF

    def is_widened(self, value: str) -> bool:
        source = self.flow.producer.get(value)
        return source is not None and source.op == "Cast" and self.flow.types.get(source.inputs[0]) == HALF

    def get(self, value: str, half: bool, shift: int = 0) -> str:
        """The name of the value in this precision, times 2**-shift."""
        stored_shift = self.plan.half_tensors.get(value, 0)
        if not shift and not stored_shift and half == (value in self.half):
            return value
        self.replaced.add(value)
        if (value, half, shift) not in self.twins:
            self.twins[value, half, shift] = self.make(value, half, shift, stored_shift)
        return self.twins[value, half, shift]

    def make(self, value: str, half: bool, shift: int, stored_shift: int) -> str:
        stored = self.flow.stored.get(value)
        if stored_shift and not half:
            return self.times(self.cast(self.copy(value, True, stored_shift), False, value), stored_shift, value)
        if stored and stored.is_fixed and half:
            if (self.plan.half_copies or stored.size <= 1) and (shift or tensors.is_small(stored.tensor)):
                return self.copy(value, True, shift)
            if shift:
                return self.cast(self.copy(value, False, shift), True, value)
        source = self.get(value, not half) if not shift else self.times(self.get(value, False), -shift, value)
        return self.cast(source, half, value)

    def copy(self, value: str, half: bool, shift: int) -> str:
        tensor = TensorProto()
        tensor.CopyFrom(self.flow.stored[value].tensor)
        tensor.name = self.build.names.fresh(f"{value}_{'scaled' if shift else _SUFFIX[half]}")
        tensors.convert(tensor, _ELEMENT[half], shift)
        edit.add_initializer(self.model, self.flow.home[value], tensor)
        self.copies[value].append(tensor.name)
        return tensor.name

    def emit(self, op: str, inputs: list[str], output: str, beside: str, **attributes: int) -> str:
        """Add a node to the scope that defines `beside`; sorting puts it in its place."""
        self.build(op, *inputs, output=output, **attributes)
        self.flow.home[output] = self.flow.home[beside]
        self.flow.home[output].node.extend(self.build.take())
        return output

    def cast(self, source: str, half: bool, value: str) -> str:
        return self.emit("Cast", [source], self.build.names.fresh(f"{value}_{_SUFFIX[half]}"), value, to=_ELEMENT[half])

    def times(self, source: str, exponent: int, value: str, output: str | None = None) -> str:
        factor = self.build.constant(2.0**exponent, name=f"two_to_{exponent}")
        return self.emit("Mul", [source, factor], output or self.build.names.fresh(f"{value}_rescaled"), value)

    def scale_back(self, step: Step, rescale: Rescale) -> None:
        # With a Cast in between, onnxruntime does not fold the factor into the product as an fp16 alpha.
        step.node.output[0] = self.build.names.fresh(f"{step.key}_scaled")
        self.times(self.cast(step.node.output[0], False, step.key), sum(rescale.shifts), step.key, step.key)

    def within(self, name: str, value: str) -> str:
        """`name`, or a copy of it if it is from further out than `value`: a graph returns only its own."""
        if name == value or self.flow.home.get(name, self.model.graph) is self.flow.home[value]:
            return name
        return self.emit("Identity", [name], self.build.names.fresh(name), value)

    def deliver_outputs(self) -> dict[str, str]:
        """Bring each output to its type. Returns the renaming that gives the results their names back."""
        renames: dict[str, str] = {}
        for declared in self.model.graph.input:
            if declared.name in self.half:
                declare(declared, True)
        for declared in self.model.graph.output:
            value = declared.name
            if self.flow.types.get(value) != FLOAT:
                continue
            half = value in self.plan.half_io
            declare(declared, half)
            name = self.get(value, half)
            if name != value and value not in renames:
                if name in self.flow.types:  # The model's own value, which keeps its name.
                    name = self.emit("Identity", [name], self.build.names.fresh(name), value)
                renames |= {value: self.build.names.fresh(f"{value}_{_SUFFIX[not half]}"), name: value}
        return renames

    def store_tensors(self) -> None:
        for name, shift in self.plan.half_tensors.items():
            if not shift:
                tensors.convert(self.flow.stored[name].tensor, TensorProto.FLOAT16)

    def drop_replaced(self, replaced: set[str]) -> None:
        if replaced:
            prune(self.model, only=replaced)
            left = {name for graph in walk.graphs(self.model.graph) for name in walk.defined_names(graph)}
            edit.rename(self.model, {copies[0]: name for name, copies in self.copies.items() if name not in left})


def name_half_output(node: NodeProto, step: Step) -> None:
    """Where an attribute sets the type of the output, and no input does in its absence, make it fp16."""
    match step.signature and type_attribute(step.op, step.signature):
        case "value":
            fill = walk.attribute(node, "value")
            values = tensors.to_array(fill) if fill else np.zeros(1)
            with np.errstate(over="ignore"):
                edit.set_attribute(node, "value", numpy_helper.from_array(values.astype(np.float16)))
        case str(name) if walk.attribute(node, name) or not any(port.flexible for port in step.reads):
            edit.set_attribute(node, name, TensorProto.FLOAT16)


def declare(value: ValueInfoProto, half: bool) -> None:
    if value.type.HasField("tensor_type") and value.type.tensor_type.elem_type:
        value.type.tensor_type.elem_type = _ELEMENT[half]
