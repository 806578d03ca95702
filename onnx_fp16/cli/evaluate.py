"""`onnx-fp16 evaluate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from onnx_fp16.cli import options
from onnx_fp16.cli.paths import check_side_outputs
from onnx_fp16.cli.progress import showing_progress
from onnx_fp16.cli.terminal import CHECK_FAILED, print_result
from onnx_fp16.errors import InputError, VerificationError


def evaluate(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx file, hf://OWNER/REPO/PATH.onnx, a folder or a Hugging Face id.")
    ],
    data: Annotated[
        Path,
        Option(
            "--data",
            metavar="PATH",
            help=".npz feeds with `labels`; texts in .csv, .tsv or .jsonl; a folder of images by class; "
            "a folder of files with a metadata.csv or COCO labels; or queries and documents.",
        ),
    ],
    fp16: options.Fp16 = None,
    config: options.ConfigFile = None,
    metric: Annotated[
        list[str] | None,
        Option(
            "--metric",
            metavar="NAME",
            help="accuracy, f1, agreement, kl, perplexity, cosine, neighbours, wer, cer, exact_match, "
            "token_agreement, map, box_agreement, box_iou, miou, mask_agreement, psnr, ndcg@K, recall@K, "
            "or FILE.py:FUNCTION. Repeatable. "
            "[default: what suits the model and the data]",
        ),
    ] = None,
    no_baseline: Annotated[bool, Option("--no-baseline", help="Run fp16 alone.")] = False,
    reference: Annotated[
        str | None, Option("--reference", metavar="MODEL", help="The fp32 baseline of a model that is already fp16.")
    ] = None,
    max_drop: Annotated[
        float | None, Option("--max-drop", metavar="X", help="Exit with 1 if fp16 makes a metric worse by more.")
    ] = None,
    report: Annotated[Path | None, Option("--report", metavar="FILE", help="Also write the result as .json.")] = None,
    predictions: Annotated[
        Path | None, Option("--predictions", metavar="FILE", help="Save each row's, as .csv, .tsv or .jsonl.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace existing predictions.")] = False,
    batch_size: Annotated[
        int | None, Option("--batch-size", metavar="N", help="Rows a batch. [default: 16; 2 for language models]")
    ] = None,
    output_name: Annotated[
        str | None, Option("--output-name", metavar="NAME", help="The model's output to score.")
    ] = None,
    text_column: Annotated[
        list[str] | None, Option("--text-column", metavar="NAME", help="The column of texts. Twice for pairs.")
    ] = None,
    label_column: Annotated[str | None, Option("--label-column", metavar="NAME", help="The column of labels.")] = None,
    provider: options.Provider = None,
    target: options.Target = None,
    op_library: options.OpLibraries = None,
    revision: options.Revision = None,
) -> None:
    """Score a model on your own data, in fp32 and fp16 side by side."""
    settings = options.build_config(
        config, fp16=fp16, provider=provider, target=target, op_libraries=op_library, revision=revision
    )
    if report and report.suffix.lower() != ".json":
        raise InputError(f"--report takes a .json file here, not {report}.")
    if report:
        check_side_outputs([report], "--report", models=[model, reference], others=[data, config, predictions])
    from onnx_fp16 import evaluation
    from onnx_fp16.evaluation.text import summary
    from onnx_fp16.storage.staging import write_text

    result: Any
    try:
        with showing_progress():
            result = evaluation.evaluate(
                model,
                data,
                settings,
                metrics=metric,
                baseline=not no_baseline,
                reference=reference,
                max_drop=max_drop,
                predictions=predictions,
                force=force,
                batch_size=batch_size,
                output_name=output_name,
                text_column=text_column or (),
                label_column=label_column,
            )
    except VerificationError as error:
        result = error.report
    if not isinstance(result, evaluation.Evaluation):  # The export of a checkpoint failed its own check.
        raise InputError(f"{model} cannot be evaluated: {' '.join(result.failures)}")
    print_result(summary(result))
    if report:
        write_text(report, result.to_json())
    if result.failures:
        raise Exit(CHECK_FAILED)
