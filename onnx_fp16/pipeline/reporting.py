"""Gathers what the stages found into a report."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.selection import Selection
from onnx_fp16.pipeline.attempt import Attempt
from onnx_fp16.pipeline.per_node import kept_nodes, layers, rescaled_nodes
from onnx_fp16.pipeline.run import Run
from onnx_fp16.pipeline.verdict import Checked
from onnx_fp16.precision import census, work
from onnx_fp16.precision.flow import Flow
from onnx_fp16.precision.planner import Planner
from onnx_fp16.report import KeptNode, Report
from onnx_fp16.runtime.session import RunError
from onnx_fp16.runtime.workload import measure_work
from onnx_fp16.storage.reader import Loaded

_WEBGPU_NOTE = "WebGPU accumulates in fp16, so its rounding error is larger than CUDA's."


def of_conversion(run: Run, source: Loaded, result: Attempt) -> Report:
    planner, ranges = result.planner, result.ranges
    checked, flow = result.checked, planner.flow
    candidate = (checked and checked.candidate) or Flow(result.converted)
    report = _common(run, source, candidate, result.size, checked, expects_half=run.config.fp16)
    failures = report.failures + _strictness(run.config, candidate, report.fp32_weights)
    if ranges is not None and (
        idle := [s for s in planner.steps if s.writes and not any(p.value in ranges for p in s.writes)]
    ):
        run.notes.append(f"{len(idle)} nodes, such as {walk.label(idle[0].node)!r}, got no values and are unchecked.")
    return replace(
        report,
        verdict="failed" if failures else report.verdict,
        failures=failures,
        casts_added=census.casts_added(flow, candidate),
        kept_fp32=list(kept_nodes(flow, result.plan)) if run.config.fp16 else [],
        rescaled=list(rescaled_nodes(flow, result.plan)),
        optimizations=result.optimizations,
        fusions=result.fusions,
        repair_runs=result.repair_runs,
        layers=layers(planner, checked, ranges, result.plan) if checked and run.config.trace else [],
    )


def of_comparison(run: Run, source: Loaded, candidate: Loaded, checked: Checked) -> Report:
    flow, reference = checked.candidate, checked.judge.reference.model
    report = _common(run, source, flow, candidate.size, checked, expects_half=False)
    wide = [step for step in flow.steps if step.writes and step.op != "Cast"] if flow else []
    reason = "fp32 in the candidate"
    return replace(
        report,
        output=candidate.name,
        casts_added=census.casts_added(checked.judge.reference, flow) if flow else 0,
        kept_fp32=[KeptNode(walk.label(step.node), step.node.op_type, reason, reason) for step in wide],
        layers=layers(Planner(reference, OptimizationConfig(), Selection()), checked, None, None)
        if run.config.trace
        else [],
    )


def _common(
    run: Run, source: Loaded, candidate: Flow | None, size: int, checked: Checked | None, expects_half: bool
) -> Report:
    weights = census.weights(candidate.model) if candidate else []
    stored, widened = census.weight_shares(candidate, weights) if candidate else (0.0, 0.0)
    work_share = _work_share(candidate, checked) if candidate else 0.0
    if expects_half and candidate:
        _warn_if_mostly_fp32(bool(weights) and run.config.weights_precision != "float32", stored - widened, work_share)
    report = Report(
        verdict="unverified",
        source=source.name,
        tolerance=run.config.tolerance,
        fp16_weight_share=stored,
        widened_weight_share=widened,
        fp16_flop_share=work_share,
        casts_added=0,
        runtime={"version": None, "device": None},
        bytes_before=source.size,
        bytes_after=size,
        fp32_weights=[weight.name for weight in census.fp32_weights(weights)],
        notes=run.notes,
        warnings=run.warnings,
        seconds=run.stage.seconds,
    )
    if not checked:
        return report
    backend, evidence, failures = checked.judge.backend, checked.judge.evidence, checked.failures
    run.notes += checked.outcome.notes + [_WEBGPU_NOTE] * (backend.method == "webgpu")
    if evidence.probes:
        run.notes.append(
            f"Outputs also had to be finite on {' and '.join(dict.fromkeys(p.name for p in evidence.probes))}."
        )
    return replace(
        report,
        verdict="failed" if failures else "passed",
        method=backend.method,
        samples=evidence.origin,
        sample_count=len(evidence.samples),
        error=checked.error,
        outputs=checked.outputs,
        failures=failures,
        first_bad_node=checked.first_bad_node[0] if checked.first_bad_node else None,
        runtime={"version": backend.version, "device": backend.device},
        cpu_nodes=checked.outcome.cpu_nodes,
    )


def _work_share(candidate: Flow, checked: Checked | None) -> float:
    if not work.is_mixed(candidate):
        return work.half_share(candidate, {})
    with suppress(RunError):
        if checked and checked.candidate:
            return work.half_share(candidate, measure_work(checked.judge, candidate))
    return work.half_share(candidate, work.estimate_work(candidate))


def _warn_if_mostly_fp32(has_weights: bool, weights: float, matrix_work: float) -> None:
    if matrix_work < 0.5 or (has_weights and weights < 0.5):
        warn(
            f"Under half of the model ends in fp16: {weights:.0%} of its weights once loaded, and "
            f"{matrix_work:.0%} of its matrix work. It will gain little in size or speed."
        )


def _strictness(config: OptimizationConfig, candidate: Flow, left: list[str]) -> list[str]:
    if config.weights_precision != "float16" or not left:
        return []
    fed = left[0] in candidate.inputs
    cause = (
        "it is also an input, whose type --half-io changes"
        if fed
        else "fp16 cannot hold it, or its operator needs fp32"
    )
    more = f" Nor can {len(left) - 1} more." if left[1:] else ""
    return [f"weights_precision is float16, but {left[0]!r} cannot be stored so: {cause}.{more}"]
