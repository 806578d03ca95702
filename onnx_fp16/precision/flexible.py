"""Finds the places in a graph that can take the half type in place of fp32.

A port is flexible if it becomes half-precision when its step does. The others are fp32 whatever the step is,
as Resize's `scales` is. A step is flexible if any of its ports is. All this comes from operator schemas and
from the target's kernels, so no operator needs a special case.
"""

from __future__ import annotations

from functools import cache

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Port, Step
from onnx_fp16.graph.operators import CONTROL
from onnx_fp16.graph.schemas import Formal, Signature
from onnx_fp16.graph.types import TYPE_ATTRIBUTES
from onnx_fp16.targets import Target

Flexible = set[Step | Port]


def find_flexible(flow: Flow, target: Target) -> Flexible:
    flexible: Flexible = set()
    for step in flow.steps:
        if step.reads or step.writes:
            ports = _flexible_ports(flow, step, target)
            if ports:
                flexible.add(step)
                flexible.update(ports)
    return flexible


@cache
def type_attribute(op: str, signature: Signature) -> str | None:
    """The attribute that sets the type of the operator's output."""
    if op == "ConstantOfShape":
        return "value"
    return next((name for name in TYPE_ATTRIBUTES if name in signature.attributes), None)


def _flexible_ports(flow: Flow, step: Step, target: Target) -> list[Port]:
    if step.op in CONTROL:
        return step.reads + step.writes
    signature = step.signature
    if signature is None or _is_frozen(flow, step, target):
        return []
    formals = _half_formals(target, step.op, signature)
    reads = [port for port in step.reads if signature.input(port.position) in formals]
    if not reads and not type_attribute(step.op, signature):
        return []  # Nothing could tell the node to return another type.
    return reads + [port for port in step.writes if signature.output(port.position) in formals]


def _is_frozen(flow: Flow, step: Step, target: Target) -> bool:
    """Whether the node must keep its types, though its schema allows others."""
    for name in (*step.inputs, *step.outputs):
        spelled = flow.types.get(name, "")
        if "float" in spelled and not spelled.startswith("tensor"):
            return True  # Cast converts no sequence, optional or map.
        if spelled == target.half.tensor_type and step.op != "Cast":
            return True  # Its mix of precisions was chosen by someone else.
    return bool(walk.subgraphs(step.node))


@cache
def _half_formals(target: Target, op: str, signature: Signature) -> frozenset[Formal]:
    """A node must match a kernel as a whole, so where there is a kernel, it says what changes type."""
    formals = (*signature.inputs, *signature.outputs)
    variables = {formal.variable for formal in formals}
    changing = variables.intersection(target.half_kernel(op, signature.version)) or variables
    return frozenset(
        formal for formal in formals if target.half.tensor_type in formal.types and formal.variable in changing
    )
