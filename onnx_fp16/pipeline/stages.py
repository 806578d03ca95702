"""The stages of converting one graph, and of verifying one that is already converted.

prepare → evidence → search → write → check → report
                       ↑_______________|   a bounded number of times
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.graph.selection import Selection
from onnx_fp16.pipeline import reporting
from onnx_fp16.pipeline.candidate import Candidate, apply
from onnx_fp16.pipeline.check import Verdict, check, check_again
from onnx_fp16.pipeline.diagnosis import diagnose, diagnose_conversion
from onnx_fp16.pipeline.replay import record, replay
from onnx_fp16.pipeline.search import Search
from onnx_fp16.pipeline.source import as_it_is, export, make_judge, prepared, quantisation_of, quantised, widened
from onnx_fp16.pipeline.torch_sources import as_onnx, is_torch_module
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.plans.file import GraphPlan
from onnx_fp16.precision.census import half_type_of
from onnx_fp16.precision.planner import Planner
from onnx_fp16.report import Report
from onnx_fp16.runtime.backends import Backend, on_best_backend
from onnx_fp16.runtime.executor import start_worker
from onnx_fp16.runtime.external import ExternalRunner
from onnx_fp16.samples.given import SampleSource
from onnx_fp16.storage.reader import Loaded, ModelSource, load
from onnx_fp16.storage.tensors import is_text
from onnx_fp16.storage.writer import write
from onnx_fp16.verification.judge import Judge

_MOST_RETURNS = 2
"""How often a check sends the search back to work: once for what the rules missed, and once for what it cannot see.

Each stage of the rows that are held out may send it back once more.
"""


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
    unquantised: Path | None = None,
) -> Converted:
    """Write the best candidate to `path`, whatever its verdict. The caller decides whether to publish it.

    With a `saved` plan, that is the only candidate. `unquantised` is the file that a 4-bit model was made from.
    """
    config = workspace.config
    if not is_text(str(path.resolve())):
        raise InputError("The output's path has bytes that are not UTF-8, so the file cannot be read back. Rename it.")
    if config.verify:
        start_worker()
    source = export(workspace, model, samples)
    if unquantised:
        source = replace(source, unquantised=as_it_is(load(unquantised, workspace.scratch)).canonical.model)
    planned = replay(workspace, source, saved) if saved else None

    def convert(backend: Backend | None) -> Converted:
        judge = make_judge(workspace, source, backend.for_first_check) if backend else None
        search = Search(workspace, source, judge)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            returns = 0 if planned or not judge else _MOST_RETURNS + len(judge.evidence.holdout.stages)
            like = Path(folder, path.name)
            candidate, verdict = _search_and_check(workspace, judge, search, planned or search.first(), returns, like)
            if backend and judge:
                safer = () if planned else search.safer(candidate)
                candidate, verdict = _on_real_runtimes(workspace, judge, backend, candidate, verdict, safer, like)
            diagnosis = diagnose_conversion(workspace, judge, verdict, candidate)
            report = reporting.of_conversion(workspace, source, candidate, verdict, diagnosis)
            for file in verdict.file.files:
                file.replace(path.with_name(file.name))
        notes, four_bits = [*search.notes(candidate), *report.notes], quantisation_of(workspace, source, judge)
        report = replace(report, repair_runs=search.runs, notes=notes, quantisation=four_bits)
        return Converted(report, record(source, candidate, config) if config.save_plan else None)

    with _unchanged(source.loaded):
        return on_best_backend(config, workspace.target, workspace.scratch, convert) if config.verify else convert(None)


def _search_and_check(
    workspace: Workspace, judge: Judge | None, search: Search, candidate: Candidate, returns: int, like: Path
) -> tuple[Candidate, Verdict]:
    """Each candidate's file gets the name of `like`, in a folder of its own beside that."""
    verdict = _write_and_check(workspace, judge, candidate, like)
    for _ in range(returns):
        assert judge and verdict.comparison
        better, stage = search.improve(candidate, verdict.comparison), verdict.first_stage_with_misses
        # Until the search is done with its own rows, nothing may depend on what the others have shown.
        is_right = verdict.comparison.is_right_where_seen
        if not better and stage is not None and is_right:
            judge = judge.with_evidence(replace(judge.evidence, holdout=judge.evidence.holdout.opened(stage + 1)))
            better, is_right = search.with_more_rows(judge, candidate, verdict.comparison), False
        if not better:
            break
        if not is_right and verdict.file.path:
            shutil.rmtree(verdict.file.path.parent)  # Before the next is written, so that only one takes disk space.
        latest = _write_and_check(workspace, judge, better, like)
        if is_right and not (latest.comparison and latest.comparison.is_right_where_seen):
            candidate = replace(candidate, comparison=verdict.comparison)  # It stays, and needs no more search.
        else:
            candidate, verdict = better, latest
    return candidate, verdict


def _on_real_runtimes(
    workspace: Workspace,
    judge: Judge,
    backend: Backend,
    candidate: Candidate,
    simulated: Verdict,
    safer: Iterable[Candidate],
    like: Path,
) -> tuple[Candidate, Verdict]:
    """If a real runtime fails what the simulation passes, each of the `safer` candidates is tried once."""
    runtimes = _real_runtimes(workspace, backend)
    if not runtimes or simulated.comparison is None:
        return candidate, simulated
    judge = judge.with_evidence(simulated.comparison.evidence)
    first = _checked_on(workspace, judge, runtimes, simulated)
    if simulated.failures or not first.failures:
        return candidate, first
    tried, failed = 0, first
    for other in safer:
        if failed.comparison and failed.comparison.is_right_where_seen:  # Rows that were held out now choose the plan.
            holdout = judge.evidence.holdout
            judge = judge.with_evidence(replace(judge.evidence, holdout=holdout.opened(len(holdout.stages))))
        verdict = _write_and_check(workspace, judge, other, like)
        if not verdict.failures:
            tried, failed = tried + 1, _checked_on(workspace, judge, runtimes, verdict)
            if not failed.failures:
                note = f"{first.failures[0]} {first.failures[-1]} So this is a safer plan, which passes on both."
                return other, replace(failed, notes=[note])
        assert verdict.file.path
        shutil.rmtree(verdict.file.path.parent)
    more = [f"So it does for each of the {tried} safer plans that were tried."] if tried > 1 else []
    return candidate, replace(first, failures=[*first.failures, *more])


def _real_runtimes(workspace: Workspace, backend: Backend) -> list[Backend | ExternalRunner]:
    """Those that have the last word, after the simulation."""
    provider = [] if backend.for_first_check is backend else [backend]
    runner = ExternalRunner.of(workspace.config.runner) if workspace.config.runner else backend.last_runner()
    return [*provider, *filter(None, [runner])]


def _checked_on(
    workspace: Workspace, judge: Judge, runtimes: Iterable[Backend | ExternalRunner], verdict: Verdict
) -> Verdict:
    with workspace.stage("verify"):
        for runtime in runtimes:
            verdict = check_again(verdict, workspace.config, judge, runtime)
            if verdict.failures:
                break
    return verdict


def _write_and_check(workspace: Workspace, judge: Judge | None, candidate: Candidate, like: Path) -> Verdict:
    with workspace.stage("convert"):
        model = apply(workspace, candidate.graph.planner.flow.model, candidate.plan)
        workspace.target.finish(model)
    with workspace.stage("write"):
        path = Path(tempfile.mkdtemp(dir=like.parent), like.name)
        write(model, path, workspace.config.external_data)
    with workspace.stage("verify" if judge else "report"):
        return check(load(path, workspace.scratch), workspace.config, workspace.target.half, judge)


def compare_graphs(
    workspace: Workspace, reference: Any, candidate: ModelSource | None, samples: SampleSource | None
) -> Report:
    """Judge a model from any converter. Settings that steer a conversion play no part.

    Without a `candidate`, the reference is the candidate, and is judged against itself widened to fp32.
    """
    if candidate is None and is_torch_module(reference):
        raise InputError("A torch module is only the reference. Name the fp16 file after it.")
    start_worker()
    with workspace.stage("load"):
        given = None if candidate is None else load(candidate, workspace.scratch)
    reference, samples = as_onnx(workspace, reference, samples, given.model if given else None)
    with workspace.stage("load"):
        loaded = reference if isinstance(reference, Loaded) else load(reference, workspace.scratch)
        converted = given or loaded
        workspace = workspace.for_half_type(half_type_of(converted.model))
        source = widened(workspace, loaded) if candidate is None else as_it_is(loaded)
        if source is None:
            label = workspace.target.half.label
            raise InputError(f"{loaded.name} has no {label} values to judge. Name the {label} model after it.")
        source = quantised(workspace, prepared(workspace, source, samples))
        if cause := workspace.target.refusal(converted.model):
            raise InputError(f"{workspace.target.label} cannot take {converted.name}: {cause}.")
        if converted.path is None:  # It must be seen to load from a file.
            path = workspace.scratch.folder / "candidate.onnx"
            write(converted.model, path)
            converted = replace(converted, path=path)

    workspace = replace(workspace, config=replace(workspace.config, weights_precision=None))

    def compare(backend: Backend) -> Report:
        judge = make_judge(workspace, source, backend.for_first_check, converted.model)
        with workspace.stage("verify"):
            verdict = check(converted, workspace.config, workspace.target.half, judge)
        verdict = _checked_on(workspace, judge, _real_runtimes(workspace, backend), verdict)
        planner = None
        if workspace.config.trace:  # It knows which values are masks.
            planner = Planner(source.canonical.model, OptimizationConfig(), Selection(), workspace.target)
        diagnosis = diagnose(workspace, judge, verdict, planner)
        report = reporting.of_comparison(workspace, source, judge.reference, verdict, diagnosis)
        return replace(report, quantisation=quantisation_of(workspace, source, judge))

    with _unchanged(loaded, converted):
        return on_best_backend(workspace.config, workspace.target, workspace.scratch, compare)


@contextmanager
def _unchanged(*models: Loaded) -> Iterator[None]:
    try:
        yield
    finally:
        for model in models:  # A change is also the real cause of whatever else went wrong.
            model.check_unchanged()
