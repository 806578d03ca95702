"""`onnx-fp16 optimize`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnx_fp16.cli import options
from onnx_fp16.cli.results import check_report_path, conclude, is_html

Names = list[str] | None
Switch = bool | None
_PRECISIONS = "float16|float32"


def optimize(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx file, hf://OWNER/REPO/PATH.onnx, a folder or a Hugging Face id.")
    ],
    output: Annotated[Path, Option("-o", "--output", metavar="OUT", help="A file for a file, else a folder.")],
    config: options.ConfigFile = None,
    samples: options.Samples = None,
    report: options.ReportFile = None,
    fp16: options.Fp16 = None,
    level: Annotated[
        int | None,
        Option(
            "--level", metavar="0|1|2", help="Graph optimisation: none, standard ONNX, or fused operators. [default: 1]"
        ),
    ] = None,
    tolerance: options.Tolerance = None,
    verify: Annotated[
        Switch,
        Option("--verify/--no-verify", help="Run the model to check and tune it. [default: on]", show_default=False),
    ] = None,
    repair: Annotated[
        Switch,
        Option("--repair/--no-repair", help="Move nodes to fp32 if the check fails. [default: on]", show_default=False),
    ] = None,
    probes: options.Probes = None,
    reconvert: Annotated[
        bool, Option("--reconvert", help="Widen a model that has fp16 values to fp32, and convert it anew.")
    ] = False,
    keep_failed: Annotated[bool, Option("--keep-failed", help="Write the best candidate even if it fails.")] = False,
    block_op: Annotated[
        Names, Option("--block-op", metavar="OP", help="Keep this operator in fp32. Repeatable.")
    ] = None,
    block_node: Annotated[
        Names, Option("--block-node", metavar="GLOB", help="Keep these nodes in fp32. Repeatable.")
    ] = None,
    allow_op: Annotated[
        Names, Option("--allow-op", metavar="OP", help="Force this operator to fp16. Repeatable.")
    ] = None,
    allow_node: Annotated[
        Names, Option("--allow-node", metavar="GLOB", help="Force these nodes to fp16. Repeatable.")
    ] = None,
    keep_io_types: Annotated[
        Switch,
        Option(
            "--keep-io-types/--no-keep-io-types", help="Inputs and outputs stay fp32. [default: on]", show_default=False
        ),
    ] = None,
    half_io: Annotated[
        Names, Option("--half-io", metavar="GLOB", help="Make these inputs and outputs fp16. Repeatable.")
    ] = None,
    weights_precision: Annotated[
        str | None,
        Option(
            "--weights-precision",
            metavar=_PRECISIONS,
            help="How weights are stored. float16 means all, or the run fails.",
        ),
    ] = None,
    output_dtype: Annotated[
        str | None, Option("--output-dtype", metavar=_PRECISIONS, help="The type of the float outputs.")
    ] = None,
    provider: options.Provider = None,
    converter: Annotated[
        str | None,
        Option(
            "--converter", metavar="native|onnxconverter-common", help="Whose conversion to verify. [default: native]"
        ),
    ] = None,
    task: Annotated[
        str | None, Option("--task", metavar="TASK", help="What to export a checkpoint for. Inferred if left out.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python code that comes with a checkpoint.")
    ] = False,
    shape: options.Shapes = None,
    external_data: Annotated[
        bool, Option("--external-data", help="Write weights to OUT_data at any size, not only above 2 GB.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace existing output.")] = False,
) -> None:
    """Convert a model to fp16, verify it, and write it."""
    settings = options.build_config(
        config,
        shape,
        fp16=fp16,
        optimization_level=level,
        tolerance=tolerance,
        verify=verify,
        repair=repair,
        probes=probes,
        reconvert=reconvert or None,
        keep_failed=keep_failed or None,
        op_block_list=block_op,
        node_block_list=block_node,
        op_allow_list=allow_op,
        node_allow_list=allow_node,
        keep_io_types=keep_io_types,
        half_io=half_io,
        weights_precision=weights_precision,
        output_dtype=output_dtype,
        provider=provider,
        converter=converter,
        task=task,
        trust_remote_code=trust_remote_code or None,
        external_data=external_data or None,
        trace=is_html(report) or None,
    )
    check_report_path(report, [model, output, config, *(samples or [])])
    from onnx_fp16 import pipeline
    from onnx_fp16.storage.staging import check_targets

    if config and not output.is_dir():
        check_targets([output], [config], force=True)
    conclude(lambda: pipeline.optimize(model, output, settings, samples=samples or None, force=force), report)
