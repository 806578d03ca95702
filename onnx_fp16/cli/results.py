"""Shows a report, and writes it wherever `--report` says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import typer

from onnx_fp16.cli.progress import showing_progress
from onnx_fp16.cli.terminal import CHECK_FAILED, print_result
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.report import FolderReport, Report
from onnx_fp16.report.text import summary

_RENDERERS = {".html": "html", ".htm": "html", ".md": "markdown", ".xml": "junit"}  # Modules of `report`.


def wants_plots(paths: Sequence[Path]) -> bool:
    return any(_RENDERERS.get(path.suffix.lower()) == "html" for path in paths)


def check_report_kinds(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in (".json", *_RENDERERS):
            raise InputError(f"--report takes a .json, .html, .md or .xml file, not {path}.")


def conclude(action: Callable[[], Report | FolderReport], paths: Sequence[Path]) -> None:
    from onnx_fp16.storage.staging import write_text

    try:
        with showing_progress():
            report = action()
    except VerificationError as error:
        report = error.report
    try:
        print_result(summary(report))
    finally:
        for path in paths:
            renderer = _RENDERERS.get(path.suffix.lower())
            write_text(
                path, import_module(f"onnx_fp16.report.{renderer}").render(report) if renderer else report.to_json()
            )
    if report.verdict == "failed":
        raise typer.Exit(CHECK_FAILED)
