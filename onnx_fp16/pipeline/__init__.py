"""The two entry points: they check the arguments, run `stages.py`, and put the result in its place."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import VerificationError
from onnx_fp16.pipeline.source import Source, is_torch_module
from onnx_fp16.pipeline.stages import compare_graphs, convert_graph
from onnx_fp16.pipeline.workspace import checked_config, open_workspace
from onnx_fp16.report import Report
from onnx_fp16.samples.given import SampleSource
from onnx_fp16.storage.reader import ModelSource
from onnx_fp16.storage.staging import check_targets, publish, staged

_MODEL_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?")
_FILE_SUFFIXES = (".onnx", ".ort", ".pb", ".pt", ".pth", ".bin", ".safetensors")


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
    if is_folder_source(model):
        from onnx_fp16.pipeline.folder import optimize_folder

        return optimize_folder(os.fspath(model), path, config, samples, force)
    if is_torch_module(model):
        check_targets([path], [], force)  # Before the export, which is slow.
    source_files: list[Path] = []

    def check_source(source: Source) -> None:
        source_files.extend(source.files)
        check_targets([path], source_files, force)

    with open_workspace(config) as workspace, staged(path.parent, path.name) as staging:
        report = convert_graph(workspace, model, samples, staging / path.name, check_source)
        if report.verdict != "failed" or config.keep_failed:
            check_targets([path.with_name(file.name) for file in staging.iterdir()], source_files, force)
            publish(staging, path.parent)
            report = replace(report, output=str(path))
    return _unless_failed(report)


def verify(
    reference: ModelSource,
    candidate: ModelSource | None = None,
    config: OptimizationConfig | None = None,
    *,
    samples: SampleSource | None = None,
) -> Report:
    """Check that `candidate`, from any converter, gives the answers of `reference` in real fp16.

    An fp16 model that is given alone is judged against itself widened to fp32. Raises `VerificationError` if the
    check fails.
    """
    with open_workspace(checked_config(config)) as workspace:
        return _unless_failed(compare_graphs(workspace, reference, candidate, samples))


def is_folder_source(model: object) -> bool:
    """Whether this is a folder, or can only be a Hugging Face id."""
    if not isinstance(model, str | os.PathLike):
        return False
    text = os.fspath(model)
    if os.path.lexists(text):
        return Path(text).is_dir()
    return isinstance(model, str) and bool(_MODEL_ID.fullmatch(text)) and not text.lower().endswith(_FILE_SUFFIXES)


def _unless_failed(report: Report) -> Report:
    if report.verdict == "failed":
        raise VerificationError(report)
    return report
