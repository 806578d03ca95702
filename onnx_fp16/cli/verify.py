"""`onnx-fp16 verify`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from onnx_fp16.cli import options
from onnx_fp16.cli.paths import check_side_outputs
from onnx_fp16.cli.results import check_report_kinds, conclude, wants_plots


def verify(
    reference: Annotated[
        str,
        Argument(
            metavar="REFERENCE", help="The fp32 file, folder or Hugging Face id; or an fp16 model to judge alone."
        ),
    ],
    candidate: Annotated[
        str | None, Argument(metavar="[CANDIDATE]", help="The fp16 file or folder, from any converter.")
    ] = None,
    config: options.ConfigFile = None,
    samples: options.Samples = None,
    report: options.Reports = None,
    target: options.Target = None,
    op_library: options.OpLibraries = None,
    tolerance: options.Tolerance = None,
    min_fp16_share: options.MinShare = None,
    probes: options.Probes = None,
    provider: options.Provider = None,
    shape: options.Shapes = None,
    keep_output: options.KeepOutputs = None,
    task: options.Task = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Check that an fp16 model gives the answers of the fp32 one, or of itself widened to fp32."""
    reports = report or []
    settings = options.build_config(
        config,
        shape,
        target=target,
        op_libraries=op_library,
        tolerance=tolerance,
        min_fp16_share=min_fp16_share,
        probes=probes,
        provider=provider,
        keep_outputs=keep_output,
        task=task,
        revision=revision,
        trust_remote_code=trust_remote_code or None,
        trace=wants_plots(reports) or None,
    )
    check_report_kinds(reports)
    read = [config, *settings.op_libraries, *(samples or [])]
    source = reference if candidate else None
    check_side_outputs(reports, "--report", models=[reference, candidate], others=read, source=source)
    from onnx_fp16 import pipeline

    conclude(lambda: pipeline.verify(reference, candidate, settings, samples=samples or None), reports)
