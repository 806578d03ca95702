"""`onnx-fp16 optimize`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnx_fp16.cli import options
from onnx_fp16.cli.paths import belongs_to, check_side_outputs
from onnx_fp16.cli.results import check_report_kinds, conclude, wants_plots
from onnx_fp16.errors import InputError

Names = list[str] | None
Switch = bool | None
_PRECISIONS = "float16|bfloat16|float32"


def optimize(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx file, hf://OWNER/REPO/PATH.onnx, a folder or a Hugging Face id.")
    ],
    output: Annotated[Path, Option("-o", "--output", metavar="OUT", help="A file for a file, else a folder.")],
    config: options.ConfigFile = None,
    samples: options.Samples = None,
    report: options.Reports = None,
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
    target: options.Target = None,
    half_type: Annotated[
        str | None, Option("--half-type", metavar="float16|bfloat16", help="The 16-bit type. [default: float16]")
    ] = None,
    opset: Annotated[
        int | None, Option("--opset", metavar="N", help="Export at this opset, or raise a file to it.")
    ] = None,
    op_library: options.OpLibraries = None,
    keep_output: options.KeepOutputs = None,
    min_fp16_share: options.MinShare = None,
    time_limit: Annotated[
        float | None, Option("--time-limit", metavar="SECONDS", help="End the search with the best candidate so far.")
    ] = None,
    save_plan: Annotated[
        Path | None, Option("--save-plan", metavar="FILE", help="Write every decision to this JSON file.")
    ] = None,
    plan: Annotated[Path | None, Option("--plan", metavar="FILE", help="Apply a saved plan, with no search.")] = None,
    task: options.Task = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    shape: options.Shapes = None,
    external_data: Annotated[
        bool, Option("--external-data", help="Write weights to OUT_data at any size, not only above 2 GB.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace existing output.")] = False,
) -> None:
    """Convert a model to fp16, verify it, and write it."""
    reports = report or []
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
        target=target,
        half_type=half_type,
        opset=opset,
        op_libraries=op_library,
        keep_outputs=keep_output,
        min_fp16_share=min_fp16_share,
        time_limit=time_limit,
        save_plan=save_plan,
        plan=plan,
        revision=revision,
        trace=wants_plots(reports) or None,
    )
    check_report_kinds(reports)
    read = [config, settings.plan, *settings.op_libraries, *(samples or [])]
    check_side_outputs(reports, "--report", models=[model, output], others=[*read, settings.save_plan], source=model)
    if settings.save_plan:
        check_side_outputs([Path(settings.save_plan)], "--save-plan", models=[model, output], others=read, source=model)
    from onnx_fp16 import pipeline
    from onnx_fp16.storage.staging import check_targets
    from onnx_fp16.storage.writer import data_path

    if config and not output.is_dir():
        check_targets([output, data_path(output)], [config], force=True)
    elif config and belongs_to(config, output):
        raise InputError(f"{config} would be replaced by the model's own {config.name}. Move it, or rename it.")
    conclude(lambda: pipeline.optimize(model, output, settings, samples=samples or None, force=force), reports)
