"""Shows a report, and writes it wherever `--report` says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import typer

from onnx_fp16 import files
from onnx_fp16.cli.progress import showing_progress
from onnx_fp16.cli.terminal import CHECK_FAILED, print_result
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.report import FolderReport, Report
from onnx_fp16.report.text import summary

REPORT = "--report"

_HTML = ("html", files.text_with(rb"<footer>Made by onnx-fp16\."))
_KINDS = {
    ".json": (None, files.json_with("schema_version", "verdict")),
    ".html": _HTML,
    ".htm": _HTML,
    ".md": ("markdown", files.text_with(rb"\A## \w+16 (conversion|evaluation): ")),
    ".xml": ("junit", files.text_with(rb'<testsuites name="onnx-fp16"')),
}
"""For each suffix, the module of `report` that renders it, and how an earlier report of that kind is recognised."""


def wants_plots(paths: Sequence[Path] | None) -> bool | None:
    """None if not, so that a config file may still ask for a trace."""
    return any(_KINDS.get(path.suffix.lower()) is _HTML for path in paths or ()) or None


def reserve_reports(paths: Sequence[Path] | None) -> list[Path]:
    """The paths, each once."""
    for path in paths or ():
        if path.suffix.lower() not in _KINDS:
            raise InputError(f"--report takes a .json, .html, .md or .xml file, not {path}.")
        files.reserve(path, REPORT, _KINDS[path.suffix.lower()][1])
    return list({path.resolve(): path for path in paths or ()}.values())


def form_of(path: Path) -> str | None:
    """`html`, `markdown` or `junit`. None for JSON."""
    return _KINDS[path.suffix.lower()][0]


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
            renderer = form_of(path)
            text = import_module(f"onnx_fp16.report.{renderer}").render(report) if renderer else report.to_json()
            write_text(path, text, REPORT)
    if report.verdict == "failed":
        raise typer.Exit(CHECK_FAILED)
