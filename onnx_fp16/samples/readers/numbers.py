"""A CSV of numbers, as the inputs of a tabular model."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Input
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.readers.columns import LABELS, key
from onnx_fp16.samples.readers.texts import filled_lines, lines

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

_SEPARATORS = "\t;|, "  # In this order, since a comma may be a decimal mark, and a space part of a cell.
_FIRST_LINES = 50
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_TRUTH = {"true": 1.0, "false": 0.0}
_INDEX = re.compile(r"|unnamed\d*|index|id|row")


class Batch(NamedTuple):
    feed: Feed
    lines: list[int]
    labels: np.ndarray | None


class NumberTable:
    """The model takes either one matrix with a column for each feature, or one input for each named column."""

    def __init__(self, path: Path, interface: Interface, label: str | None = None) -> None:
        self._path, self._specs = path, list(interface.tensors.values())
        first = [text for _, text in islice(filled_lines(path), _FIRST_LINES)]
        if not first:
            raise InputError(f"{path} is empty.")
        self._separator = next((each for each in _SEPARATORS if each in first[-1].strip()), ",")
        head = list(islice(self._rows(), _FIRST_LINES))
        self._first_line, self._header, self._width = self._find_header(head)
        self._label = self._label_column(label)
        self._columns = self._input_columns()

    @property
    def label_name(self) -> str | None:
        return None if self._label is None else self._header[self._label]

    def batches(self, size: int) -> Iterator[Batch]:
        rows = ((line, cells) for line, cells in self._rows() if line >= self._first_line and cells != self._header)
        while chunk := list(islice(rows, size)):
            for line, cells in chunk:
                if len(cells) > self._width:
                    raise InputError(
                        f"{self._place(line)} has {len(cells)} cells, and the other rows have {self._width}."
                    )
                cells += [""] * (self._width - len(cells))
            feed = {spec.name: self._values(spec, chunk) for spec in self._specs}
            labels = None if self._label is None else np.array([self._plain(cells[self._label]) for _, cells in chunk])
            yield Batch(feed, [line for line, _ in chunk], labels)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Those that are not empty, without the empty cells at their ends."""
        reader = csv.reader(lines(self._path), delimiter=self._separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{self._place(reader.line_num)} cannot be read as CSV: {error}.") from None

    def _find_header(self, head: Sequence[tuple[int, list[str]]]) -> tuple[int, list[str], int]:
        """The line at which the data starts, the header if there is one, and the number of columns."""
        names = {key(spec.name) for spec in self._specs}
        for line, cells in head:
            if names <= set(map(key, cells)) and not self._takes_matrix:
                return line + 1, cells, len(cells)
        with_numbers = [(line, cells) for line, cells in head if 2 * sum(map(_is_number, cells)) >= len(cells)]
        if not with_numbers:
            raise InputError(f"{self._path} holds no row of numbers.")
        ((width, _),) = Counter(len(cells) for _, cells in with_numbers).most_common(1)
        start, first = next((line, cells) for line, cells in with_numbers if 2 * len(cells) > width)
        numbered = [cell for cell in first if _is_number(cell)]
        if len(numbered) > 1 and numbered == list(map(str, range(len(numbered)))):  # pandas names columns so.
            return start + 1, first, max(width, len(first))
        above = [cells for line, cells in head if line < start]
        while len(above) > 1 and len(above[-2]) >= width and any(map(_is_number, above[-1])):  # A faulty first row.
            start = [line for line, _ in head if line < start][-1]
            above.pop()
        header = above[-1] if above and len(above[-1]) >= width else []
        return start, header, max(width, len(header))

    @property
    def _takes_matrix(self) -> bool:
        return len(self._specs) == 1 and self._specs[0].dtype.kind != "O" and self._specs[0].shape[1:] not in ((), (1,))

    def _label_column(self, named: str | None) -> int | None:
        keys, inputs = list(map(key, self._header)), {key(spec.name) for spec in self._specs}
        if named and key(named) not in keys:
            raise InputError(f"{self._path} has no column {named!r}.")
        if not named and self._takes_matrix and self._features == self._width:
            return None
        wanted = [key(named)] if named else [name for name in (*LABELS, "y") if name not in inputs]
        return next((keys.index(name) for name in wanted if name in keys), None)

    @property
    def _features(self) -> int | None:
        sizes = self._specs[0].shape[1:]
        return int(np.prod(sizes)) if all(isinstance(size, int) for size in sizes) else None  # type: ignore[arg-type]

    def _input_columns(self) -> dict[str, list[int]]:
        keys = list(map(key, self._header))
        if not self._takes_matrix and all(key(spec.name) in keys for spec in self._specs):
            return {spec.name: [keys.index(key(spec.name))] for spec in self._specs}
        if len(self._specs) > 1:
            missing = next(spec.name for spec in self._specs if key(spec.name) not in keys)
            raise InputError(f"{self._path} needs a header with a column for each input, and has none for {missing!r}.")
        columns = [at for at in range(self._width) if at != self._label]
        if keys and len(columns) != self._features and _INDEX.fullmatch(keys[0]):
            columns = columns[1:]
        if self._features not in (None, len(columns)):
            advice = "Remove the others, or call the column of labels `label`." if len(columns) > self._features else ""
            problem = f"{self._path} has {len(columns)} columns, and {self._specs[0].name!r} takes {self._features}."
            raise InputError(f"{problem} {advice}".strip())
        return {self._specs[0].name: columns}

    def _values(self, spec: Input, rows: Sequence[tuple[int, list[str]]]) -> np.ndarray:
        columns = self._columns[spec.name]
        if spec.dtype.kind == "O":
            values = np.array([[cells[at] for at in columns] for _, cells in rows], object)
        else:
            values = np.array([[self._number(line, at, cells[at]) for at in columns] for line, cells in rows])
        sizes = [size if isinstance(size, int) else -1 for size in spec.shape[1:]]
        if sizes.count(-1) > 1:
            raise InputError(f"A row of {self._path} does not say what shape {spec.name!r} has. Give .npz feeds.")
        return values.reshape(len(rows), *sizes)

    def _number(self, line: int, column: int, cell: str) -> float:
        if not _is_number(cell):
            named = repr(self._header[column]) if self._header else column + 1
            found = f"holds {cell[:40]!r}" if cell else "is empty"
            raise InputError(f"{self._place(line)}: column {named} {found}, where the model takes a number.")
        if self._separator == "," and "," in cell:
            raise InputError(f"{self._place(line)}: the comma in {cell!r} may mark decimals or thousands. Use a point.")
        return _TRUTH[cell.lower()] if cell.lower() in _TRUTH else float(self._plain(cell))

    def _plain(self, cell: str) -> str:
        return cell.replace(",", ".") if _NUMBER.fullmatch(cell) else cell

    def _place(self, line: int) -> str:
        return f"{self._path.name}, line {line}"


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _TRUTH
