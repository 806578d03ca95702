"""`onnx-fp16 verify`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from onnx_fp16.cli import options
from onnx_fp16.cli.results import conclude, reserve_reports, wants_plots


@options.with_settings(
    *("target", "tf32", "op_libraries", "tolerance", "max_miss_rate", "strict", "min_fp16_share", "probes", "provider"),
    *("runner", "preprocess", "shapes", "keep_outputs", "input_roles", "task", "revision", "trust_remote_code"),
)
def verify(
    flags: options.Flags,
    reference: Annotated[
        str,
        Argument(
            metavar="REFERENCE", help="The fp32 file, folder or Hugging Face id; or an fp16 model to judge alone."
        ),
    ],
    candidate: Annotated[
        str | None, Argument(metavar="[CANDIDATE]", help="The fp16 file or folder, from any converter.")
    ] = None,
    samples: options.Samples = None,
    report: options.Reports = None,
    force: options.Force = False,
) -> None:
    """Check that an fp16 model gives the answers of the fp32 one, or of itself widened to fp32."""
    settings = options.build_config(flags, trace=wants_plots(report))
    reports = reserve_reports(report)
    from onnx_fp16 import pipeline

    conclude(lambda: pipeline.verify(reference, candidate, settings, samples=samples or None), reports)
