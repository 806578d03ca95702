"""A checkpoint, or a folder of ONNX graphs, to a folder of converted graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, VerificationError, collect_warnings
from onnx_fp16.export import layout
from onnx_fp16.export.work_list import Job, work_list
from onnx_fp16.pipeline.stages import convert_graph
from onnx_fp16.pipeline.workspace import open_workspace
from onnx_fp16.progress import Stopwatch
from onnx_fp16.report import FolderReport, Report
from onnx_fp16.samples.given import listed
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.storage.staging import check_targets, publish, staged


def optimize_folder(source: str, out: Path, config: OptimizationConfig, samples: Any, force: bool) -> FolderReport:
    """Export `source` if it is a checkpoint, convert each graph, and write the folder `out`."""
    _check_out(out, Path(source).expanduser(), force)
    given = None if samples is None else listed(samples)
    stopwatch = Stopwatch()
    with scratch_space() as scratch, staged(out, "onnx") as staging:
        with collect_warnings() as warnings:
            with stopwatch("fetch"):
                folder = ModelFolder.open(source)
            with stopwatch("export"):
                jobs = work_list(folder, config, given, scratch.folder)
            layout.warn_of_leftovers(out, folder, [job.name for job in jobs])
        reports = {job.name: _convert(job, staging, warnings) for job in jobs}
        # Stages that the graphs share are counted once.
        first = jobs[0].name
        reports[first] = replace(reports[first], seconds=stopwatch.seconds | reports[first].seconds)
        written = FolderReport(reports).verdict != "failed" or config.keep_failed
        if written:
            layout.write_companions(folder, staging, list(reports), config)
            _publish(staging, out, folder)
    result = FolderReport({n: replace(r, output=str(out / n) if written else None) for n, r in reports.items()})
    if result.verdict == "failed":
        raise VerificationError(result)
    return result


def _check_out(out: Path, source: Path, force: bool) -> None:
    if out.suffix.lower() == ".onnx" or (out.exists() and not out.is_dir()):
        raise InputError(f"A model folder or a Hugging Face id converts to a folder, but {out} names a file.")
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{out} is in the source folder, which is never changed. Choose a folder outside it.")
    if not force and any(out.glob("[!.]*")):
        raise InputError(f"{out} already exists. Use --force (force=True) to replace the files that this writes.")


def _convert(job: Job, staging: Path, warnings: Sequence[str]) -> Report:
    path = staging / job.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_workspace(job.config) as workspace:
        report = convert_graph(workspace, job.path, job.feeds or None, path)
    return replace(
        report,
        source=job.label,
        samples="synthetic" if job.synthetic and report.samples else report.samples,
        notes=[*job.notes, *report.notes],
        warnings=[*warnings, *report.warnings],
    )


def _publish(staging: Path, out: Path, folder: ModelFolder) -> None:
    targets = [out / path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    for target in targets:
        if target.parent.resolve().is_relative_to(folder.path.resolve()):
            raise InputError(f"{target} is in the source folder, which is never changed. Choose another output.")
    check_targets(targets, (), force=True)
    publish(staging, out)
