"""The stages of an evaluation by a task: convert on the first rows, answer every row, and score the answers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError, warn
from onnx_fp16.evaluation.model_pair import ModelPair
from onnx_fp16.evaluation.result import Evaluation
from onnx_fp16.evaluation.rows import LISTED_CHANGES, Record
from onnx_fp16.evaluation.tally import losses, score_of
from onnx_fp16.evaluation.tasks.base import Graphs, Task
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.progress import advance
from onnx_fp16.runtime.feeds import Feed, Outputs, arrays

_TUNING_ROWS = 4
_FEEDS_KEPT_OF_A_ROW = 3


class _Watched:
    """Runs one graph in one precision, and notes what it is fed and whether its answer is finite."""

    def __init__(self, pair: ModelPair, precision: str) -> None:
        self._pair, self._precision = pair, precision
        self.start("")

    def start(self, place: str) -> None:
        self._place, self.is_broken = place, False
        self.feeds: list[Feed] = []
        """The first few of this row, and its last."""

    def __call__(self, feed: Feed) -> Outputs:
        self.feeds[_FEEDS_KEPT_OF_A_ROW - 1 :] = [feed]
        outputs = self._pair.run(self._precision, self._place, feed)
        floats = (array for value in outputs.values() for array in arrays(value) if array.dtype.kind == "f")
        self.is_broken |= not all(array.max(initial=0) < np.inf for array in floats)
        return outputs


def evaluate_task(
    workspace: Workspace,
    task: Task,
    asked: Mapping[str, str],
    baseline: bool,
    max_drop: float | None,
    save: Callable[[Record], None] | None,
) -> Evaluation:
    """`asked` holds the metrics by their names in the report. Without any, all that the data allows."""
    if not task.cases:
        raise InputError("The data has no rows.")
    with ExitStack() as stack:
        subjects = filter(None, (task.subject, task.subject.encoder))
        pairs = [stack.enter_context(ModelPair(workspace, subject, baseline)) for subject in subjects]
        precisions, backend = pairs[0].precisions, pairs[0].backend
        pairs[0].check_comparable(max_drop)
        task.is_alone = len(precisions) < 2
        metrics = _metrics(task, asked)
        with workspace.stage("convert"):
            _convert(task, pairs)
        with workspace.stage("evaluate"):
            results = {precision: _answers(task, pairs, precision) for precision in precisions}
            answers = {precision: given for precision, (given, _) in results.items()}
            scores = {name: _score(task, *metric, answers) for name, metric in metrics.items()}
    records = _records(task, answers)
    if save:
        for record in records:
            save(record)
    changed = [{k: v for k, v in record.items() if k != "changed"} for record in records if record.get("changed")]
    conversions = [pair.conversion for pair in pairs if pair.conversion]
    return Evaluation(
        source=task.subject.name,
        method=backend.method if "fp16" in precisions else None,
        rows=len(task.cases),
        output=task.output,
        metrics=scores,
        changed_count=None if task.is_alone else len(changed),
        changed=changed[:LISTED_CHANGES],
        non_finite_rows={precision: broken for precision, (_, broken) in results.items()},
        max_drop=max_drop,
        failures=[] if max_drop is None else losses(scores, max_drop),
        conversion=min(
            conversions, key=lambda report: (report.verdict != "failed", report.fp16_weight_share), default=None
        ),
        runtime={"version": backend.version, "device": backend.device},
        notes=task.notes,
        warnings=workspace.warnings,
        seconds=workspace.stage.seconds,
    )


def _metrics(task: Task, asked: Mapping[str, str]) -> dict[str, tuple[str, int]]:
    """Each metric's word and the number after its @."""
    has_labels = task.cases[0].label is not None
    usual = [
        f"{word}@{measure.usual_count}" if measure.usual_count else word
        for word, measure in task.metrics.items()
        if (has_labels or not measure.needs_labels) and not (measure.needs_baseline and task.is_alone)
    ]
    chosen = {}
    for name, metric in (asked or dict(zip(usual, usual, strict=True))).items():
        word, at, count = metric.partition("@")
        measure = task.metrics[word]
        if at and not (measure.usual_count and count.isdecimal() and int(count)):
            allowed = "a whole number, 1 or more," if measure.usual_count else "nothing"
            raise InputError(f"The metric {word!r} takes {allowed} after an @.")
        if measure.needs_labels and not has_labels:
            raise InputError(f"The metric {word!r} needs labels. docs/evaluation.md says how to give them.")
        chosen[name] = word, int(count or measure.usual_count or 0)
    if not chosen:
        raise InputError("There is nothing to measure. That needs labels, or both an fp32 and an fp16 run.")
    return chosen


def _convert(task: Task, pairs: Sequence[ModelPair]) -> None:
    """Each graph is converted on what it is fed while the fp32 model answers the first rows."""
    if not any(pair.needs_converting for pair in pairs):
        return
    watched = [_Watched(pair, pair.given) for pair in pairs]
    feeds: list[list[Feed]] = [[] for _ in pairs]
    for case in task.cases[:_TUNING_ROWS]:
        for graph in watched:
            graph.start(case.place)
        task.answer(Graphs(*watched), case)
        for kept, graph in zip(feeds, watched, strict=True):
            kept += graph.feeds
    for pair, kept in zip(pairs, feeds, strict=True):
        pair.convert(kept)


def _answers(task: Task, pairs: Sequence[ModelPair], precision: str) -> tuple[list[Any], int]:
    """The answer to each row, and how many rows met a value that is not finite."""
    watched = [_Watched(pair, precision) for pair in pairs]
    answers, broken = [], 0
    for done, case in enumerate(task.cases):
        advance(f"evaluate in {precision}: {done:,} rows done", done, len(task.cases))
        for graph in watched:
            graph.start(case.place)
        with np.errstate(all="ignore"):
            answers.append(task.answer(Graphs(*watched), case))
        broken += any(graph.is_broken for graph in watched)
    return answers, broken


def _score(task: Task, word: str, count: int, answers: Mapping[str, list[Any]]) -> dict[str, Any]:
    measure = task.metrics[word]
    found: dict[str, float | None] = {}
    if not (measure.needs_baseline and task.is_alone):
        found = {name: task.score(word, count, given, answers.get("fp32", given)) for name, given in answers.items()}
    if all(figure is None for figure in found.values()):
        warn(f"The metric {word!r} is left empty: the data gave nothing to measure, or it needs both precisions.")
    return score_of(found, measure.higher_is_better)


def _records(task: Task, answers: Mapping[str, list[Any]]) -> list[Record]:
    records = []
    for row, case in enumerate(task.cases):
        record: Record = {"row": row, "place": case.place}
        texts = {"text": case.given, "label": case.label}
        record |= {name: value for name, value in texts.items() if isinstance(value, str)}
        record |= {precision: task.shown(given[row]) for precision, given in answers.items()}
        if not task.is_alone:
            record["changed"] = task.differs(answers["fp16"][row], answers["fp32"][row])
        records.append(record)
    return records
