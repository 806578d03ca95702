"""`onnx-fp16 verify`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from onnx_fp16.cli import options
from onnx_fp16.cli.results import check_report_path, conclude, is_html


def verify(
    reference: Annotated[str, Argument(metavar="REFERENCE", help="The fp32 model, or an fp16 one to judge alone.")],
    candidate: Annotated[
        str | None, Argument(metavar="[CANDIDATE]", help="The fp16 model, from any converter.")
    ] = None,
    config: options.ConfigFile = None,
    samples: options.Samples = None,
    shape: options.Shapes = None,
    tolerance: options.Tolerance = None,
    provider: options.Provider = None,
    probes: options.Probes = None,
    report: options.ReportFile = None,
) -> None:
    """Check that an fp16 model gives the answers of the fp32 one, or of itself widened to fp32."""
    settings = options.build_config(
        config, shape, tolerance=tolerance, provider=provider, probes=probes, trace=is_html(report) or None
    )
    check_report_path(report, [reference, candidate, config, *(samples or [])])
    from onnx_fp16 import pipeline

    conclude(lambda: pipeline.verify(reference, candidate, settings, samples=samples or None), report)
