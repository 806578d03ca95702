"""The two entry points: they check the arguments, run `stages.py`, and put the result in its place."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_fp16 import files
from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.pipeline.plans import Plans
from onnx_fp16.pipeline.stages import compare_graphs, convert_graph
from onnx_fp16.pipeline.workspace import check_settings, checked_config, open_workspace
from onnx_fp16.plans.file import ONLY_GRAPH
from onnx_fp16.report import FolderReport, Report
from onnx_fp16.samples.given import SampleSource
from onnx_fp16.storage import hub
from onnx_fp16.storage.companions import named_after
from onnx_fp16.storage.fetch import is_folder_source
from onnx_fp16.storage.reader import ModelSource
from onnx_fp16.storage.staging import OUTPUT, publish_file, reserve_all, staged


def optimize(
    model: Any,
    output: str | os.PathLike[str],
    config: OptimizationConfig | None = None,
    *,
    samples: SampleSource | None = None,
    force: bool = False,
) -> Any:
    """Convert a model, verify it, and write it.

    `model` is an `.onnx` file, an `hf://` address, a ModelProto, a torch module or an ONNXProgram; then
    `output` is a file and the result a `Report`. Or it is a folder or a Hugging Face id; then `output` is a
    folder and the result a `FolderReport`. Raises `VerificationError` if the check fails, and `InputError`
    if something given cannot be used.
    """
    path = Path(output)
    with files.register(force):
        plans = Plans(checked_config(config))
        check_settings(plans.config)
        if is_folder_source(model):
            from onnx_fp16.pipeline.folder import optimize_folder

            return _unless_failed(optimize_folder(os.fspath(model), path, plans, samples, force))
        return _unless_failed(_optimize_file(_at_revision(model, plans.config.revision), path, plans, samples))


def _optimize_file(model: Any, path: Path, plans: Plans, samples: SampleSource | None) -> Report:
    if isinstance(model, str | os.PathLike):
        files.note_read(model)
    files.reserve(path, OUTPUT)
    namesakes = {path.name + file.suffix: file for file in named_after(model)}
    for name, file in namesakes.items():
        files.note_read(file)
        files.reserve(path.with_name(name), OUTPUT)
    with open_workspace(plans.config) as workspace, staged(path.parent, path.name) as staging:
        report, plan = convert_graph(workspace, model, samples, staging / path.name, plans.saved())
        if report.verdict == "failed" and not plans.config.keep_failed:
            return report
        for name, file in namesakes.items():
            shutil.copyfile(file, staging / name)
        reserve_all(staging, path.parent, OUTPUT)  # Before anything at all is replaced.
        plans.save({ONLY_GRAPH: plan})
        publish_file(staging / path.name, path, OUTPUT)
        for name in namesakes:
            (staging / name).replace(path.with_name(name))
    notes = [f"{file.name} is named after the graph, so it was copied as {name}." for name, file in namesakes.items()]
    return replace(report, output=str(path), notes=[*report.notes, *notes])


def verify(
    reference: Any,
    candidate: ModelSource | None = None,
    config: OptimizationConfig | None = None,
    *,
    samples: SampleSource | None = None,
) -> Any:
    """Check that `candidate`, from any converter, gives the answers of `reference` in real fp16.

    An fp16 model that is given alone is judged against itself widened to fp32. If `candidate` is a folder, then
    `reference` is the folder or Hugging Face id that it was made from, and the result is a `FolderReport` in place of
    a `Report`. Raises `VerificationError` if the check fails.
    """
    config = checked_config(config)
    check_settings(config)
    if is_folder_source(reference) or is_folder_source(candidate):
        from onnx_fp16.pipeline.folder import verify_folder

        return _unless_failed(verify_folder(reference, candidate, config, samples))
    with open_workspace(config) as workspace:
        return _unless_failed(compare_graphs(workspace, _at_revision(reference, config.revision), candidate, samples))


def _at_revision(model: Any, revision: str | None) -> Any:
    if revision is None:
        return model
    if not (isinstance(model, str) and model.startswith(hub.PREFIX)):
        raise InputError("--revision is for a Hugging Face id or an hf:// address, and the model is neither.")
    return hub.at_revision(model, revision)


def _unless_failed(report: Report | FolderReport) -> Report | FolderReport:
    if report.verdict == "failed":
        raise VerificationError(report)
    return report
