"""The two entry points: they check the arguments, run `stages.py`, and put the result in its place."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.pipeline.plans import Plans
from onnx_fp16.pipeline.source import Source, is_torch_module
from onnx_fp16.pipeline.stages import compare_graphs, convert_graph
from onnx_fp16.pipeline.workspace import checked_config, open_workspace
from onnx_fp16.plans.file import ONLY_GRAPH
from onnx_fp16.report import Report
from onnx_fp16.samples.given import SampleSource
from onnx_fp16.storage import hub
from onnx_fp16.storage.fetch import is_folder_source
from onnx_fp16.storage.reader import ModelSource
from onnx_fp16.storage.staging import check_targets, publish, staged
from onnx_fp16.storage.writer import data_path


def optimize(
    model: Any,
    output: str | os.PathLike[str],
    config: OptimizationConfig | None = None,
    *,
    samples: SampleSource | None = None,
    force: bool = False,
) -> Any:
    """Convert a model, verify it, and write it.

    `model` is an `.onnx` file, an `hf://` address, a ModelProto or a torch module; then `output` is a
    file and the result a `Report`. Or it is a folder or a Hugging Face id; then `output` is a folder
    and the result a `FolderReport`. Raises `VerificationError` if the check fails, and `InputError`
    if something given cannot be used.
    """
    config, path = checked_config(config), Path(output)
    plans = Plans(config)
    if is_folder_source(model):
        from onnx_fp16.pipeline.folder import optimize_folder

        return optimize_folder(os.fspath(model), path, plans, samples, force)
    model = _at_revision(model, config.revision)
    if is_torch_module(model):
        check_targets([path], [], force)  # Before the export, which is slow.
    source_files = plans.files_read

    def check_source(source: Source) -> None:
        source_files.extend(source.files)
        check_targets([path], source_files, force)
        plans.check_target(source_files, [path, data_path(path)])

    with open_workspace(plans.config) as workspace, staged(path.parent, path.name) as staging:
        report, plan = convert_graph(workspace, model, samples, staging / path.name, plans.saved(), check_source)
        if report.verdict != "failed" or config.keep_failed:
            check_targets([path.with_name(file.name) for file in staging.iterdir()], source_files, force)
            plans.save({ONLY_GRAPH: plan})
            publish(staging, path.parent)
            report = replace(report, output=str(path))
    return _unless_failed(report)


def verify(
    reference: ModelSource,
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
    if is_folder_source(reference) or is_folder_source(candidate):
        from onnx_fp16.pipeline.folder import verify_folder

        return verify_folder(reference, candidate, config, samples)
    with open_workspace(config) as workspace:
        return _unless_failed(compare_graphs(workspace, _at_revision(reference, config.revision), candidate, samples))


def _at_revision(model: Any, revision: str | None) -> Any:
    if revision is None:
        return model
    if not (isinstance(model, str) and model.startswith(hub.PREFIX)):
        raise InputError("--revision is for a Hugging Face id or an hf:// address, and the model is neither.")
    return hub.at_revision(model, revision)


def _unless_failed(report: Report) -> Report:
    if report.verdict == "failed":
        raise VerificationError(report)
    return report
