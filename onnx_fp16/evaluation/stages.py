"""The stages of an evaluation: open the task, convert on its first cases, answer every case, and add up."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16 import files
from onnx_fp16.config import Number, OptimizationConfig, Positive, checked
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.evaluation import rows
from onnx_fp16.evaluation.choices import Choice, Requested, choose, task_for
from onnx_fp16.evaluation.data import check_source
from onnx_fp16.evaluation.data.batch import Options
from onnx_fp16.evaluation.model_pair import Graph, Graphs, ModelPair
from onnx_fp16.evaluation.result import Evaluation
from onnx_fp16.evaluation.subject import Subject, open_subject
from onnx_fp16.evaluation.tally import Tally, losses
from onnx_fp16.evaluation.tasks.base import Case, Task
from onnx_fp16.pipeline.torch_sources import as_onnx, is_torch_module
from onnx_fp16.pipeline.workspace import Workspace, check_settings, checked_config, open_workspace
from onnx_fp16.progress import advance
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.given import is_one_example
from onnx_fp16.samples.readers.columns import NamedColumns
from onnx_fp16.samples.torch_arguments import LabelledBatches

_CONFIRMING_ACCURACY = 0.9
_TUNING_CASES = 4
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
    config = checked_config(config)
    max_drop = checked("max_drop", max_drop, Number | None)
    batch_size = checked("batch_size", batch_size, Positive | None)
    texts = (text_column,) if isinstance(text_column, str) else tuple(text_column or ())
    if len(texts) > 2:
        raise InputError("A model takes one text or a pair, so name one text column or two.")
    with files.register(force), ExitStack() as stack:
        choices = choose(() if metrics is None else metrics)
        check_settings(config)
        check_source(data, config)
        save = None if predictions is None else stack.enter_context(rows.saving(Path(predictions)))
        workspace = stack.enter_context(open_workspace(config))
        if is_torch_module(model) or is_torch_module(reference):
            examples, data = _first_and_all(data)
        else:
            examples = None
        model, _ = as_onnx(workspace, model, examples)
        with workspace.stage("load"):
            subject = open_subject(model, workspace)
        reference, _ = as_onnx(workspace, reference, examples, subject.loaded.model)
        with workspace.stage("load"):
            if reference is not None:
                subject.compare_with(open_subject(reference, workspace))
            options = Options(batch_size or _usual_batch_size(subject), NamedColumns(texts, label_column))
            task = task_for(choices, subject, data)(subject, options)
            task.open(data, output_name, [choice.metric for choice in choices])
        pairs = [
            stack.enter_context(ModelPair(workspace, each, baseline)) for each in (subject, subject.encoder) if each
        ]
        result = _evaluate(workspace, task, pairs, choices, max_drop, save)
    if result.failures:
        raise VerificationError(result)
    return result


def _first_and_all(data: Any) -> tuple[Any, Any]:
    """The batches that a module is exported on, and the data with nothing used up."""
    if isinstance(data, str | os.PathLike | Mapping) or hasattr(data, "shape"):
        return data, data
    if isinstance(data, tuple) and is_one_example(data):
        return LabelledBatches([data]), data
    stream = iter(data)
    head = list(islice(stream, _TUNING_CASES))
    return LabelledBatches(head), chain(head, stream)


def _confirms_the_recipe(scores: Mapping[str, Mapping[str, float | None]]) -> bool:
    """On a wrong scale, a classifier does not get nine images of ten right."""
    accuracy = scores.get("accuracy", {})
    return max(accuracy.get("fp32") or 0.0, accuracy.get("fp16") or 0.0) >= _CONFIRMING_ACCURACY


@np.errstate(all="ignore")
def _evaluate(
    workspace: Workspace,
    task: Task,
    pairs: Sequence[ModelPair],
    choices: Sequence[Choice],
    max_drop: float | None,
    save: Callable[[rows.Record], None] | None,
) -> Evaluation:
    precisions, backend, cases = pairs[0].precisions, pairs[0].backend, iter(task.cases)
    with workspace.stage("load"):
        head = list(islice(cases, _TUNING_CASES))
    if not head:
        raise InputError("The data has no rows.")
    if max_drop is not None and len(precisions) < 2:
        raise InputError(f"--max-drop compares fp16 with fp32, but only {precisions[0]} would run.")
    with workspace.stage("convert"):
        _convert(task, pairs, choices, head)

    with workspace.stage("evaluate"):
        models = {precision: Graphs(*(Graph(pair, precision) for pair in pairs)) for precision in precisions}
        tally, non_finite = Tally(task, choices, precisions, save), dict.fromkeys(precisions, 0)
        for case in chain(head, cases):
            advance(f"evaluate: {tally.rows:,} rows done", tally.rows, task.rows)
            answers = {precision: _answer(task, graphs, case) for precision, graphs in models.items()}
            for precision, graphs in models.items():
                non_finite[precision] += task.broken_rows(graphs, answers[precision])
            tally.add(case, answers)
        scores = tally.scores()
    subject = task.subject
    if (refusal := subject.recipes.unless_confirmed) and not _confirms_the_recipe(scores):
        raise refusal
    notes = ["The model is already fp16, and was evaluated as it is."] * subject.is_half
    has_half_reference = bool(subject.reference and subject.reference.is_half)
    notes += ["The reference is fp16 too. Its figures stand where fp32's otherwise do."] * has_half_reference
    conversions = [pair.conversion for pair in pairs if pair.conversion]
    return Evaluation(
        source=task.subject.name,
        method=backend.method if "fp16" in precisions else None,
        rows=tally.rows,
        output=task.output,
        metrics=scores,
        changed_count=tally.changed_count,
        changed=tally.changed,
        non_finite_rows=non_finite,
        padded_batches=pairs[0].padded_batches,
        max_drop=max_drop,
        failures=[] if max_drop is None else losses(scores, max_drop),
        conversion=min(conversions, key=lambda each: (each.verdict != "failed", each.fp16_weight_share), default=None),
        runtime={"version": backend.version, "device": backend.device},
        reference_is_fp16=has_half_reference,
        worst_image=task.worst_image(),
        notes=[*notes, *subject.recipes.notes, *task.notes],
        warnings=workspace.warnings,
        seconds=workspace.stage.seconds,
    )


def _convert(task: Task, pairs: Sequence[ModelPair], choices: Sequence[Choice], head: Sequence[Case]) -> None:
    """Each graph is converted on what it is fed while the model, as it was given, answers the first cases."""
    graphs = [Graph(pair, pair.given) for pair in pairs]
    feeds: list[list[Feed]] = [[] for _ in pairs]
    for case in head if any(pair.needs_converting for pair in pairs) else head[:1]:
        answer = _answer(task, Graphs(*graphs), case)
        if case is head[0]:  # A trial, so that labels and metrics that do not fit are found before the conversion.
            Tally(task, choices, pairs[0].precisions).add(case, dict.fromkeys(pairs[0].precisions, answer))
        for kept, graph in zip(feeds, graphs, strict=True):
            kept += graph.feeds
    for pair, kept in zip(pairs, feeds, strict=True):
        pair.convert(kept)


def _answer(task: Task, graphs: Graphs, case: Case) -> Any:
    for graph in filter(None, graphs):
        graph.start(case.place)
    return task.answer(graphs, case)


def _usual_batch_size(subject: Subject) -> int:
    """Scores over a vocabulary take 100 MB for one row of 512 tokens."""
    widths = (shape[2] for shape in subject.interface.outputs.values() if shape and len(shape) == 3)
    is_wide = any(isinstance(width, int) and width > _VOCABULARY for width in widths)
    return _VOCABULARY_BATCH_SIZE if is_wide else _BATCH_SIZE
