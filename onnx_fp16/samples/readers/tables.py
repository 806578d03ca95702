"""CSV, TSV and JSON Lines files, as people and spreadsheets save them.

`records` gives the rows of a table whose columns are known by name. `Table` finds the columns of texts and labels.
"""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from onnx_fp16.errors import InputError
from onnx_fp16.samples.readers.columns import Columns, Example, NamedColumns, find_columns, key, no_columns
from onnx_fp16.samples.readers.texts import Text, filled_lines, json_lines, lines

JSON_LINES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *JSON_LINES)

_SEPARATORS, _NO_SEPARATOR = ",;\t|", "\x1f"
_HEADER_WITHIN_LINES, _LONGEST_HEADER = 50, 10_000
_LONGEST_CELL = 2**31 - 1

Record = dict[str, Any]
"""By each column's `key`."""


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    """The `key` of each cell."""


def records(path: Path, *needed: Sequence[str]) -> Iterator[tuple[str, list[str], Record]]:
    """Each row's place, its cells in the `needed` columns, and the whole row.

    A needed column is given as the names that it may have.
    """
    header = None
    if path.suffix.lower() not in JSON_LINES:
        fitting = (each for each in _possible_headers(path) if all({*map(key, n)} & {*each.names} for n in needed))
        if not (header := next(fitting, None)):
            raise InputError(f"{path} has no header with the columns {' and '.join(repr(n[0]) for n in needed)}.")
    for place, record in _table_records(path, header) if header else json_records(path):
        cells = []
        for names in needed:
            cell = next((record[key(name)] for name in names if record.get(key(name)) is not None), None)
            if cell is None:
                raise InputError(f"{place} has no {names[0]!r}.")
            cells.append(str(cell).strip())
        yield place, cells, record


def json_records(path: Path) -> Iterator[tuple[str, Record]]:
    """A line that holds a bare string stands for a record of that text."""
    for line, value in json_lines(path):
        if not isinstance(value, dict | str):
            raise InputError(
                f'{_place(path, line)}: expected one object a line, such as {{"text": "...", "label": 1}}.'
            )
        fields = value if isinstance(value, dict) else {"text": value}
        yield _place(path, line), {key(name): cell for name, cell in fields.items()}


class Table:
    """Texts with their labels. It is read twice: once to find a fault before any model runs, and once for use."""

    def __init__(self, path: Path, named: NamedColumns) -> None:
        self._path, self._named = path, named
        self._is_json = path.suffix.lower() in JSON_LINES
        self._header: _Header | None = None
        self.columns: Columns | None = None
        if not self._is_json:
            self._header, self.columns = self._find_header()
        self.rows = sum(1 for _ in self)

    def __iter__(self) -> Iterator[Example]:
        if not self._header and not self._is_json:
            yield from (Example(_place(self._path, line), text.strip()) for line, text in filled_lines(self._path))
            return
        for place, record in _table_records(self._path, self._header) if self._header else json_records(self._path):
            self.columns = self.columns or find_columns(list(record), self._named)
            if not self.columns:
                raise no_columns(place, list(record), self._named)
            yield self.columns.example(record, place)

    def _find_header(self) -> tuple[_Header, Columns] | tuple[None, None]:
        """There is none in a .txt file that is only a list of texts."""
        possible = _possible_headers(self._path)
        found = [(each, columns) for each in possible if (columns := find_columns(each.names, self._named))]
        found = [(each, columns) for each, columns in found if columns.is_unmistakable] or found
        is_certain = bool(found) and (found[0][1].is_unmistakable or found[0][0] is possible[0])
        if self._path.suffix.lower() == ".txt" and not is_certain:
            if not any("\t" in text for _, text in islice(filled_lines(self._path), _HEADER_WITHIN_LINES)):
                return None, None
            found = []
        if not possible:
            raise InputError(f"{self._path} is empty.")
        if not found:
            raise no_columns(str(self._path), [next(filled_lines(self._path))[1].strip()], self._named)
        header, columns = found[0]
        if twice := [name for name in (*columns.texts, columns.label) if name and header.names.count(name) > 1]:
            raise InputError(f"{_place(self._path, header.line)}: two columns are called {twice[0]!r}. Rename one.")
        return header, columns


def _possible_headers(path: Path) -> list[_Header]:
    """The first lines, since a title may stand above the header. Each is split by the separator that it has."""
    headers = []
    for line, text in islice(filled_lines(path), _HEADER_WITHIN_LINES):
        text = text[:_LONGEST_HEADER]
        try:
            separator = csv.Sniffer().sniff(text, _SEPARATORS).delimiter
        except csv.Error:  # The line has one cell.
            separator = _NO_SEPARATOR
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        headers.append(_Header(line, separator, [key(cell) for cell in cells]))
    return headers


def _table_records(path: Path, header: _Header) -> Iterator[tuple[str, Record]]:
    width = max(index for index, name in enumerate(header.names) if name) + 1
    for place, cells in _rows(path, header, is_quoted=header.separator != "\t" or _quotes_pair_up(path, header)):
        if not "".join(cells).strip() or [key(cell) for cell in cells] == header.names:
            continue
        if "".join(cells[width:]).strip():
            raise InputError(
                f"{place}: has more cells than the header's {width}. "
                f"Put a text that holds {header.separator!r} in double quotes."
            )
        yield place, dict(zip(header.names, cells, strict=False))


def _rows(path: Path, header: _Header, is_quoted: bool) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(
        islice(lines(path), header.line, None),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    place = _place(path, header.line + 1)
    try:
        for cells in reader:
            yield place, cells
            place = _place(path, header.line + reader.line_num + 1)
    except csv.Error as error:
        raise InputError(f'{place}: its quotes do not pair up ({error}). Within quotes, write " as "".') from None


def _quotes_pair_up(path: Path, header: _Header) -> bool:
    """Spreadsheets quote cells in TSV, and most data sets do not: there a quote is part of the text."""
    try:
        return not any("\t" in cell and "\n" in cell for _, cells in _rows(path, header, True) for cell in cells)
    except InputError:
        return False


def _place(path: Path, line: int) -> str:
    return f"{path.name}, line {line}"


def read_texts(path: Path) -> list[Text]:
    """The texts of a file of samples. Samples need no labels, and an empty text is skipped."""
    if path.suffix.lower() in JSON_LINES:
        texts = [_text_of(record, place) for place, record in json_records(path)]
    else:
        texts = [text.strip() for _, text in filled_lines(path)]
    if not any(texts):
        raise InputError(f"{path} holds no text. Expected one example a line.")
    return [text for text in texts if text]


def _text_of(record: Record, place: str) -> Text:
    cells = {name: (cell or "").strip() for name, cell in record.items() if isinstance(cell, str | None)}
    columns = find_columns([name for name in cells if cells[name]], NamedColumns())
    if columns:
        return replace(columns, label=None, soft_label=None).example(cells, place).text
    if find_columns(list(cells), NamedColumns()):
        return ""
    raise InputError(f'{place} has no text. Expected a string, or an object with a key such as "text" or "prompt".')
