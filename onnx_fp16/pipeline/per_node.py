"""The parts of a report that list nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx_fp16.graph import walk
from onnx_fp16.graph.types import FLOAT, HALF
from onnx_fp16.pipeline.verdict import Checked
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.precision.plan import Keep, Plan
from onnx_fp16.precision.planner import OFF, Planner
from onnx_fp16.precision.regions import reads_any_precision
from onnx_fp16.report import KeptNode, Layer, RescaledNode
from onnx_fp16.tuning.overflow import peaks_without_masks
from onnx_fp16.tuning.ranges import Range, measure_ranges


def rescaled_nodes(flow: Flow, plan: Plan) -> Iterator[RescaledNode]:
    for step in flow.steps:
        if found := plan.rescaled.get(step.key):
            at = found.weight
            yield RescaledNode(
                walk.label(step.node), step.inputs[at], found.shifts[at], found.shifts[1 - at], found.reason
            )


def kept_nodes(flow: Flow, plan: Plan) -> Iterator[KeptNode]:
    for step in flow.steps:
        keep = plan.kept.get(step.key) or _fixed_by_onnx(flow, step)
        if keep and keep is not OFF and (keep.rule == "blocked" or not reads_any_precision(step)):
            yield KeptNode(walk.label(step.node), step.node.op_type, keep.reason, keep.rule)


def _fixed_by_onnx(flow: Flow, step: Step) -> Keep | None:
    found = [flow.types.get(name, "") for name in (*step.inputs, *step.outputs)]
    if step.flexible or not (step.reads or step.writes) or HALF in found:
        return None
    if not step.signature:
        return Keep("unknown operator", f"nothing is known of {step.op}, so its values keep their types")
    if any(text and not text.startswith("tensor") for text in found):
        return Keep("sequence, optional or map", "Cast converts no sequence, optional or map")
    return Keep("no fp16 form", f"{step.op}, as opset {step.signature.version} defines it, takes no fp16 here")


def layers(planner: Planner, checked: Checked, ranges: Mapping[str, Range] | None, plan: Plan | None) -> list[Layer]:
    if not checked.candidate:
        return []
    peaks = peaks_without_masks(planner, measure_ranges(checked.judge, planner.flow) if ranges is None else ranges)
    by_node = {step.node.name: step.key for step in checked.candidate.steps if step.node.name}
    found = []
    for step in planner.flow.steps:
        if step.writes:
            value = step.writes[0].value
            theirs = checked.candidate.types.get(by_node.get(step.node.name, value))
            if not plan and theirs is None:  # The other converter left no trace of the node.
                continue
            wide = step.key in plan.kept or not step.flexible if plan else theirs == FLOAT
            precision = "rescaled" if plan and step.key in plan.rescaled else "float32" if wide else "float16"
            found.append(
                Layer(
                    walk.label(step.node),
                    step.node.op_type,
                    precision,
                    peaks.get(value),
                    checked.errors_along_graph.get(value),
                )
            )
    return found
