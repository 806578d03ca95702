"""`onnx-fp16 optimize`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from onnx_fp16.cli import options
from onnx_fp16.cli.results import conclude, reserve_reports, wants_plots


@options.with_settings(*options.ALL_SETTINGS)
def optimize(
    flags: options.Flags,
    model: options.Model,
    output: Annotated[Path, Option("-o", "--output", metavar="OUT", help="A file for a file, else a folder.")],
    samples: options.Samples = None,
    report: options.Reports = None,
    force: options.Force = False,
) -> None:
    """Convert a model to fp16, verify it, and write it."""
    settings = options.build_config(flags, trace=wants_plots(report))
    reports = reserve_reports(report)
    from onnx_fp16 import pipeline

    conclude(lambda: pipeline.optimize(model, output, settings, samples=samples or None, force=force), reports)
