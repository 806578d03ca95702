"""The lines of a text file, plain or as JSON Lines. `tables.py` finds the examples in them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx_fp16 import files
from onnx_fp16.errors import InputError

SUFFIXES = (".txt", ".jsonl")

Text = str | tuple[str, str]
"""One text, or a pair such as a question and its context."""


def lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, with their endings as they were saved."""
    files.note_read(path)
    advice = "Save it as UTF-8 (in Excel: CSV UTF-8)."
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            for line in stream:
                if "\0" in line:
                    raise InputError(f"{path} holds NUL bytes, so it is UTF-16 or not text. {advice}")
                yield line
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. {advice}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            yield number, line


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """The value on each line that is not blank, with the line's number."""
    for number, line in filled_lines(path):
        try:
            yield number, json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not JSON Lines, which has one value a line: {error}.") from None
