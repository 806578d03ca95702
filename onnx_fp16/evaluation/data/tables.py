"""CSV, TSV and JSON Lines files of texts, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.batch import Options
from onnx_fp16.evaluation.data.columns import Columns, Example, find_columns, key, no_columns

JSON_LINES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *JSON_LINES)

_SEPARATORS = ",;\t|"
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

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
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
        return (Example(self._place(number), line.strip()) for number, line in self._filled_lines())

    def _place(self, line: int) -> str:
        return f"{self._path.name}, line {line}"

    def _lines(self) -> Iterator[str]:
        advice = "Save it as UTF-8 (in Excel: CSV UTF-8)."
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as stream:
                for line in stream:
                    if "\0" in line:
                        raise InputError(f"{self._path} holds NUL bytes, so it is UTF-16 or not text. {advice}")
                    yield line
        except UnicodeDecodeError:
            raise InputError(f"{self._path} is not UTF-8 text. {advice}") from None

    def _filled_lines(self) -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in enumerate(self._lines(), 1) if line.strip())

    def _records(self) -> Iterator[Example]:
        for number, line in self._filled_lines():
            place = self._place(number)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place}: is not JSON Lines, which has one object a line: {error}.") from None
            if not isinstance(record, dict | str):
                raise InputError(f'{place}: expected one object a line, such as {{"text": "...", "label": 1}}.')
            fields = record if isinstance(record, dict) else {"text": record}
            self.columns = self.columns or find_columns(list(fields), self._options)
            if not self.columns:
                raise no_columns(place, list(fields), self._options)
            yield self.columns.example(fields, place)

    def _find_layout(self) -> _Layout | None:
        """The header is the first line that names the columns, so it also tells the separator."""
        lines = list(islice(self._filled_lines(), _HEADER_WITHIN))
        found = []
        for number, line in lines:
            for separator in [each for each in _SEPARATORS if each in line] or [_NO_SEPARATOR]:
                with suppress(csv.Error):
                    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                    if columns := find_columns(cells, self._options):
                        found.append(_Layout(separator, cells, number, columns))
        sure = [each for each in found if each.columns.is_unmistakable]
        is_plain = self._path.suffix.lower() == ".txt"
        if is_plain and not sure and not any(each.line == lines[0][0] for each in found):
            if not any("\t" in line for _, line in lines):
                return None
            found = []
        if not found:
            if not lines:
                raise InputError(f"{self._path} is empty.")
            raise no_columns(str(self._path), [lines[0][1].strip()], self._options)
        layout = (sure or found)[0]
        names, columns = [key(name) for name in layout.header], layout.columns
        if twice := [name for name in (*columns.texts, columns.label) if name and names.count(name) > 1]:
            raise InputError(f"{self._place(layout.line)}: two columns are called {twice[0]!r}. Rename one.")
        return layout

    def _rows(self, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(_LONGEST_CELL)
        reader = csv.reader(
            islice(self._lines(), layout.line, None),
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
