"""The stages of converting one graph, and of verifying one that is already converted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.selection import Selection
from onnx_fp16.pipeline import reporting
from onnx_fp16.pipeline.candidate import convert, verify
from onnx_fp16.pipeline.diagnosis import diagnose
from onnx_fp16.pipeline.improve import improve
from onnx_fp16.pipeline.optimised import optimise
from onnx_fp16.pipeline.source import Source, export, make_judge, widened
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.planner import Planner
from onnx_fp16.report import Report
from onnx_fp16.samples.given import SampleSource
from onnx_fp16.storage.reader import ModelSource, load
from onnx_fp16.storage.staging import move_model
from onnx_fp16.storage.writer import write
from onnx_fp16.verification.verdict import verify_file


def convert_graph(
    workspace: Workspace,
    model: Any,
    samples: SampleSource | None,
    path: Path,
    check_source: Callable[[Source], None] | None = None,
) -> Report:
    """Write the best candidate to `path`, whatever its verdict. The caller decides whether to publish it.

    `check_source` may stop the conversion, as soon as it is known which files the model consists of.
    """
    config = workspace.config
    source = export(workspace, model, samples)
    if check_source:
        check_source(source)
    judge = make_judge(workspace, source, with_probes=config.fp16) if config.verify else None
    graph = optimise(workspace, source, judge)
    candidate = convert(workspace, graph, graph.findings, path)
    candidate = verify(workspace, candidate, judge)
    candidate = improve(workspace, source, judge, candidate, path)
    diagnosis = diagnose(workspace, judge, candidate.verdict, candidate.graph.planner, candidate.graph.ranges)
    report = reporting.of_conversion(workspace, source, candidate, diagnosis)
    move_model(candidate.path, path)
    return report


def compare_graphs(
    workspace: Workspace, reference: ModelSource, candidate: ModelSource | None, samples: SampleSource | None
) -> Report:
    """Judge a model from any converter. Settings that steer a conversion play no part.

    Without a `candidate`, the reference is the candidate, and is judged against itself widened to fp32.
    """
    with workspace.stage("load"):
        loaded = load(reference, workspace.scratch)
        if candidate is not None:
            source, converted = Source(loaded, canonicalise(loaded), samples), load(candidate, workspace.scratch)
        elif wide := widened(workspace, loaded, samples):
            source, converted = wide, loaded
        else:
            label = workspace.target.half.label
            raise InputError(f"{loaded.name} has no {label} values to judge. Name the {label} model after it.")
        if converted.path is None:  # It must be seen to load from a file.
            path = workspace.scratch.folder / "candidate.onnx"
            write(converted.model, path)
            converted = replace(converted, path=path)
    judge = make_judge(workspace, source, with_probes=False)
    with workspace.stage("verify"):
        verdict = verify_file(judge, converted)
    planner = None
    if workspace.config.trace:  # It knows which values are masks.
        planner = Planner(source.canonical.model, OptimizationConfig(), Selection(), workspace.target)
    diagnosis = diagnose(workspace, judge, verdict, planner)
    return reporting.of_comparison(workspace, source, judge.reference, converted, verdict, diagnosis)
