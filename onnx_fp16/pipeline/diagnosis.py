"""The last runs of a model: those that explain a verdict. With their results in hand, reporting runs nothing."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from onnx_fp16.errors import RunError
from onnx_fp16.graph.flow import Step
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.planner import Planner
from onnx_fp16.precision.work import is_mixed
from onnx_fp16.samples.scenario import ONCE
from onnx_fp16.tuning.overflow import peaks_without_masks
from onnx_fp16.tuning.ranges import Range, measure_ranges
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.trace import first_bad_step, trace_errors
from onnx_fp16.verification.verdict import Verdict
from onnx_fp16.verification.workload import measure_work


@dataclass(frozen=True)
class Diagnosis:
    work: Mapping[str, float] | None = None
    """Multiply-adds by step. Measured only if some of the matrix work is in each precision."""
    errors: Mapping[str, float] = field(default_factory=dict)
    """The error of each value on the worst sample. Measured only for a failure, or if a trace is asked for."""
    first_bad_step: Step | None = None
    peaks: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitude of each fp32 value, masks apart. Only if a trace is asked for."""


def diagnose(
    workspace: Workspace,
    judge: Judge | None,
    verdict: Verdict | None,
    planner: Planner | None,
    ranges: Mapping[str, Range] | None = None,
) -> Diagnosis:
    """`planner` has the fp32 graph whose peaks a trace shows. Its `ranges` are measured if they are not given."""
    if judge is None or verdict is None or verdict.flow is None:
        return Diagnosis()
    flow, outcome = verdict.flow, verdict.outcome
    is_wrong = verdict.is_models_failure and not outcome.fault
    work, errors, peaks = None, {}, {}
    with workspace.stage("verify"):
        if is_mixed(flow, workspace.target.half):
            with suppress(RunError):  # A diagnosis that fails must not hide the verdict.
                work = measure_work(judge, flow)
        if outcome.by_sample and (is_wrong or workspace.config.trace):
            worst_sample = next(iter(outcome.scores()))
            with suppress(RunError):
                errors = trace_errors(judge, flow, worst_sample)
        if planner and workspace.config.trace:
            peaks = peaks_without_masks(planner, measure_ranges(judge, planner.flow) if ranges is None else ranges)

    bad_step = None
    if is_wrong:
        worst = outcome.exceeded(binding=True)[0]
        if worst.sample is None or worst.sample.scenario is ONCE:  # A trace shows one run, and so no drift.
            bad_step = first_bad_step(flow, errors, worst.output, worst.limit, judge.backend.method != "simulated")
    return Diagnosis(work, errors, bad_step, peaks)
