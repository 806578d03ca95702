"""`onnx-fp16 verify`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from onnx_fp16.cli import options
from onnx_fp16.cli.results import check_report_path, conclude, is_html


def verify(
    reference: Annotated[str, Argument(metavar="REFERENCE", help="The fp32 model.")],
    candidate: Annotated[str, Argument(metavar="CANDIDATE", help="The fp16 model, from any converter.")],
    config: options.ConfigFile = None,
    samples: options.Samples = None,
    shape: options.Shapes = None,
    tolerance: options.Tolerance = None,
    provider: options.Provider = None,
    report: options.ReportFile = None,
) -> None:
    """Check that an fp16 model gives the answers of the fp32 one."""
    settings = options.build_config(
        config, shape, tolerance=tolerance, provider=provider, trace=is_html(report) or None
    )
    check_report_path(report, [reference, candidate, config, *(samples or [])])
    from onnx_fp16 import pipeline

    conclude(lambda: pipeline.verify(reference, candidate, settings, samples=samples or None), report)
