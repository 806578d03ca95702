"""The stages of converting one graph, and of verifying one that is already converted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import GpuError, InputError, warn
from onnx_fp16.graph.selection import Selection
from onnx_fp16.pipeline import reporting
from onnx_fp16.pipeline.candidate import Candidate, convert, discard_all, verify
from onnx_fp16.pipeline.deployment import check_deployment
from onnx_fp16.pipeline.diagnosis import diagnose
from onnx_fp16.pipeline.improve import improve
from onnx_fp16.pipeline.optimised import optimise
from onnx_fp16.pipeline.replay import record, replay
from onnx_fp16.pipeline.source import Source, as_it_is, export, make_judge, prepared, widened
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.plans.file import GraphPlan
from onnx_fp16.precision.census import half_type_of
from onnx_fp16.precision.planner import Planner
from onnx_fp16.report import Report
from onnx_fp16.samples.given import SampleSource
from onnx_fp16.storage.reader import Loaded, ModelSource, load
from onnx_fp16.storage.staging import move_model
from onnx_fp16.storage.tensors import is_text
from onnx_fp16.storage.writer import write
from onnx_fp16.tuning.deadline import Deadline
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.verdict import verify_file

_Result = TypeVar("_Result")


class Converted(NamedTuple):
    report: Report
    plan: GraphPlan | None
    """Recorded only if the settings ask for a plan to be saved."""


def convert_graph(
    workspace: Workspace,
    model: Any,
    samples: SampleSource | None,
    path: Path,
    saved: GraphPlan | None = None,
    check_source: Callable[[Source], None] | None = None,
) -> Converted:
    """Write the best candidate to `path`, whatever its verdict. The caller decides whether to publish it.

    With a `saved` plan, that is the only candidate. `check_source` may stop the conversion, as soon as it is known
    which files the model consists of.
    """
    if workspace.config.verify and not is_text(str(path.resolve())):
        raise InputError("The output's path has bytes that are not UTF-8, so the file cannot be read back. Rename it.")
    source = export(workspace, model, samples)
    if check_source:
        check_source(source)

    def attempt(workspace: Workspace) -> Converted:
        discard_all(path)
        judge, candidate = _best_candidate(workspace, source, saved, path)
        diagnosis = diagnose(workspace, judge, candidate.verdict, candidate.graph.planner, candidate.graph.ranges)
        deployment = check_deployment(workspace, source, judge, candidate.verdict)
        report = reporting.of_conversion(workspace, source, candidate, diagnosis, deployment)
        move_model(candidate.path, path)
        return Converted(report, record(source, candidate) if workspace.config.save_plan else None)

    return _run(workspace, [source.loaded], attempt)


def _best_candidate(
    workspace: Workspace, source: Source, saved: GraphPlan | None, like: Path
) -> tuple[Judge | None, Candidate]:
    config = workspace.config
    planned = replay(workspace, source, saved, like) if saved else None
    judge = make_judge(workspace, source, with_probes=config.fp16) if config.verify else None
    if planned:
        return judge, verify(workspace, planned, judge)

    first_judge = judge
    if judge and workspace.target.searches_in_simulation and judge.backend.method != "simulated":
        first_judge = judge.in_simulation()
    deadline = Deadline(config.time_limit)
    graph = optimise(workspace, source, first_judge)
    candidate = convert(workspace, graph, graph.findings, like)
    candidate = verify(workspace, candidate, first_judge, will_be_repaired=config.repair and config.fp16)
    candidate = improve(workspace, source, first_judge, candidate, like, deadline)
    if first_judge is not judge:
        candidate = verify(workspace, candidate, judge)
        if candidate.fails:
            candidate = improve(workspace, source, judge, candidate, like, deadline)
    return judge, candidate


def compare_graphs(
    workspace: Workspace, reference: ModelSource, candidate: ModelSource | None, samples: SampleSource | None
) -> Report:
    """Judge a model from any converter. Settings that steer a conversion play no part.

    Without a `candidate`, the reference is the candidate, and is judged against itself widened to fp32.
    """
    with workspace.stage("load"):
        loaded = load(reference, workspace.scratch)
        converted = loaded if candidate is None else load(candidate, workspace.scratch)
        workspace = workspace.for_half_type(half_type_of(converted.model))
        source = widened(workspace, loaded) if candidate is None else as_it_is(loaded)
        if source is None:
            label = workspace.target.half.label
            raise InputError(f"{loaded.name} has no {label} values to judge. Name the {label} model after it.")
        source = prepared(workspace, source, samples)
        if cause := workspace.target.refusal(converted.model):
            raise InputError(f"{workspace.target.label} cannot take {converted.name}: {cause}.")
        if converted.path is None:  # It must be seen to load from a file.
            path = workspace.scratch.folder / "candidate.onnx"
            write(converted.model, path)
            converted = replace(converted, path=path)

    def attempt(workspace: Workspace) -> Report:
        judge = make_judge(workspace, source, with_probes=False)
        with workspace.stage("verify"):
            verdict = verify_file(judge, converted)
        planner = None
        if workspace.config.trace:  # It knows which values are masks.
            planner = Planner(source.canonical.model, OptimizationConfig(), Selection(), workspace.target)
        diagnosis = diagnose(workspace, judge, verdict, planner)
        deployment = check_deployment(workspace, source, judge, verdict)
        return reporting.of_comparison(workspace, source, judge.reference, converted, verdict, diagnosis, deployment)

    return _run(workspace, [loaded, converted], attempt)


def _run(workspace: Workspace, files: Sequence[Loaded], attempt: Callable[[Workspace], _Result]) -> _Result:
    """If a GPU that the user did not insist on proves unable, start again without it."""
    try:
        return attempt(workspace)
    except GpuError as error:
        if workspace.config.provider != "auto":
            raise
        warn(f"The GPU was not used, so {workspace.target.half.label} is simulated. {error.cause}.")
        return attempt(replace(workspace, config=replace(workspace.config, provider="simulated")))
    finally:
        for file in files:  # A change is also the real cause of whatever else went wrong.
            file.check_unchanged()
