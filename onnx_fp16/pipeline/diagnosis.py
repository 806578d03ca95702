"""The last runs of a model: those that explain a verdict. With their results in hand, reporting runs nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from onnx_fp16.errors import RunError
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.pipeline.candidate import Candidate
from onnx_fp16.pipeline.causes import Causes
from onnx_fp16.pipeline.check import Verdict
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.planner import Planner
from onnx_fp16.samples.scenario import ONCE
from onnx_fp16.tuning.overflow import peaks_without_masks
from onnx_fp16.tuning.ranges import Range, measure_ranges
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.trace import first_bad_step, trace_errors


@dataclass(frozen=True)
class Diagnosis:
    errors: Mapping[str, float] = field(default_factory=dict)
    """The error of each value on the worst sample. Measured only for a failure, or if a trace is asked for."""
    first_bad_step: Step | None = None
    causes: Sequence[str] = ()
    """Sentences on the settings that force a failure."""
    peaks: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitude of each fp32 value, masks apart. Only if a trace is asked for."""


def diagnose(
    workspace: Workspace,
    judge: Judge | None,
    verdict: Verdict,
    planner: Planner | None,
    ranges: Mapping[str, Range] | None = None,
) -> Diagnosis:
    """`planner` has the fp32 graph whose peaks a trace shows. Its `ranges` are measured if they are not given."""
    flow, comparison = verdict.flow, verdict.comparison
    if judge is None or flow is None or comparison is None or verdict.loading.fault:
        return Diagnosis()
    exceeded = [] if judge.backend.fault or verdict.allows_misses else comparison.exceeded()
    errors, peaks = {}, {}
    with workspace.stage("verify"):
        if comparison.by_sample and (exceeded or workspace.config.trace):
            with suppress(RunError):  # A diagnosis that fails must not hide the verdict.
                errors = trace_errors(judge, flow, next(iter(comparison.scores())))
        if planner and workspace.config.trace:
            peaks = peaks_without_masks(planner, measure_ranges(judge, planner.flow) if ranges is None else ranges)

    bad_step = None
    if exceeded and exceeded[0].sample.scenario is ONCE:  # A trace shows no drift.
        bad_step = first_bad_step(flow, errors, exceeded[0].output, exceeded[0].limit, verdict.method != "simulated")
    return Diagnosis(errors, bad_step, (), peaks)


def diagnose_conversion(workspace: Workspace, judge: Judge | None, verdict: Verdict, candidate: Candidate) -> Diagnosis:
    """With a plan in hand, each cause of a failure can be tried before it is named."""
    found, comparison = (
        diagnose(workspace, judge, verdict, candidate.graph.planner, candidate.graph.ranges),
        verdict.comparison,
    )
    if judge is None or judge.backend.fault or comparison is None or comparison.fault:
        return found
    if verdict.allows_misses or not comparison.exceeded() or verdict.method != judge.backend.method:
        return found
    with workspace.stage("verify"):
        causes = Causes(workspace, judge, candidate, comparison)
        suspect = walk.label(found.first_bad_step.node) if found.first_bad_step else None
        is_once = comparison.exceeded()[0].sample.scenario is ONCE
        return replace(found, first_bad_step=causes.node(suspect) if is_once else None, causes=list(causes.settings()))
