"""The parts of a report that list nodes."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.pipeline.diagnosis import Diagnosis
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep, Plan
from onnx_fp16.precision.planner import OFF
from onnx_fp16.precision.regions import reads_any_precision
from onnx_fp16.report import KeptNode, Layer, RescaledNode
from onnx_fp16.targets import HalfType


def rescaled_nodes(flow: Flow, plan: Plan) -> Iterator[RescaledNode]:
    for step in flow.steps:
        if rescale := plan.rescaled.get(step.key):
            label, weight = walk.label(step.node), step.inputs[rescale.positions[1]]
            yield RescaledNode(label, weight, rescale.weight_shift, rescale.input_shift, rescale.reason)


def kept_nodes(facts: Facts, plan: Plan) -> Iterator[KeptNode]:
    for step in facts.flow.steps:
        keep = plan.kept.get(step.key) or _fixed_by_onnx(facts, step)
        if keep is None or keep is OFF:
            continue
        if keep.rule == "blocked" or not reads_any_precision(step):
            yield KeptNode(walk.label(step.node), step.node.op_type, keep.reason, keep.rule)


def _fixed_by_onnx(facts: Facts, step: Step) -> Keep | None:
    """Why a step on fp32 values was never the plan's to decide."""
    values, label = (*step.inputs, *step.outputs), facts.half.label
    if step in facts.flexible or not (step.reads or step.writes) or any(map(facts.is_half, values)):
        return None
    if not step.signature:
        return Keep("unknown operator", f"nothing is known of {step.op}, so its values keep their types")
    if any(not facts.flow.types.get(name, "tensor").startswith("tensor") for name in values):
        return Keep("sequence, optional or map", "Cast converts no sequence, optional or map")
    return Keep(f"no {label} form", f"{step.op}, as opset {step.signature.version} defines it, takes no {label} here")


def planned_layers(facts: Facts, plan: Plan, diagnosis: Diagnosis) -> Iterator[Layer]:
    """Each node of the optimised graph that writes a float, in the precision that the plan gives it."""
    for step in facts.flow.steps:
        if not step.writes:
            continue
        if step.key in plan.rescaled:
            yield _layer(step, "rescaled", diagnosis)
        elif step.key in plan.kept or step not in facts.flexible:
            yield _layer(step, "float32", diagnosis)
        else:
            yield _layer(step, facts.half.name, diagnosis)


def matched_layers(reference: Flow, candidate: Flow, half: HalfType, diagnosis: Diagnosis) -> Iterator[Layer]:
    """The same for another converter's result, as far as it has left a trace of each node."""
    output_of_node = {step.node.name: step.key for step in candidate.steps if step.node.name}
    for step in reference.steps:
        if step.writes:
            their_type = candidate.types.get(output_of_node.get(step.node.name, step.writes[0].value))
            if their_type is not None:
                yield _layer(step, "float32" if their_type == FLOAT else half.name, diagnosis)


def _layer(step: Step, precision: str, diagnosis: Diagnosis) -> Layer:
    value = step.writes[0].value
    return Layer(
        walk.label(step.node), step.node.op_type, precision, diagnosis.peaks.get(value), diagnosis.errors.get(value)
    )
