"""The tasks, and which of them and of their metrics a user means."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.evaluation.metrics.base import Metric
from onnx_fp16.evaluation.metrics.custom import Function, custom_metric, import_function
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Task
from onnx_fp16.evaluation.tasks.detection import Detection
from onnx_fp16.evaluation.tasks.generation import Generation
from onnx_fp16.evaluation.tasks.one_output import OneOutput
from onnx_fp16.evaluation.tasks.pictures import Restoration, Segmentation
from onnx_fp16.evaluation.tasks.retrieval import Retrieval
from onnx_fp16.evaluation.tasks.sound import Sound
from onnx_fp16.evaluation.tasks.transcription import Transcription

TASKS: tuple[type[Task], ...] = (
    Transcription,
    Retrieval,
    Detection,
    Generation,
    Sound,
    Segmentation,
    Restoration,
    OneOutput,
)
"""If no metric is named, the first that suits the model and the data is taken."""

_TASK_OF = {name: task for task in reversed(TASKS) for name in task.metrics}
_SPELLINGS = {"neighbors": "neighbours"}

Requested = str | Function | Iterable[str | Function] | Mapping[str, str | Function]


@dataclass(frozen=True)
class Choice:
    name: str
    """In the report."""
    task: type[Task]
    metric: type[Metric]
    argument: str | None = None


def choose(requested: Requested) -> list[Choice]:
    if isinstance(requested, Mapping):
        chosen = {str(name): _choice(item, str(name)) for name, item in requested.items()}
    else:
        items: Any = requested if isinstance(requested, Iterable) and not isinstance(requested, str) else [requested]
        chosen = {}
        for item in items:
            choice = _choice(item, None)
            if choice.name in chosen and not isinstance(item, str):
                raise InputError(f"Two metrics are called {choice.name!r}. Pass a dict of functions by name.")
            chosen[choice.name] = choice
    by_task = list({choice.task: choice.name for choice in chosen.values()}.values())
    if len(by_task) > 1:
        raise InputError(
            f"The metrics {by_task[0]!r} and {by_task[1]!r} belong to different tasks. Ask for them in turn."
        )
    return list(chosen.values())


def task_for(choices: Sequence[Choice], subject: Subject, data: Any) -> type[Task]:
    return choices[0].task if choices else next(task for task in TASKS if task.suits(subject, data))


def _choice(item: Any, name: str | None) -> Choice:
    if isinstance(item, str) and ":" in item.partition("@")[0]:
        item, name = import_function(item), name or item.rpartition(":")[2]
    if callable(item):
        name = name or str(getattr(item, "__name__", type(item).__name__)).strip("<>")
        return Choice(name, OneOutput, custom_metric(item), name)
    spelled, at, argument = str(item).strip().lower().partition("@")
    word = _SPELLINGS.get(spelled, spelled)
    if word not in _TASK_OF:
        raise InputError(f"There is no metric {item!r}.{suggestion(word, _TASK_OF)} There are: {', '.join(_TASK_OF)}.")
    metric = _TASK_OF[word].metrics[word]
    if at and not metric.takes_argument:
        raise InputError(f"The metric {word!r} takes nothing after an @.")
    return Choice(name or spelled + at + argument, _TASK_OF[word], metric, argument if at else None)
