"""A folder of files with a `metadata.csv` that labels them, as Hugging Face's datasets have it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_fp16.errors import InputError
from onnx_fp16.samples.readers.tables import records

_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")


class Row(NamedTuple):
    name: str
    file: Path
    value: str


def find(folder: Path) -> Path | None:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return next((path for path in files if path.name.lower() in _NAMES), None)


def rows(folder: Path, column: Sequence[str]) -> list[Row]:
    """`column` holds the names that the column of labels may have."""
    path = find(folder)
    assert path
    found = records(path, ("file_name", "file", "path"), column)
    return [Row(name, file_in(folder, name, place), value) for place, (name, value), _ in found]


def file_in(folder: Path, name: str, place: str) -> Path:
    file = folder / name.replace("\\", "/")
    if not file.is_file():
        raise InputError(f"{place}: there is no file {name!r} in {folder}.")
    return file
