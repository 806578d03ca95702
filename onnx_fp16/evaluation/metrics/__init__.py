"""The metrics by name. To add one, subclass `Metric` and enter it in `METRICS`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.evaluation.metrics.base import Metric
from onnx_fp16.evaluation.metrics.custom import Custom, Function, import_function
from onnx_fp16.evaluation.metrics.distributions import Divergence, Perplexity
from onnx_fp16.evaluation.metrics.embeddings import Cosine, Neighbours
from onnx_fp16.evaluation.metrics.predictions import F1, Accuracy, Agreement
from onnx_fp16.evaluation.reading import Reading
from onnx_fp16.evaluation.tasks import TASK_METRICS

METRICS: dict[str, type[Metric]] = {
    "accuracy": Accuracy,
    "f1": F1,
    "agreement": Agreement,
    "kl": Divergence,
    "perplexity": Perplexity,
    "cosine": Cosine,
    "neighbours": Neighbours,
}
_SPELLINGS = {"neighbors": "neighbours"}

Requested = str | Function | Iterable[str | Function] | Mapping[str, str | Function]


@dataclass(frozen=True)
class Choice:
    name: str
    """In the report."""
    make: Callable[[Reading], Metric]
    on_embeddings: bool = False


@dataclass(frozen=True)
class TaskChoice:
    """A metric that one of the tasks computes."""

    name: str
    metric: str


def choose(requested: Requested) -> list[Choice | TaskChoice]:
    if isinstance(requested, Mapping):
        return [_choice(item, str(name)) for name, item in requested.items()]
    items: Any = requested if isinstance(requested, Iterable) and not isinstance(requested, str) else [requested]
    chosen: dict[str, Choice | TaskChoice] = {}
    for item in items:
        choice = _choice(item, None)
        if choice.name in chosen and not isinstance(item, str):
            raise InputError(f"Two metrics are called {choice.name!r}. Pass a dict of functions by name.")
        chosen[choice.name] = choice
    return list(chosen.values())


def usual(reading: Reading) -> list[Choice]:
    """What suits the model and the data. Those that lack labels or a baseline are dropped later."""
    if reading.is_language_model:
        names = ["perplexity", "agreement", "kl"]
    elif reading.is_embedding:
        names = ["cosine", "neighbours"]
    else:
        names = ["accuracy", "f1"] * reading.has_labels + ["agreement"] + ["kl"] * reading.is_float
    return [Choice(name, partial(METRICS[name], argument=None), METRICS[name].on_embeddings) for name in names]


def _choice(item: Any, name: str | None) -> Choice | TaskChoice:
    if isinstance(item, str) and ":" in item.partition("@")[0]:
        item, name = import_function(item), name or item.rpartition(":")[2]
    if callable(item):
        name = name or str(getattr(item, "__name__", type(item).__name__)).strip("<>")
        return Choice(name, partial(Custom, item, name=name))
    word, at, argument = str(item).strip().lower().partition("@")
    kind = METRICS.get(_SPELLINGS.get(word, word))
    if word in TASK_METRICS:
        return TaskChoice(name or word + at + argument, word + at + argument)
    if kind is None:
        known = [*METRICS, *TASK_METRICS]
        raise InputError(f"There is no metric {item!r}.{suggestion(word, known)} There are: {', '.join(known)}.")
    if at and not kind.takes_argument:
        raise InputError(f"The metric {word!r} takes nothing after an @.")
    return Choice(name or word + at + argument, partial(kind, argument=argument if at else None), kind.on_embeddings)
