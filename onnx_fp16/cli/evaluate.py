"""`onnx-fp16 evaluate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from onnx_fp16.cli import options
from onnx_fp16.cli.progress import showing_progress
from onnx_fp16.cli.results import REPORT, form_of, reserve_reports
from onnx_fp16.cli.terminal import CHECK_FAILED, print_result
from onnx_fp16.errors import InputError, VerificationError

_DATA = (
    ".npz feeds with `labels`; texts or numbers in .csv, .tsv or .jsonl; a folder of images by class; "
    "a folder of files with a metadata.csv, COCO or YOLO labels; or queries and documents."
)
_METRICS = (
    "accuracy, f1, agreement, kl, perplexity, cosine, neighbours, rmse, mae, r2, relative_error, wer, cer, "
    "exact_match, token_agreement, map, box_agreement, box_iou, miou, mask_agreement, psnr, mel_distance, ndcg@K, "
    "recall@K, or FILE.py:FUNCTION. Repeatable. "
    "Without it, what suits the model and the data."
)


@options.with_settings(
    "fp16", "preprocess", "provider", "target", "tf32", "op_libraries", "input_roles", "revision", "trust_remote_code"
)
def evaluate(
    flags: options.Flags,
    model: options.Model,
    data: Annotated[Path, Option(metavar="PATH", help=_DATA)],
    metric: Annotated[list[str] | None, Option(metavar="NAME", help=_METRICS)] = None,
    no_baseline: Annotated[bool, Option("--no-baseline", metavar=" ", help="Run fp16 alone.")] = False,
    reference: Annotated[str | None, Option(metavar="MODEL", help="The model to compare an fp16 one with.")] = None,
    max_drop: Annotated[float | None, Option(metavar="X", help="Exit with 1 if a metric gets worse by more.")] = None,
    report: options.Reports = None,
    predictions: Annotated[Path | None, Option(metavar="FILE", help="Each row's, as .csv, .tsv or .jsonl.")] = None,
    force: options.Force = False,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows a batch: 16, or 2 for language models.")] = None,
    output_name: Annotated[str | None, Option(metavar="NAME", help="The model's output to score.")] = None,
    text_column: Annotated[list[str] | None, Option(metavar="NAME", help="The text column. Twice for pairs.")] = None,
    label_column: Annotated[str | None, Option(metavar="NAME", help="The column of labels.")] = None,
) -> None:
    """Score a model on your own data, in fp32 and fp16 side by side."""
    settings = options.build_config(flags)
    reports = reserve_reports(report)
    from onnx_fp16 import evaluation
    from onnx_fp16.evaluation import pages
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
    for path in reports:
        form = form_of(path)
        write_text(path, getattr(pages, form)(result) if form else result.to_json(), REPORT)
    if result.failures:
        raise Exit(CHECK_FAILED)
