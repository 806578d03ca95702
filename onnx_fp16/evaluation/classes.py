"""Labels as people write them, to class numbers and back."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from onnx_fp16.errors import InputError, suggestion, warn
from onnx_fp16.evaluation.padding.fill import IGNORED

PLACEHOLDER = re.compile(r"LABEL_\d+")
_TRUTH = {"false": 0, "true": 1}


class Classes:
    def __init__(self, count: int | None, names: Mapping[int, str], order: Sequence[str] = ()) -> None:
        """`count` is None if the model gives a class and no scores. `order` stands in for missing `names`."""
        self.count = count
        self._names = dict(names) if count in (None, len(names)) else {}
        is_unnamed = all(map(PLACEHOLDER.fullmatch, self._names.values()))
        is_numbered = all(name.isdecimal() or PLACEHOLDER.fullmatch(name) for name in order)
        if is_unnamed and len(order) == count and not is_numbered:
            self._names = dict(enumerate(order))
            warn(f"The model names no classes, so the folders count in alphabetical order: {order[0]!r} is class 0.")
        # ImageNet's names are lists, such as "tabby, tabby cat".
        parts = [(_plain(part), number) for number, name in self._names.items() for part in name.split(",")]
        whole = [(_plain(name), number) for number, name in self._names.items()]
        self._numbers = _unambiguous(parts) | _unambiguous(whole)
        self._shifted = any(name.isdecimal() and int(name) != number for name, number in self._numbers.items())

    def name(self, number: int) -> int | str:
        name = self._names.get(number)
        return number if name is None or PLACEHOLDER.fullmatch(name) else name

    def numbers(self, labels: np.ndarray, places: Sequence[str]) -> np.ndarray:
        """`labels` has a row for each place."""
        if labels.dtype.kind in "iu":
            fits = (labels >= 0) & (labels < (self.count or np.inf))
            if (fits | (labels.astype(np.int64) == IGNORED)).all():
                return labels.astype(np.int64)
        rows = zip(labels.reshape(len(labels), -1).tolist(), places, strict=True)
        return np.array([[self.number(label, place) for label in row] for row, place in rows]).reshape(labels.shape)

    def number(self, label: object, place: str) -> int:
        text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
        if isinstance(label, str | bytes) and _plain(text) in self._numbers:
            if self._shifted and text.isdecimal():
                warn("The model's class names are numbers, so labels in text are read as those names, not as indices.")
            return self._numbers[_plain(text)]
        value = float(_TRUTH.get(text.strip().lower(), np.nan))
        with suppress(ValueError):
            value = float(re.sub(r",(0{1,2})$", r".\1", text.strip()))
        if value.is_integer() and (value == IGNORED or 0 <= value < (self.count or 2**31)):
            return int(value)
        known = f"the numbers 0 to {self.count - 1}" if self.count else "numbers from 0"
        if self._names:
            names = list(self._names.values())
            known += f", or {', '.join(names[:6])}{', ...' * (len(names) > 6)}.{suggestion(text, names)}"
        else:
            known += ". Names need `id2label` in a config.json beside the model."
        raise InputError(f"{place}: the label {text[:60]!r} is no class of the model, which has {known}")


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _unambiguous(pairs: list[tuple[str, int]]) -> dict[str, int]:
    counts = Counter(name for name, _ in set(pairs))
    return {name: number for name, number in pairs if counts[name] == 1}
