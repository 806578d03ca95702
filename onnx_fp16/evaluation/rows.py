"""Predictions row by row: those that fp16 changed, and all of them in a file."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16.evaluation.padding.fill import IGNORED
from onnx_fp16.evaluation.reading import NO_CLASS, Answers
from onnx_fp16.report.data import strict
from onnx_fp16.storage.staging import publish, staged

Record = dict[str, Any]

LISTED_CHANGES = 1000
SUFFIXES = (".csv", ".tsv", ".jsonl")
# A spreadsheet that expects another separator starts a cell after each of these too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")


def records(answers: Mapping[str, Answers], first_row: int, as_classes: bool, with_labels: bool) -> list[Record]:
    """One for each row of a batch, with what each precision gave."""
    targets = next(iter(answers.values())).targets
    batch, reading = targets.batch, targets.reading
    ends = np.cumsum(targets.counted.sum(axis=1))[:-1]

    def named(numbers: np.ndarray) -> list[Any]:
        rows = [
            [None if number in (NO_CLASS, IGNORED) else reading.classes.name(number) for number in part.tolist()]
            for part in np.split(numbers, ends)
        ]
        return rows if reading.per_token else [row[0] for row in rows]

    columns: dict[str, Any] = {"row": range(first_row, first_row + len(batch)), "place": batch.places}
    if batch.texts:
        columns["text"] = batch.texts
    if with_labels:
        columns["label"] = named(targets.classes)
    for precision, given in answers.items():
        plain = given.vectors if reading.is_float and not as_classes else given.values
        columns[precision] = named(given.predicted) if as_classes else plain.tolist()
    if as_classes and len(answers) > 1:
        columns["changed"] = [before != after for before, after in zip(columns["fp32"], columns["fp16"], strict=True)]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def as_change(record: Record) -> Record:
    """A row of tokens is cut down to the first that changed."""
    change = {name: value for name, value in record.items() if name != "changed"}
    if isinstance(change["fp32"], list):
        at = next(at for at, pair in enumerate(zip(change["fp32"], change["fp16"], strict=True)) if pair[0] != pair[1])
        change |= {name: change[name][at] for name in ("label", "fp32", "fp16") if name in change} | {"token": at}
    return change


@contextmanager
def saving(path: Path) -> Iterator[Callable[[Record], None]]:
    """Yield a function that writes a record. The file appears only if the block ends well."""
    kind = path.suffix.lower()
    encoding = "utf-8" if kind == ".jsonl" else "utf-8-sig"  # Without the mark Excel guesses another.
    with staged(path.parent, path.name) as staging:
        with (staging / path.name).open("w", encoding=encoding, errors="backslashreplace", newline="") as stream:
            table = csv.writer(stream, delimiter="\t" if kind == ".tsv" else ",")
            header: list[str] = []

            def write(record: Record) -> None:
                if kind == ".jsonl":
                    stream.write(json.dumps(strict(record), ensure_ascii=False) + "\n")
                    return
                if not header:
                    header.extend(record)
                    table.writerow(header)
                table.writerow(_cell(record.get(name)) for name in header)

            yield write
        publish(staging, path.parent)


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        value = json.dumps(strict(value), ensure_ascii=False)
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value
