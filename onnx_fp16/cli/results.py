"""Shows a report, and writes it where `--report` says."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import typer

from onnx_fp16.cli.terminal import CHECK_FAILED, print_result, showing_progress
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.report import FolderReport, Report
from onnx_fp16.report.text import summary


def is_html(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".html", ".htm")


def check_report_path(path: Path | None, others: Iterable[str | Path | None]) -> None:
    """Before the work, and not after it."""
    if path is None:
        return
    if path.suffix.lower() != ".json" and not is_html(path):
        raise InputError(f"--report takes a .json or .html file, not {path}.")
    if path.is_dir():
        raise InputError(f"--report: {path} is a folder.")
    for other in filter(None, others):
        same = path.exists() and Path(other).exists() and path.samefile(other)
        if same or os.path.realpath(path) == os.path.realpath(other):
            raise InputError(f"--report: {path} is also an input or the output of this command.")


def conclude(action: Callable[[], Report | FolderReport], path: Path | None) -> None:
    from onnx_fp16.storage.staging import write_text

    try:
        with showing_progress():
            report = action()
    except VerificationError as error:
        report = error.report
    print_result(summary(report))
    if path and is_html(path):
        from onnx_fp16.report.html import render

        write_text(path, render(report))
    elif path:
        write_text(path, report.to_json())
    if report.verdict == "failed":
        raise typer.Exit(CHECK_FAILED)
