"""A table whose columns are known by name, from a CSV, TSV or JSON Lines file."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from onnx_fp16.errors import InputError
from onnx_fp16.samples.readers.columns import key
from onnx_fp16.samples.readers.tables import JSON_LINES, SEPARATORS
from onnx_fp16.samples.readers.texts import filled_lines, json_lines, lines

Record = dict[str, Any]
"""By each column's `key`."""


def records(path: Path, *needed: Sequence[str]) -> Iterator[tuple[str, list[str], Record]]:
    """Each row's place, its cells in the `needed` columns, and the whole row.

    A needed column is given as the names that it may have.
    """
    is_json = path.suffix.lower() in JSON_LINES
    for line, record in _json_records(path) if is_json else _table_records(path, needed):
        place, cells = f"{path.name}, line {line}", []
        for names in needed:
            cell = next((record[key(name)] for name in names if record.get(key(name)) is not None), None)
            if cell is None:
                raise InputError(f"{place} has no {names[0]!r}.")
            cells.append(str(cell).strip())
        yield place, cells, record


def _json_records(path: Path) -> Iterator[tuple[int, Record]]:
    for line, value in json_lines(path):
        if not isinstance(value, dict):
            raise InputError(f"{path.name}, line {line}: expected one object a line.")
        yield line, {key(name): cell for name, cell in value.items()}


def _table_records(path: Path, needed: Sequence[Sequence[str]]) -> Iterator[tuple[int, Record]]:
    try:
        start, separator, header = _header(path, needed)
        reader = csv.reader(islice(lines(path), start, None), delimiter=separator, skipinitialspace=True, strict=True)
        for cells in reader:
            line = start + reader.line_num
            if "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{path.name}, line {line}: has more cells than the header's {len(header)}. "
                    f"Put a text that holds {separator!r} in double quotes."
                )
            if "".join(cells).strip():
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f'{path}: its quotes do not pair up ({error}). Within quotes, write " as "".') from None


def _header(path: Path, needed: Sequence[Sequence[str]]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, which also tells the separator."""
    for number, line in filled_lines(path):
        for separator in SEPARATORS:
            header = [key(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if all(any(key(name) in header for name in names) for names in needed):
                return number, separator, header
    raise InputError(f"{path} has no header with the columns {' and '.join(repr(names[0]) for names in needed)}.")
