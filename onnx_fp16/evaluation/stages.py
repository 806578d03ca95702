"""The stages of an evaluation, in order."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.evaluation import rows
from onnx_fp16.evaluation.arguments import allowance, positive
from onnx_fp16.evaluation.data import check_source, open_data
from onnx_fp16.evaluation.data.batch import Data, Options
from onnx_fp16.evaluation.metrics import Choice, Requested, TaskChoice, choose
from onnx_fp16.evaluation.model_pair import ModelPair
from onnx_fp16.evaluation.reading import Reading
from onnx_fp16.evaluation.result import Evaluation
from onnx_fp16.evaluation.subject import Subject, open_subject
from onnx_fp16.evaluation.tally import Tally, losses
from onnx_fp16.evaluation.tasks import task_with, usual_task
from onnx_fp16.evaluation.tasks.stages import evaluate_task
from onnx_fp16.pipeline.workspace import Workspace, checked_config, open_workspace
from onnx_fp16.progress import advance
from onnx_fp16.samples.readers.columns import NamedColumns
from onnx_fp16.storage.staging import check_targets

_TUNING_BATCHES = 4
_BATCH_SIZE, _VOCABULARY_BATCH_SIZE, _VOCABULARY = 16, 2, 4096


def evaluate(
    model: Any,
    data: Any,
    config: OptimizationConfig | None = None,
    *,
    metrics: Requested | None = None,
    baseline: bool = True,
    reference: Any = None,
    max_drop: float | None = None,
    predictions: str | os.PathLike[str] | None = None,
    force: bool = False,
    batch_size: int | None = None,
    output_name: str | None = None,
    text_column: str | Sequence[str] = (),
    label_column: str | None = None,
) -> Evaluation:
    """Score a model on the user's task, in the precision that `config.fp16` says.

    An fp32 model is converted, and evaluated beside its conversion unless `baseline` is off. A model
    that is already fp16 is evaluated as it is, beside `reference` if that is given. Raises
    `VerificationError`, whose `report` is the result, if a metric loses more than `max_drop`, and
    `InputError` if something given cannot be used. docs/evaluation.md describes the data and metrics.
    """
    choices = choose(() if metrics is None else metrics)
    max_drop = None if max_drop is None else allowance("max_drop", max_drop)
    batch_size = None if batch_size is None else positive("batch_size", batch_size)
    texts = (text_column,) if isinstance(text_column, str) else tuple(text_column or ())
    if len(texts) > 2:
        raise InputError("A model takes one text or a pair, so name one text column or two.")
    check_source(data)
    if predictions is not None:
        _check_predictions(Path(predictions), [model, data, reference], force)
    of_task = {choice.name: choice.metric for choice in choices if isinstance(choice, TaskChoice)}
    of_output = [choice for choice in choices if isinstance(choice, Choice)]
    if of_task and of_output:
        names = f"{next(iter(of_task))!r} and {of_output[0].name!r}"
        raise InputError(f"The metrics {names} belong to different tasks. Ask for them in turn.")
    kind = task_with(list(of_task.values())) if of_task else None

    with open_workspace(checked_config(config)) as workspace:
        with workspace.stage("load"):
            subject = open_subject(model, workspace)
            if reference is not None:
                subject.compare_with(open_subject(reference, workspace))
            options = Options(batch_size or _usual_batch_size(subject), NamedColumns(texts, label_column))
            kind = kind if choices else usual_task(subject, data)
            task = kind(subject, data, options, output_name) if kind else None
        with nullcontext() if predictions is None else rows.saving(Path(predictions)) as save:
            if task:
                result = evaluate_task(workspace, task, of_task, baseline, max_drop, save)
            else:
                stream = _rows_for_one_graph(data, subject, options)
                result = _evaluate_output(workspace, subject, stream, of_output, output_name, baseline, max_drop, save)
    if subject.is_half:
        result.notes.insert(0, "The model is already fp16, and was evaluated as it is.")
    if result.failures:
        raise VerificationError(result)
    return result


def _rows_for_one_graph(data: Any, subject: Subject, options: Options) -> Data:
    if subject.encoder:
        raise InputError(
            f"{subject.name} has an encoder and a decoder, so it is scored on what it generates: "
            "by wer, cer, exact_match or token_agreement. For another metric, name one of its .onnx files."
        )
    return open_data(data, subject, options)


def _evaluate_output(
    workspace: Workspace,
    subject: Subject,
    stream: Data,
    choices: Sequence[Choice],
    output_name: str | None,
    baseline: bool,
    max_drop: float | None,
    save: Callable[[rows.Record], None] | None,
) -> Evaluation:
    """Score one output of one graph, a batch at a time."""
    with workspace.stage("load"):
        head = list(islice(stream.batches, _TUNING_BATCHES))
    if not head:
        raise InputError("The data has no rows.")
    with ModelPair(workspace, subject, baseline) as models:
        models.check_comparable(max_drop)
        with workspace.stage("load"):
            first = models.preview(head[0])
            for_embeddings = bool(choices) and all(choice.on_embeddings for choice in choices)
            reading = Reading(subject, stream, head[0], first, output_name, for_embeddings)
            # A trial, so that labels and metrics that do not fit are found before the conversion.
            Tally(reading, choices, models.precisions).add(head[0], dict.fromkeys(models.precisions, first))
            del first
        with workspace.stage("convert"):
            models.convert([batch.feed for batch in head])
        with workspace.stage("evaluate"):
            tally = Tally(reading, choices, models.precisions, save)
            for batch in chain(head, stream.batches):
                advance(f"evaluate: {tally.rows:,} rows done", tally.rows, stream.rows)
                tally.add(batch, models.outputs(batch, reading.output))
            scores = tally.scores()
    return Evaluation(
        source=subject.name,
        method=models.backend.method if "fp16" in models.precisions else None,
        rows=tally.rows,
        output=reading.output,
        metrics=scores,
        changed_count=tally.changed_count,
        changed=tally.changed,
        non_finite_rows=tally.non_finite,
        padded_batches=models.padded_batches,
        max_drop=max_drop,
        failures=[] if max_drop is None else losses(scores, max_drop),
        conversion=models.conversion,
        runtime={"version": models.backend.version, "device": models.backend.device},
        notes=[*stream.notes, *reading.notes],
        warnings=workspace.warnings,
        seconds=workspace.stage.seconds,
    )


def _usual_batch_size(subject: Subject) -> int:
    """Scores over a vocabulary take 100 MB for one row of 512 tokens."""
    widths = (shape[2] for shape in subject.interface.outputs.values() if shape and len(shape) == 3)
    is_wide = any(isinstance(width, int) and width > _VOCABULARY for width in widths)
    return _VOCABULARY_BATCH_SIZE if is_wide else _BATCH_SIZE


def _check_predictions(path: Path, sources: list[Any], force: bool) -> None:
    if path.suffix.lower() not in rows.SUFFIXES:
        raise InputError(f"Predictions are saved as {', '.join(rows.SUFFIXES)}, not as {path}.")
    check_targets([path], [Path(source) for source in sources if isinstance(source, str | os.PathLike)], force)
