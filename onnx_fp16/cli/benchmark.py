"""`onnx-fp16 benchmark`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from onnx_fp16.cli import options
from onnx_fp16.cli.progress import showing_progress
from onnx_fp16.cli.terminal import print_result


@options.with_settings("shapes", "preprocess", "input_roles", "op_libraries", "trust_remote_code")
def benchmark(
    flags: options.Flags,
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Speed-ups are against the first.")],
    samples: options.Samples = None,
    provider: Annotated[
        str | None, Option("--provider", metavar="cuda|cpu", help="Where to run.", show_default="CUDA if it works")
    ] = None,
) -> None:
    """Time models on the same inputs, and list the nodes that CUDA leaves to the CPU."""
    settings = options.build_config(flags)
    from onnx_fp16.pipeline.benchmark import benchmark_models
    from onnx_fp16.report.latency import latency_summary

    with showing_progress():
        result = benchmark_models(models, settings, samples or None, provider)
    print_result(latency_summary(result))
