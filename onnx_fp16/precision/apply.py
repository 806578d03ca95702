"""Applies a plan to a model. This alone inserts casts.

The idea is to decide the type of every value first, and to let each reader then ask for what it needs.

1. Each step that the plan does not keep in fp32 writes its flexible outputs in the half type.
2. Each step asks for its inputs in the precision that it runs in. If a value is not in that precision, the
   reader gets a variant of it: a Cast of it, a copy of a small weight, or either of those times a power of two.
3. The model's outputs ask in the same way, and the variants that they get take over their names.

The invariant is that a value has at most one variant for each precision and scale, made from the value itself
and placed in the scope that defines the value. So ten readers share one Cast, no two casts cancel, and a Loop
does not cast an outer value on each iteration.

For example, take `l = Log(a)` and `y = Add(l, l)`, where `a` is half-precision and the plan keeps the Log in fp32.
The result is `a_fp32 = Cast(a)`, `l = Log(a_fp32)`, `l_fp16 = Cast(l)`, `y = Add(l_fp16, l_fp16)`.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Flow, Port, Step
from onnx_fp16.graph.order import sort_scopes
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flexible import type_attribute
from onnx_fp16.precision.plan import Plan, Rescale
from onnx_fp16.precision.regions import reads_any_precision
from onnx_fp16.storage import tensors
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import Target


def apply_plan(model: ModelProto, plan: Plan, target: Target, scratch: Scratch) -> ModelProto:
    """A converted copy of the model. Big tensors are converted when they are read."""
    converted = edit.copy(model)
    facts = Facts(Flow(converted), target)
    saturate(facts, plan, scratch)
    _Conversion(facts, plan).run()
    target.guard_against_rewrites(converted, target.half)
    return converted


def saturate(facts: Facts, plan: Plan, scratch: Scratch) -> None:
    """Replace the plan's mask constants by their stand-ins."""
    for name, stand_in in plan.saturated.items():
        tensor = facts.constants[name]
        was_reference, values = tensors.is_reference(tensor), tensors.to_array(tensor)
        beyond = np.isfinite(values) & (np.abs(values) >= facts.half.largest)
        tensors.assign(tensor, np.where(beyond, np.copysign(np.float32(stand_in), values), values))
        if was_reference:
            scratch.spill(tensor)


class _Variant(NamedTuple):
    """A value as some reader needs it."""

    value: str
    half: bool
    shift: int = 0
    """The value is multiplied by 2**-shift."""


class _Conversion:
    def __init__(self, facts: Facts, plan: Plan) -> None:
        self.facts, self.flow, self.model, self.plan = facts, facts.flow, facts.flow.model, plan
        self.flexible = facts.flexible
        self.build = edit.Builder(self.model)
        self.halved: set[str] = set()
        """The values that were fp32 and now have the half type."""
        self.variants: dict[_Variant, str] = {}
        self.copies: dict[str, list[str]] = defaultdict(list)
        """For a stored tensor, the variants of it that are stored too."""
        self.replaced: set[str] = set()
        """Values that may have lost all their readers."""
        self.aliases: dict[str, str] = {}
        """For each Cast that has become idle, the value to read in its place."""

    def run(self) -> None:
        self.halved.update(self.plan.half_io & self.flow.inputs)
        self.halved.update(name for name, shift in self.plan.half_tensors.items() if not shift)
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
        sort_scopes(self.model)
        edit.rename(self.model, renames)
        self.drop_replaced({renames.get(name, name) for name in self.replaced})

    # Deciding the type of each value

    def runs_in_half(self, step: Step, port: Port) -> bool:
        return port in self.flexible and step.key not in self.plan.kept

    def retype_outputs(self, step: Step) -> None:
        if self.facts.widens(step) or step.key in self.plan.rescaled:
            return  # These write fp32 in any case.
        ports = [port for port in step.writes if self.runs_in_half(step, port)]
        for port in ports:
            self.halved.add(port.value)
            if port.info:
                declare(port.info, self.element(half=True))
        if ports:
            name_half_output(step.node, step, self.facts)

    def reuse_cast(self, step: Step) -> None:
        """A Cast between the two precisions that the model already has is one that need not be made."""
        if step.op != "Cast":
            return
        source, result = step.inputs[0], step.key
        if self.facts.is_half(source) and self.flow.types.get(result) == FLOAT:
            self.variants[_Variant(result, half=True)] = source
        elif self.narrows(step) and self.flow.types.get(source) == FLOAT and source not in self.halved:
            is_seen_by_all_readers = self.flow.home[source] is self.flow.home[result]
            if is_seen_by_all_readers:
                self.variants.setdefault(_Variant(source, half=True), result)

    def see_through_identities(self) -> None:
        """Let a subgraph read the half-precision value behind an fp32 Identity.

        onnxruntime would drop the Identity and the casts round it, and leave the subgraph without its input.
        """
        for value in self.values_read_from_subgraphs():
            source = value
            while source not in self.halved and (step := self.flow.producer.get(source)) and step.op == "Identity":
                source = step.inputs[0]
            half_value = source if source in self.halved else self.variants.get(_Variant(source, half=True))
            if half_value and source != value:
                self.variants[_Variant(value, half=True)] = half_value

    def values_read_from_subgraphs(self) -> list[str]:
        found: dict[str, None] = {}
        _, *bodies = walk.graphs(self.model.graph)
        for body in bodies:
            for node in body.node:
                found.update((name, None) for name in node.input if self.flow.home.get(name, body) is not body)
        return list(found)

    # Giving each reader what it needs

    def rewire(self, step: Step) -> None:
        rescale = self.plan.rescaled.get(step.key)
        for port in step.reads:
            half = self.reads_half(step, port)
            name = self.get(_Variant(port.value, half, rescale.shift_of_input(port.position) if rescale else 0))
            if port.info:
                port.info.name = self.in_scope_of(port.value, name)
                declare(port.info, self.element(half))
            else:
                step.node.input[port.position] = name
            if half and self.narrows(step):  # Its input has the half type already.
                edit.become(step.node, "Identity", [name])
                self.aliases[step.key] = self.aliases.get(name, name)
                self.replaced.add(step.key)
        if rescale:
            self.scale_back(step, rescale)

    def reads_half(self, step: Step, port: Port) -> bool:
        if not reads_any_precision(step):
            return self.runs_in_half(step, port)
        if port.value in self.halved:
            return True
        # Of a Cast to the half type after a Cast from it, neither is needed.
        source = self.flow.producer.get(port.value)
        return self.narrows(step) and self.runs_in_half(step, port) and source is not None and self.facts.widens(source)

    def narrows(self, step: Step) -> bool:
        return step.op == "Cast" and self.facts.is_half(step.key)

    def get(self, wanted: _Variant) -> str:
        """The name under which the variant is to be had. It is made when it is first asked for."""
        value = wanted.value
        is_scaled = wanted.shift or self.plan.half_tensors.get(value, 0)
        if not is_scaled and wanted.half == (value in self.halved):
            return value
        self.replaced.add(value)
        if wanted not in self.variants:
            self.variants[wanted] = self.make(wanted)
        return self.variants[wanted]

    def make(self, wanted: _Variant) -> str:
        value, half, shift = wanted
        stored_shift = self.plan.half_tensors.get(value, 0)
        if stored_shift and not half:  # A weight that fits the half type only when it is scaled.
            widened = self.cast(self.copy(_Variant(value, True, stored_shift)), False, value)
            return self.times_power_of_two(widened, stored_shift, value)

        stored = self.flow.stored.get(value)
        if half and stored and stored.is_fixed:
            may_store_half = self.plan.half_copies or stored.size <= 1
            if may_store_half and (shift or tensors.is_small(stored.tensor)):
                return self.copy(wanted)
            if shift:
                return self.cast(self.copy(_Variant(value, False, shift)), True, value)

        if shift:
            source = self.times_power_of_two(self.get(_Variant(value, False)), -shift, value)
        else:
            source = self.get(_Variant(value, not half))
        return self.cast(source, half, value)

    def scale_back(self, step: Step, rescale: Rescale) -> None:
        # With a Cast in between, onnxruntime does not fold the factor into the product as a half-precision alpha.
        step.node.output[0] = self.build.names.fresh(f"{step.key}_scaled")
        widened = self.cast(step.node.output[0], False, step.key)
        self.times_power_of_two(widened, rescale.total, step.key, output=step.key)

    def deliver_outputs(self) -> dict[str, str]:
        """Bring each output to its type. Returns the renaming that gives the results their names back."""
        for declared in self.model.graph.input:
            if declared.name in self.halved:
                declare(declared, self.element(half=True))
        renames: dict[str, str] = {}
        for declared in self.model.graph.output:
            value = declared.name
            if self.flow.types.get(value) != FLOAT:
                continue
            half = value in self.plan.half_io
            declare(declared, self.element(half))
            name = self.get(_Variant(value, half))
            if name == value or value in renames:
                continue
            if name in self.flow.types:  # The model's own value, which keeps its name.
                name = self.emit("Identity", [name], self.build.names.fresh(name), value)
            renames[value] = self.build.names.fresh(f"{value}_{self.suffix(not half)}")
            renames[name] = value
        return renames

    # Adding nodes and tensors

    def element(self, half: bool) -> int:
        return self.facts.half.element if half else TensorProto.FLOAT

    def suffix(self, half: bool) -> str:
        return self.facts.half.label if half else "fp32"

    def copy(self, wanted: _Variant) -> str:
        """Store a variant of a stored tensor."""
        value, half, shift = wanted
        tensor = edit.copy(self.flow.stored[value].tensor)
        tensor.name = self.build.names.fresh(f"{value}_{'scaled' if shift else self.suffix(half)}")
        tensors.convert(tensor, self.element(half), shift)
        edit.add_initializer(self.model, self.flow.home[value], tensor)
        self.copies[value].append(tensor.name)
        return tensor.name

    def emit(self, op: str, inputs: list[str], output: str, beside: str, **attributes: int) -> str:
        """Add a node to the scope that defines the value `beside`. Sorting puts it in its place later."""
        self.build(op, *inputs, output=output, **attributes)
        self.flow.home[output] = self.flow.home[beside]
        self.flow.home[output].node.extend(self.build.take())
        return output

    def cast(self, source: str, half: bool, beside: str) -> str:
        output = self.build.names.fresh(f"{beside}_{self.suffix(half)}")
        return self.emit("Cast", [source], output, beside, to=self.element(half))

    def times_power_of_two(self, source: str, exponent: int, beside: str, output: str | None = None) -> str:
        factor = self.build.constant(2.0**exponent, name=f"two_to_{exponent}")
        return self.emit("Mul", [source, factor], output or self.build.names.fresh(f"{beside}_rescaled"), beside)

    def in_scope_of(self, value: str, name: str) -> str:
        """`name`, or a copy of it if it is from further out than `value`: a graph returns only its own values."""
        if name == value or self.flow.home.get(name, self.model.graph) is self.flow.home[value]:
            return name
        return self.emit("Identity", [name], self.build.names.fresh(name), value)

    # Tidying up

    def store_tensors(self) -> None:
        for name, shift in self.plan.half_tensors.items():
            if not shift:
                tensors.convert(self.flow.stored[name].tensor, self.element(half=True))

    def drop_replaced(self, replaced: set[str]) -> None:
        """Remove the values that nothing reads any more. A weight that goes leaves its name to its copy."""
        if not replaced:
            return
        prune(self.model, only=replaced)
        left = {name for graph in walk.graphs(self.model.graph) for name in walk.defined_names(graph)}
        edit.rename(self.model, {copies[0]: name for name, copies in self.copies.items() if name not in left})


def name_half_output(node: NodeProto, step: Step, facts: Facts) -> None:
    """Where an attribute sets the type of the node's output, set it to the half type."""
    attribute = type_attribute(step.op, step.signature) if step.signature else None
    if attribute == "value":
        fill = walk.attribute(node, "value")
        values = tensors.to_array(fill) if fill else np.zeros(1)
        with np.errstate(over="ignore"):
            edit.set_attribute(node, "value", numpy_helper.from_array(values.astype(facts.half.dtype)))
    elif attribute:
        follows_an_input = not walk.attribute(node, attribute) and any(port in facts.flexible for port in step.reads)
        if not follows_an_input:
            edit.set_attribute(node, attribute, facts.half.element)


def declare(value: ValueInfoProto, element: int) -> None:
    """Set the element type of a graph's input or output, if it declares one."""
    if value.type.HasField("tensor_type") and value.type.tensor_type.elem_type:
        value.type.tensor_type.elem_type = element
