"""The stages of an evaluation, in order."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.evaluation import rows
from onnx_fp16.evaluation.arguments import allowance, positive
from onnx_fp16.evaluation.data import check_source, open_data
from onnx_fp16.evaluation.data.batch import Options
from onnx_fp16.evaluation.metrics import Requested, choose
from onnx_fp16.evaluation.model_pair import ModelPair
from onnx_fp16.evaluation.reading import Reading
from onnx_fp16.evaluation.result import Evaluation
from onnx_fp16.evaluation.subject import Subject, open_subject
from onnx_fp16.evaluation.tally import Tally, losses
from onnx_fp16.pipeline.workspace import checked_config, open_workspace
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
    with open_workspace(checked_config(config)) as workspace:
        with workspace.stage("load"):
            subject = open_subject(model, workspace)
            subject.reference = None if reference is None else open_subject(reference, workspace)
            options = Options(batch_size or _usual_batch_size(subject), NamedColumns(texts, label_column))
            stream = open_data(data, subject, options)
            head = list(islice(stream.batches, _TUNING_BATCHES))
        if not head:
            raise InputError("The data has no rows.")
        saving = nullcontext() if predictions is None else rows.saving(Path(predictions))
        with ModelPair(workspace, subject, baseline) as models, saving as save:
            if max_drop is not None and len(models.precisions) < 2:
                raise InputError(f"--max-drop compares fp16 with fp32, but only {models.precisions[0]} would run.")
            with workspace.stage("load"):
                first = models.preview(head[0])
                for_embeddings = bool(choices) and all(choice.on_embeddings for choice in choices)
                reading = Reading(subject, stream, head[0], first, output_name, for_embeddings)
                # A trial, so that labels and metrics that do not fit are found before the conversion.
                Tally(reading, choices, models.precisions).add(head[0], dict.fromkeys(models.precisions, first))
                del first
            with workspace.stage("convert"):
                models.convert(head)
            with workspace.stage("evaluate"):
                tally = Tally(reading, choices, models.precisions, save)
                for batch in chain(head, stream.batches):
                    advance(f"evaluate: {tally.rows:,} rows done", tally.rows, stream.rows)
                    tally.add(batch, models.outputs(batch, reading.output))
                scores = tally.scores()
        backend, notes = models.backend, [*stream.notes, *reading.notes]
        if subject.is_half:
            notes.insert(0, "The model is already fp16, and was evaluated as it is.")
        result = Evaluation(
            source=subject.name,
            method=backend.method if "fp16" in models.precisions else None,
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
            runtime={"version": backend.version, "device": backend.device},
            notes=notes,
            warnings=workspace.warnings,
            seconds=workspace.stage.seconds,
        )
    if result.failures:
        raise VerificationError(result)
    return result


def _usual_batch_size(subject: Subject) -> int:
    """Scores over a vocabulary take 100 MB for one row of 512 tokens."""
    widths = (shape[2] for shape in subject.interface.outputs.values() if shape and len(shape) == 3)
    is_wide = any(isinstance(width, int) and width > _VOCABULARY for width in widths)
    return _VOCABULARY_BATCH_SIZE if is_wide else _BATCH_SIZE


def _check_predictions(path: Path, sources: list[Any], force: bool) -> None:
    if path.suffix.lower() not in rows.SUFFIXES:
        raise InputError(f"Predictions are saved as {', '.join(rows.SUFFIXES)}, not as {path}.")
    check_targets([path], [Path(source) for source in sources if isinstance(source, str | os.PathLike)], force)
