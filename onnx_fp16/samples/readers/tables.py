"""CSV, TSV and JSON Lines files of texts, as people and spreadsheets save them."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from onnx_fp16.errors import InputError
from onnx_fp16.samples.readers.columns import Columns, Example, NamedColumns, find_columns, key, no_columns
from onnx_fp16.samples.readers.texts import filled_lines, json_lines, lines

JSON_LINES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *JSON_LINES)

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 50
"""Lines."""
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: list[str]
    line: int
    """Of the header."""
    columns: Columns
    quoted: bool = True


class Table:
    """Read twice: once to count the rows and find a fault before any model runs, and once for use."""

    def __init__(self, path: Path, named: NamedColumns) -> None:
        self._path, self._named = path, named
        self._is_json = path.suffix.lower() in JSON_LINES
        self._layout = None if self._is_json else self._find_layout()
        if self._layout and self._layout.separator == "\t" and not self._quotes_pair_up(self._layout):
            self._layout = replace(self._layout, quoted=False)
        self.columns = self._layout.columns if self._layout else None
        self.rows = sum(1 for _ in self)

    def __iter__(self) -> Iterator[Example]:
        if self._layout:
            return self._cells(self._layout)
        if self._is_json:
            return self._records()
        return (Example(self._place(number), line.strip()) for number, line in filled_lines(self._path))

    def _place(self, line: int) -> str:
        return f"{self._path.name}, line {line}"

    def _records(self) -> Iterator[Example]:
        for number, record in json_lines(self._path):
            place = self._place(number)
            if not isinstance(record, dict | str):
                raise InputError(f'{place}: expected one object a line, such as {{"text": "...", "label": 1}}.')
            fields = record if isinstance(record, dict) else {"text": record}
            self.columns = self.columns or find_columns(list(fields), self._named)
            if not self.columns:
                raise no_columns(place, list(fields), self._named)
            yield self.columns.example(fields, place)

    def _find_layout(self) -> _Layout | None:
        """The header is the first line that names the columns, so it also tells the separator."""
        head = list(islice(filled_lines(self._path), _HEADER_WITHIN))
        found = []
        for number, line in head:
            for separator in [each for each in SEPARATORS if each in line] or [_NO_SEPARATOR]:
                with suppress(csv.Error):
                    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                    if columns := find_columns(cells, self._named):
                        found.append(_Layout(separator, cells, number, columns))
        sure = [each for each in found if each.columns.is_unmistakable]
        is_plain = self._path.suffix.lower() == ".txt"
        if is_plain and not sure and not any(each.line == head[0][0] for each in found):
            if not any("\t" in line for _, line in head):
                return None
            found = []
        if not found:
            if not head:
                raise InputError(f"{self._path} is empty.")
            raise no_columns(str(self._path), [head[0][1].strip()], self._named)
        layout = (sure or found)[0]
        names, columns = [key(name) for name in layout.header], layout.columns
        if twice := [name for name in (*columns.texts, columns.label) if name and names.count(name) > 1]:
            raise InputError(f"{self._place(layout.line)}: two columns are called {twice[0]!r}. Rename one.")
        return layout

    def _rows(self, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(_LONGEST_CELL)
        reader = csv.reader(
            islice(lines(self._path), layout.line, None),
            delimiter=layout.separator,
            quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        start = layout.line + 1
        try:
            for cells in reader:
                yield start, cells
                start = layout.line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f'{self._place(start)}: its quotes do not pair up ({error}). Within quotes, write " as "".'
            ) from None

    def _quotes_pair_up(self, layout: _Layout) -> bool:
        """Spreadsheets quote cells in TSV, and most data sets do not: there a quote is part of the text."""
        try:
            return not any("\t" in cell and "\n" in cell for _, cells in self._rows(layout) for cell in cells)
        except InputError:
            return False

    def _cells(self, layout: _Layout) -> Iterator[Example]:
        names = [key(name) for name in layout.header]
        width = max(index for index, name in enumerate(names) if name) + 1
        for line, cells in self._rows(layout):
            if not "".join(cells).strip() or [key(cell) for cell in cells] == names:
                continue
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{self._place(line)}: has more cells than the header's {width}. "
                    f"Put a text that holds {layout.separator!r} in double quotes."
                )
            yield layout.columns.example(dict(zip(names, cells, strict=False)), self._place(line))
