"""Saves the predictions row by row."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.report.data import strict
from onnx_fp16.storage.staging import publish_file, staged

Record = dict[str, Any]

PREDICTIONS = "--predictions"
SUFFIXES = (".csv", ".tsv", ".jsonl")
# A spreadsheet that expects another separator starts a cell after each of these too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")


@contextmanager
def saving(path: Path) -> Iterator[Callable[[Record], None]]:
    """Yield a function that writes a record. The file appears only if the block ends well."""
    kind = path.suffix.lower()
    if kind not in SUFFIXES:
        raise InputError(f"Predictions are saved as {', '.join(SUFFIXES)}, not as {path}.")
    files.reserve(path, PREDICTIONS)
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
        publish_file(staging / path.name, path, PREDICTIONS)


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        value = json.dumps(strict(value), ensure_ascii=False)
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value
