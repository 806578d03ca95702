"""Evaluations by the metrics of a field, for models whose answer takes more than reading one output.

A task reads its own data, gets an answer for each example by running the model as often as it needs, and scores
all answers at the end. To add one, subclass `Task` and enter it in `TASKS`.
"""

from collections.abc import Sequence
from typing import Any

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Task
from onnx_fp16.evaluation.tasks.detection import Detection
from onnx_fp16.evaluation.tasks.generation import Generation
from onnx_fp16.evaluation.tasks.pictures import Restoration, Segmentation
from onnx_fp16.evaluation.tasks.retrieval import Retrieval
from onnx_fp16.evaluation.tasks.transcription import Transcription

TASKS: tuple[type[Task], ...] = (Transcription, Retrieval, Detection, Generation, Segmentation, Restoration)
TASK_METRICS = {name: task for task in TASKS for name in task.metrics}


def task_with(metrics: Sequence[str]) -> type[Task]:
    tasks = {name: TASK_METRICS[name.partition("@")[0]] for name in metrics}
    if other := next((name for name in metrics if tasks[name] is not tasks[metrics[0]]), None):
        raise InputError(f"The metrics {metrics[0]!r} and {other!r} belong to different tasks. Ask for them in turn.")
    return tasks[metrics[0]]


def usual_task(subject: Subject, data: Any) -> type[Task] | None:
    """None if the model is scored by reading one output."""
    return next((task for task in TASKS if task.suits(subject, data)), None)
