"""The user's text, image and sound files, as batches."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from onnx_fp16.errors import InputError, warn
from onnx_fp16.export.preprocessing import Feed, Modality, Preprocessor, Text

SUFFIXES: dict[Modality, tuple[str, ...]] = {
    "text": (".txt", ".jsonl"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".ogg", ".mp3"),
}
_TEXT_KEYS = (("text", "text_pair"), ("question", "context"), ("sentence1", "sentence2"))
_SINGLE_KEYS = ("text", "sentence", "prompt")
_TEXTS_A_BATCH = 4
# Every sample, with a decoder's cache, is held in memory and run many times.
_MOST_EXAMPLES = 64

T = TypeVar("T")


def file_batches(
    paths: Sequence[Path], preprocessor: Preprocessor, modality: Modality, *, generates: bool
) -> list[Feed]:
    """Batches of the examples in `paths`, which must be of the model's `modality`."""
    for path in paths:
        if path.suffix.lower() not in SUFFIXES[modality]:
            expected = ", ".join((*SUFFIXES[modality], ".npz"))
            raise InputError(f"{path} is no sample for a model that takes {modality}. Expected: {expected}.")
    if modality == "image":
        return [preprocessor.images([path]) for path in _spread(paths)]
    if modality == "audio":
        return [preprocessor.audio([path]) for path in _spread(paths)]
    texts = _spread([text for path in paths for text in read_texts(path)], size=lambda text: len(str(text)))
    return [
        preprocessor.texts(texts[start : start + _TEXTS_A_BATCH], padding_side="left" if generates else None)
        for start in range(0, len(texts), _TEXTS_A_BATCH)
    ]


def read_texts(path: Path) -> list[Text]:
    """The examples of a `.txt` or `.jsonl` file: one for each line that is not blank."""
    try:
        content = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} could not be read as UTF-8 text: {error}. Save it as UTF-8.") from error
    if "\0" in content:
        raise InputError(f"{path} holds NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.")
    lines = [(number, line.strip()) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    is_json = path.suffix.lower() == ".jsonl"
    texts = [_parse_record(line, f"{path}, line {number}") if is_json else line for number, line in lines]
    if not any(texts):
        raise InputError(f"{path} holds no text. Expected one example a line.")
    return [text for text in texts if text]


def _parse_record(line: str, place: str) -> Text:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise InputError(f"{place} is not JSON: {error}. Expected one JSON value a line.") from error
    fields = {k.lower(): v for k, v in record.items()} if isinstance(record, dict) else {"text": record}
    texts = {key: (value or "").strip() for key, value in fields.items() if isinstance(value, str | None)}
    for first, second in _TEXT_KEYS:
        if texts.get(first) and texts.get(second):
            return texts[first], texts[second]
    for key in _SINGLE_KEYS:
        if key in texts:
            return texts[key]
    expected = ", ".join([*_SINGLE_KEYS, *(" with ".join(pair) for pair in _TEXT_KEYS)])
    raise InputError(f"{place} has no text. Expected a string, or an object with one of: {expected}.")


def _spread(examples: Sequence[T], size: Callable[[T], int] | None = None) -> list[T]:
    """All of `examples`, or an even selection that includes the shortest and the longest."""
    if len(examples) <= _MOST_EXAMPLES:
        return list(examples)
    warn(f"Using {_MOST_EXAMPLES} of the {len(examples)} examples, evenly spread. Give .npz feeds to use more.")
    ordered = sorted(examples, key=size) if size else examples
    return [ordered[index * (len(ordered) - 1) // (_MOST_EXAMPLES - 1)] for index in range(_MOST_EXAMPLES)]
