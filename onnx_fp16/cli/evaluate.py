"""`onnx-fp16 evaluate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from onnx_fp16.cli import options
from onnx_fp16.cli.progress import showing_progress
from onnx_fp16.cli.results import REPORT, reserve_reports
from onnx_fp16.cli.terminal import CHECK_FAILED, print_result
from onnx_fp16.errors import InputError, VerificationError

_DATA = (
    ".npz feeds with `labels`; texts in .csv, .tsv or .jsonl; a folder of images by class; "
    "a folder of files with a metadata.csv or COCO labels; or queries and documents."
)
_METRICS = (
    "accuracy, f1, agreement, kl, perplexity, cosine, neighbours, wer, cer, exact_match, token_agreement, map, "
    "box_agreement, box_iou, miou, mask_agreement, psnr, ndcg@K, recall@K, or FILE.py:FUNCTION. Repeatable. "
    "Without it, what suits the model and the data."
)


@options.with_settings(
    "fp16", "provider", "target", "tf32", "op_libraries", "input_roles", "revision", "trust_remote_code"
)
def evaluate(
    flags: options.Flags,
    model: options.Model,
    data: Annotated[Path, Option(metavar="PATH", help=_DATA)],
    metric: Annotated[list[str] | None, Option(metavar="NAME", help=_METRICS)] = None,
    no_baseline: Annotated[bool, Option("--no-baseline", metavar=" ", help="Run fp16 alone.")] = False,
    reference: Annotated[str | None, Option(metavar="MODEL", help="The fp32 baseline of an fp16 model.")] = None,
    max_drop: Annotated[float | None, Option(metavar="X", help="Exit with 1 if a metric gets worse by more.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Also write the result as .json.")] = None,
    predictions: Annotated[Path | None, Option(metavar="FILE", help="Each row's, as .csv, .tsv or .jsonl.")] = None,
    force: options.Force = False,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows a batch: 16, or 2 for language models.")] = None,
    output_name: Annotated[str | None, Option(metavar="NAME", help="The model's output to score.")] = None,
    text_column: Annotated[list[str] | None, Option(metavar="NAME", help="The text column. Twice for pairs.")] = None,
    label_column: Annotated[str | None, Option(metavar="NAME", help="The column of labels.")] = None,
) -> None:
    """Score a model on your own data, in fp32 and fp16 side by side."""
    settings = options.build_config(flags)
    if report and report.suffix.lower() != ".json":
        raise InputError(f"--report takes a .json file here, not {report}.")
    reserve_reports([report] if report else [])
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
        write_text(report, result.to_json(), REPORT)
    if result.failures:
        raise Exit(CHECK_FAILED)
