"""Text files with one example a line: plain text, or JSON Lines. `tables.py` adds columns and labels to these."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx_fp16.errors import InputError

SUFFIXES = (".txt", ".jsonl")

Text = str | tuple[str, str]
"""One text, or a pair such as a question and its context."""

_PAIR_KEYS = (("text", "text_pair"), ("question", "context"), ("sentence1", "sentence2"))
_SINGLE_KEYS = ("text", "sentence", "prompt")


def lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, with their endings as they were saved."""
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


def read_texts(path: Path) -> list[Text]:
    """The texts of a file of samples. Samples need no labels, so a record without text is skipped."""
    texts: list[Text]
    if path.suffix.lower() == ".jsonl":
        texts = [_text_of(record, f"{path}, line {number}") for number, record in json_lines(path)]
    else:
        texts = [line.strip() for _, line in filled_lines(path)]
    if not any(texts):
        raise InputError(f"{path} holds no text. Expected one example a line.")
    return [text for text in texts if text]


def _text_of(record: Any, place: str) -> Text:
    fields = record if isinstance(record, dict) else {"text": record}
    texts = {key.lower(): (value or "").strip() for key, value in fields.items() if isinstance(value, str | None)}
    for first, second in _PAIR_KEYS:
        if texts.get(first) and texts.get(second):
            return texts[first], texts[second]
    for key in _SINGLE_KEYS:
        if key in texts:
            return texts[key]
    expected = ", ".join([*_SINGLE_KEYS, *(" with ".join(pair) for pair in _PAIR_KEYS)])
    raise InputError(f"{place} has no text. Expected a string, or an object with one of: {expected}.")
