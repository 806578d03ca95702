"""Gathers what the stages found into a report. It runs no model, and decides nothing."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from onnx_fp16.config import as_data, tolerance_of
from onnx_fp16.errors import warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.pipeline import per_node, provenance
from onnx_fp16.pipeline.candidate import Candidate
from onnx_fp16.pipeline.check import Contents, Verdict
from onnx_fp16.pipeline.diagnosis import Diagnosis
from onnx_fp16.pipeline.missing_kernels import missing_kernel_notes
from onnx_fp16.pipeline.optimised import Optimised
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision import census
from onnx_fp16.report import Declined, KeptNode, Report
from onnx_fp16.storage import hub
from onnx_fp16.verification import wording
from onnx_fp16.verification.evidence import Evidence
from onnx_fp16.verification.holdout import count_rows


def of_conversion(
    workspace: Workspace, source: Source, candidate: Candidate, verdict: Verdict, diagnosis: Diagnosis
) -> Report:
    config, graph, plan, result = workspace.config, candidate.graph, candidate.plan, verdict.flow
    facts = graph.planner.facts
    with workspace.stage("report"):
        if config.fp16 and facts.has_nothing_to_gain:
            warn(
                f"There is nothing to gain from {facts.half.label}: every product of this model computes in integers, "
                "and few of its weights are floats. Ship it as it is, or convert the model that it was quantised from."
            )
        elif config.fp16 and result:
            _warn_of_small_shares(workspace, verdict.contents)
        report = _of_verdict(workspace, source, verdict, diagnosis)
        notes = [*graph.notes, *report.notes]
        if config.fp16 and result:
            notes += filter(None, [census.why_attributes_stay(verdict.contents.weights)])
            notes += missing_kernel_notes(result, workspace.target, verdict.contents.measured_work)
        return replace(
            report,
            kept_fp32=list(per_node.kept_nodes(facts, plan)) if config.fp16 else [],
            layers=list(per_node.planned_layers(facts, plan, diagnosis)) if config.trace and report.outputs else [],
            casts_added=census.casts_added(facts.flow, result) if result else 0,
            rescaled=list(per_node.rescaled_nodes(facts.flow, plan)),
            split_products=[walk.label(step.node) for step in graph.planner.steps if step.key in plan.split_products],
            partial_sums={walk.label(facts.flow.producer[key].node): count for key, count in plan.partial_sums.items()},
            optimizations=graph.changes_by_pass,
            fusions=graph.fusions,
            declined=[Declined(kind, node, reason) for node, (kind, reason) in graph.declined.items()],
            notes=[*notes, *_unchecked_notes(graph)],
        )


def of_comparison(
    workspace: Workspace, source: Source, reference: Flow, verdict: Verdict, diagnosis: Diagnosis
) -> Report:
    result, half = verdict.flow, workspace.target.half
    with workspace.stage("report"):
        report = replace(_of_verdict(workspace, source, verdict, diagnosis), output=verdict.file.name)
        if result is None:
            return report
        reason = "fp32 in the candidate"
        in_fp32 = [step.node for step in result.steps if step.writes and step.op != "Cast"]
        has_trace = workspace.config.trace and report.outputs
        return replace(
            report,
            layers=list(per_node.matched_layers(reference, result, half, diagnosis)) if has_trace else [],
            casts_added=census.casts_added(reference, result),
            kept_fp32=[KeptNode(walk.label(node), node.op_type, reason, reason) for node in in_fp32],
        )


def _of_verdict(workspace: Workspace, source: Source, verdict: Verdict, diagnosis: Diagnosis) -> Report:
    contents, comparison, backend = verdict.contents, verdict.comparison, verdict.backend
    versions = provenance.versions()
    report = Report(
        verdict=verdict.word,
        failures=verdict.failures,
        source=source.loaded.name,
        target=workspace.target.name,
        half_type=workspace.target.half.name,
        revision=hub.revision_of(source.loaded.path),
        versions=versions,
        config=as_data(workspace.config),
        tolerance=tolerance_of(workspace.config),
        fp16_weight_share=contents.stored_share,
        widened_weight_share=contents.widened_share,
        fp16_flop_share=contents.work_share,
        is_flop_share_estimated=contents.is_work_estimated,
        quantised_flop_share=contents.quantised_work_share,
        split_flop_share=contents.split_work_share,
        casts_added=0,
        runtime={"version": None, "device": None},
        bytes_before=source.loaded.size,
        bytes_after=verdict.file.size,
        loaded_weight_bytes=contents.loaded_bytes,
        serving=workspace.target.serving(verdict.file.model, provenance.of_onnxruntime(versions)),
        fp32_weights=contents.fp32_weights,
        notes=list(source.notes),
        warnings=workspace.warnings,
        seconds=workspace.stage.seconds,
    )
    if backend is None or comparison is None:
        return report

    for line in wording.beyond_the_samples(comparison) if comparison.score <= 1 or verdict.allows_misses else ():
        warn(line)
    notes = [*report.notes, *comparison.evidence.notes, *filter(None, [verdict.loading.note]), *verdict.notes]
    if verdict.tf32_warning and not workspace.config.tf32:  # The user has said so.
        notes.append(verdict.tf32_warning)
    elif verdict.tf32_warning:
        warn(verdict.tf32_warning)
    bad = diagnosis.first_bad_step.node if diagnosis.first_bad_step else None
    failures = [*verdict.failures, *diagnosis.causes]
    if bad:  # It follows the outputs that fail, and comes before the advice on the tolerance.
        blame = f"The first node that goes wrong is {walk.label(bad)!r} ({bad.op_type})."
        failures.insert(len(wording.beyond_tolerance(comparison)) - 1, blame)
    row_scores, worst_rows = wording.rows(comparison)
    return replace(
        report,
        failures=failures,
        first_bad_node=walk.label(bad) if bad else None,
        method=verdict.method,
        runtime={"version": backend.version, "device": backend.device},
        samples=comparison.evidence.origin,
        sample_count=len(comparison.evidence.samples),
        rows=count_rows(comparison.evidence.samples),
        unseen=verdict.unseen,
        row_scores=row_scores,
        worst_rows=worst_rows,
        dropped=[*wording.dropped(comparison), *verdict.dropped],
        error=max((found.relative_l2 for found in wording.judged(comparison)), default=math.nan),
        outputs=wording.outputs(comparison, verdict.allows_misses),
        excused=wording.excused(comparison),
        stepwise=comparison.stepwise,
        spans=wording.checked_spans(comparison, verdict.allows_misses),
        probes=wording.probes(comparison),
        cpu_nodes=comparison.cpu_nodes,
        needs_tf32_off=verdict.tf32_warning is not None,
        engine=None if verdict.failures else verdict.loading.engine,
        notes=notes,
        sha256=_digests(source, comparison.evidence, verdict),
    )


def _warn_of_small_shares(workspace: Workspace, contents: Contents) -> None:
    label, loaded_share = workspace.target.half.label, contents.stored_share - contents.widened_share
    expects_half_weights = bool(contents.weights) and workspace.config.weights_precision != "float32"
    shortfalls = []
    if contents.work_share < 0.5:
        shortfalls.append(f"speed, with {contents.work_share:.0%} of its matrix work in {label}")
    if expects_half_weights and loaded_share < 0.5 and contents.quantised_work_share < 0.5:
        gain = "size" if contents.stored_share < 0.5 else "memory"
        shortfalls.append(f"{gain}, with {loaded_share:.0%} of its weights in {label} once it is loaded")
    if shortfalls:
        warn(f"Under half of the model ends in {label}. It will gain little in {', or in '.join(shortfalls)}.")


def _digests(source: Source, evidence: Evidence, verdict: Verdict) -> dict[str, dict[str, str]]:
    sample_files = [path for path in source.sample_files if path.is_file()]
    feeds = [(sample.name, sample.feed) for sample in evidence.samples]
    with ThreadPoolExecutor() as threads:
        of_source, of_output, of_samples = threads.map(
            provenance.digests_of_files, (sorted(source.loaded.files), sorted(verdict.file.files), sample_files)
        )
    return {"source": of_source, "output": of_output, "samples": of_samples or provenance.digests_of_feeds(feeds)}


def _unchecked_notes(graph: Optimised) -> list[str]:
    """Nodes in a branch that no sample takes were converted on trust."""
    idle = graph.idle_steps
    if not idle:
        return []
    return [f"{len(idle)} nodes, such as {walk.label(idle[0].node)!r}, got no values and are unchecked."]
