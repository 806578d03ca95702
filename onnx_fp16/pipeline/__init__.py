"""The two entry points: they check the arguments, run the stages, and put the result in its place."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import VerificationError
from onnx_fp16.pipeline.compare import compare_models
from onnx_fp16.pipeline.convert import convert_loaded
from onnx_fp16.pipeline.run import checked_config, start_run
from onnx_fp16.report import Report
from onnx_fp16.runtime.samples import SampleSource
from onnx_fp16.storage.reader import ModelSource, load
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
    config, target = checked_config(config), Path(output)
    if is_folder_source(model):
        from onnx_fp16.pipeline.folder import optimize_folder

        return optimize_folder(os.fspath(model), target, config, samples, force)
    with start_run(config) as run:
        if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
            from onnx_fp16.export import export_module

            check_targets([target], [], force)
            with run.stage("export"):
                model, samples = export_module(model, samples, run.scratch.folder, verify=config.verify)
        with run.stage("load"):
            source = load(model, run.scratch)
        sources = [*source.files, *_paths_among(samples)]
        check_targets([target], sources, force)
        with staged(target.parent, target.name) as staging:
            report = convert_loaded(run, source, staging / target.name, samples)
            if report.verdict != "failed" or config.keep_failed:
                check_targets([target.with_name(file.name) for file in staging.iterdir()], sources, force)
                publish(staging, target.parent)
                report = replace(report, output=str(target))
    return _unless_failed(report)


def verify(
    reference: ModelSource,
    candidate: ModelSource,
    config: OptimizationConfig | None = None,
    *,
    samples: SampleSource | None = None,
) -> Report:
    """Check that `candidate`, from any converter, gives the answers of `reference` in real fp16.

    Raises `VerificationError` if it does not.
    """
    with start_run(checked_config(config)) as run:
        return _unless_failed(compare_models(run, reference, candidate, samples))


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


def _paths_among(samples: object) -> list[Path]:
    items = samples if isinstance(samples, list | tuple) else [samples]
    return [Path(item) for item in items if isinstance(item, str | os.PathLike)]
