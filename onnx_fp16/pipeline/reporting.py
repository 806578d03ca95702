"""Gathers what the stages found into a report. It runs no model."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from onnx_fp16.config import OptimizationConfig, as_data
from onnx_fp16.errors import warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.pipeline import per_node, provenance
from onnx_fp16.pipeline.candidate import Candidate
from onnx_fp16.pipeline.deployment import Deployment
from onnx_fp16.pipeline.diagnosis import Diagnosis
from onnx_fp16.pipeline.missing_kernels import missing_kernel_notes
from onnx_fp16.pipeline.optimised import Optimised
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision import census, work
from onnx_fp16.precision.weights import is_strict
from onnx_fp16.report import Declined, KeptNode, Report
from onnx_fp16.report.text import share_text
from onnx_fp16.storage import hub
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.targets import HalfType
from onnx_fp16.verification.verdict import Verdict

_WEBGPU_NOTE = (
    "WebGPU accumulates in fp16, so its rounding error is larger than CUDA's. --target webgpu plans for that."
)


def of_conversion(
    workspace: Workspace, source: Source, candidate: Candidate, diagnosis: Diagnosis, deployment: Deployment
) -> Report:
    config, graph, plan, verdict = workspace.config, candidate.graph, candidate.plan, candidate.verdict
    facts = graph.planner.facts
    with workspace.stage("report"):
        flow_was_read_back = verdict is not None and verdict.flow is not None
        result = verdict.flow if verdict and verdict.flow else Flow(candidate.model)
        report = _unverified(workspace, source, result, candidate.size, diagnosis, warn_of_shares=config.fp16)
        if verdict:
            report = _with_verdict(report, verdict, diagnosis, deployment)
            report = _with_digests(report, source, sorted(candidate.path.parent.iterdir()), verdict)
        report = _failed_by(report, _strictness_failure(config, result, report.fp32_weights))
        report = _failed_by(report, _share_failure(config, report))
        if config.fp16:
            notes = [*report.notes, *missing_kernel_notes(result, workspace.target, diagnosis.work)]
            report = replace(report, kept_fp32=list(per_node.kept_nodes(facts, plan)), notes=notes)
        if config.trace and flow_was_read_back:
            report = replace(report, layers=list(per_node.planned_layers(facts, plan, diagnosis)))
        return replace(
            report,
            casts_added=census.casts_added(facts.flow, result),
            rescaled=list(per_node.rescaled_nodes(facts.flow, plan)),
            optimizations=graph.changes_by_pass,
            fusions=graph.fusions,
            declined=[Declined(kind, node, reason) for node, (kind, reason) in graph.declined.items()],
            repair_runs=candidate.repair_runs,
            notes=[*graph.notes, *report.notes, *_unchecked_notes(graph)],
        )


def of_comparison(
    workspace: Workspace,
    source: Source,
    reference: Flow,
    file: Loaded,
    verdict: Verdict,
    diagnosis: Diagnosis,
    deployment: Deployment,
) -> Report:
    with workspace.stage("report"):
        result = verdict.flow
        report = _unverified(workspace, source, result, file.size, diagnosis, warn_of_shares=False)
        report = replace(_with_verdict(report, verdict, diagnosis, deployment), output=file.name)
        report = _with_digests(report, source, sorted(file.files), verdict)
        report = _failed_by(report, _share_failure(workspace.config, report))
        if result is None:
            return report
        if workspace.config.trace:
            layers = per_node.matched_layers(reference, result, workspace.target.half, diagnosis)
            report = replace(report, layers=list(layers))
        reason = "fp32 in the candidate"
        in_fp32 = [step.node for step in result.steps if step.writes and step.op != "Cast"]
        return replace(
            report,
            casts_added=census.casts_added(reference, result),
            kept_fp32=[KeptNode(walk.label(node), node.op_type, reason, reason) for node in in_fp32],
        )


def _unverified(
    workspace: Workspace, source: Source, result: Flow | None, size: int, diagnosis: Diagnosis, warn_of_shares: bool
) -> Report:
    """What can be said of the result without a verdict. `result` is None if it could not be read."""
    half = workspace.target.half
    weights, stored, widened, work_share = [], 0.0, 0.0, 0.0
    if result:
        weights = census.weights(result.model, half)
        stored, widened = census.weight_shares(result, weights, half)
        work_share = _work_share(result, diagnosis, half)
    expects_half_weights = bool(weights) and workspace.config.weights_precision != "float32"
    if warn_of_shares and (work_share < 0.5 or (expects_half_weights and stored - widened < 0.5)):
        warn(
            f"Under half of the model ends in {half.label}: {stored - widened:.0%} of its weights once loaded, and "
            f"{work_share:.0%} of its matrix work. It will gain little in size or speed."
        )
    return Report(
        verdict="unverified",
        source=source.loaded.name,
        target=workspace.target.name,
        half_type=half.name,
        revision=hub.revision_of(source.loaded.path),
        versions=provenance.versions(),
        config=as_data(workspace.config),
        tolerance=workspace.config.tolerance,
        fp16_weight_share=stored,
        widened_weight_share=widened,
        fp16_flop_share=work_share,
        casts_added=0,
        runtime={"version": None, "device": None},
        bytes_before=source.loaded.size,
        bytes_after=size,
        fp32_weights=[weight.name for weight in census.fp32_weights(weights)],
        notes=list(source.notes),
        warnings=workspace.warnings,
        seconds=workspace.stage.seconds,
    )


def _with_verdict(report: Report, verdict: Verdict, diagnosis: Diagnosis, deployment: Deployment) -> Report:
    backend, evidence, bad_step = verdict.backend, verdict.evidence, diagnosis.first_bad_step
    notes = [*report.notes, *evidence.notes, *verdict.notes]
    if backend.method == "webgpu" and report.target != "webgpu":
        notes.append(_WEBGPU_NOTE)
    for line in verdict.warnings:
        warn(line)
    failures = [*verdict.failures(bad_step), *deployment.failures]
    return replace(
        report,
        verdict="failed" if failures else "passed",
        method=backend.method,
        samples=evidence.origin,
        sample_count=len(evidence.samples),
        error=verdict.error,
        outputs=verdict.outputs,
        excused=verdict.excused,
        stepwise=verdict.outcome.stepwise,
        spans=verdict.spans,
        probes=verdict.probes,
        needs_tf32_off=deployment.needs_tf32_off,
        engine=deployment.engine,
        failures=failures,
        first_bad_node=walk.label(bad_step.node) if bad_step else None,
        runtime={"version": backend.version, "device": backend.device},
        cpu_nodes=verdict.outcome.cpu_nodes,
        notes=notes,
    )


def _with_digests(report: Report, source: Source, output_files: Sequence[Path], verdict: Verdict) -> Report:
    files = [path for path in source.sample_files if path.is_file()]
    feeds = [(sample.name, sample.feed) for sample in verdict.evidence.samples]
    with ThreadPoolExecutor() as threads:
        of_source, of_output, of_samples = threads.map(
            provenance.digests_of_files, (sorted(source.loaded.files), output_files, files)
        )
    digests = {"source": of_source, "output": of_output, "samples": of_samples or provenance.digests_of_feeds(feeds)}
    return replace(report, sha256=digests)


def _failed_by(report: Report, failure: str | None) -> Report:
    return replace(report, verdict="failed", failures=[*report.failures, failure]) if failure else report


def _share_failure(config: OptimizationConfig, report: Report) -> str | None:
    if report.fp16_flop_share >= config.min_fp16_share:
        return None
    return (
        f"Only {share_text(report.fp16_flop_share)} of the matrix work is in {report.half_label}, and "
        f"--min-fp16-share asks for {config.min_fp16_share * 100:g} %."
    )


def _work_share(result: Flow, diagnosis: Diagnosis, half: HalfType) -> float:
    if diagnosis.work is not None:
        return work.half_share(result, diagnosis.work, half)
    if work.is_mixed(result, half):
        return work.half_share(result, work.estimate_work(result, half), half)
    return work.half_share(result, {}, half)


def _unchecked_notes(graph: Optimised) -> list[str]:
    """Nodes in a branch that no sample takes were converted on trust."""
    ranges = graph.ranges
    if ranges is None:
        return []
    idle = [step for step in graph.planner.steps if step.writes and not any(p.value in ranges for p in step.writes)]
    if not idle:
        return []
    return [f"{len(idle)} nodes, such as {walk.label(idle[0].node)!r}, got no values and are unchecked."]


def _strictness_failure(config: OptimizationConfig, result: Flow, fp32_weights: list[str]) -> str | None:
    if not is_strict(config) or not fp32_weights:
        return None
    first, *others = fp32_weights
    if first in result.inputs:
        cause = "it is also an input, whose type --half-io changes"
    else:
        cause = f"{config.half_type} cannot hold it, or its operator needs fp32"
    more = f" Nor can {len(others)} more." if others else ""
    return f"weights_precision is {config.weights_precision}, but {first!r} cannot be stored so: {cause}.{more}"
