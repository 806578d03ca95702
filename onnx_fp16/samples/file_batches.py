"""The user's text, image and sound files, as batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from onnx_fp16.errors import InputError, warn
from onnx_fp16.runtime.feeds import Feed, spread
from onnx_fp16.samples.preprocessing import Modality, Preprocessor
from onnx_fp16.samples.readers import audio, images, tables, texts

SUFFIXES: dict[Modality, tuple[str, ...]] = {"text": texts.SUFFIXES, "image": images.SUFFIXES, "audio": audio.SUFFIXES}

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
    examples = _spread([text for path in paths for text in tables.read_texts(path)], size=lambda text: len(str(text)))
    return [
        preprocessor.texts(examples[start : start + _TEXTS_A_BATCH], padding_side="left" if generates else None)
        for start in range(0, len(examples), _TEXTS_A_BATCH)
    ]


def _spread(examples: Sequence[T], size: Callable[[T], int] | None = None) -> list[T]:
    """All of `examples`, or an even selection that includes the shortest and the longest."""
    if len(examples) <= _MOST_EXAMPLES:
        return list(examples)
    warn(f"Using {_MOST_EXAMPLES} of the {len(examples)} examples, evenly spread. Give .npz feeds to use more.")
    return spread(sorted(examples, key=size) if size else examples, _MOST_EXAMPLES)
