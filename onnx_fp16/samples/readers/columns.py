"""Which columns of a table, or keys of a record, hold the text and the labels."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_fp16.errors import InputError
from onnx_fp16.samples.readers.texts import Text

_TEXTS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("question", "sentence"),
    ("query", "passage"),
    *((name,) for name in ("text", "texts", "sentence", "sentences", "review", "content", "prompt", "input")),
)
LABELS = ("label", "labels", "class", "target", "category", "sentiment")
_NUMBERING = re.compile(r".*id|idx|index|row|no|nr|number|unnamed\d*")
_SOFT_LABELS = ("soft_labels", "soft_label")


@dataclass(frozen=True)
class NamedColumns:
    """The columns that the user named. Those left out are found by their usual names."""

    texts: tuple[str, ...] = ()
    label: str | None = None


@dataclass(frozen=True)
class Example:
    place: str
    text: Text
    label: Any = None
    soft_label: Any = None


@dataclass(frozen=True)
class Columns:
    """The columns that were found, each by its `key`."""

    texts: tuple[str, ...]
    label: str | None
    soft_label: str | None

    @property
    def is_unmistakable(self) -> bool:
        """A title may be called "Sentences" too, and a row may end in the word "class"."""
        known = self.texts in {tuple(map(key, texts)) for texts in _TEXTS}
        return self.label in ("label", "labels") or (known and self.label is not None)

    def example(self, record: Mapping[str, Any], place: str) -> Example:
        cells = {key(name): value.strip() if isinstance(value, str) else value for name, value in record.items()}
        for name in filter(None, (*self.texts, self.label, self.soft_label)):
            if cells.get(name) is None or (isinstance(cells[name], str) and not cells[name]):
                raise InputError(f"{place}: the {name!r} is empty. Fill it in, or remove the row.")
        if strange := [name for name in self.texts if not isinstance(cells[name], str | int | float)]:
            raise InputError(f"{place}: the {strange[0]!r} must be one text, not a {type(cells[strange[0]]).__name__}.")
        first, *second = (str(cells[name]).replace("\r\n", "\n") for name in self.texts)
        label, soft = (cells[name] if name else None for name in (self.label, self.soft_label))
        if isinstance(soft, str):
            try:
                soft = json.loads(soft)
            except (ValueError, RecursionError):
                raise InputError(f"{place}: soft labels must be a list such as [0.9, 0.1], not {soft!r}.") from None
        return Example(place, (first, second[0]) if second else first, label, soft)


def key(name: object) -> str:
    """A column's name without what varies between files: case, spaces and separators."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def find_columns(names: Sequence[object], named: NamedColumns) -> Columns | None:
    """None if these names are no header of texts."""
    keys = [found for found in map(key, names) if found]

    def first(known: Sequence[str], taken: Sequence[str] = ()) -> str | None:
        return next((name for name in map(key, known) if name in keys and name not in taken), None)

    asked = [key(name) for name in (*named.texts, named.label) if name]
    if not set(asked) <= set(keys):
        return None
    label = first([named.label]) if named.label else first(LABELS, asked)
    soft = first(_SOFT_LABELS)
    rest = [name for name in keys if name not in (label, soft)]
    choices = [tuple(map(key, texts)) for texts in ([named.texts] if named.texts else _TEXTS)]
    texts = next((choice for choice in choices if set(choice) <= set(rest)), None)
    if texts is None and (label or soft) and len(rest) == 1 and not _NUMBERING.fullmatch(rest[0]):
        texts = (rest[0],)
    return Columns(texts, label, soft) if texts else None


def no_columns(where: str, names: Sequence[object], named: NamedColumns) -> InputError:
    asked = [repr(name) for name in (*named.texts, named.label) if name]
    if not named.texts:
        asked.append("'text' or 'sentence'")
    wanted = " and ".join(asked)
    shown = ", ".join(repr(str(name)[:40]) for name in names[:8])
    return InputError(
        f"{where}: no header names a column {wanted}; it starts with {shown}. Add a header such as text,label, "
        "or name the columns with --text-column and --label-column."
    )
