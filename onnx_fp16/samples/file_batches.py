"""The user's text, image and sound files, as batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from onnx_fp16.errors import InputError, warn
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.lazy_feeds import LazyFeeds, Origin, TracedFeed
from onnx_fp16.samples.preprocessing import Modality, Preprocessor
from onnx_fp16.samples.readers import audio, images, tables, texts

SUFFIXES: dict[Modality, tuple[str, ...]] = {"text": texts.SUFFIXES, "image": images.SUFFIXES, "audio": audio.SUFFIXES}

TEXTS_A_BATCH = 4


def file_batches(
    paths: Sequence[Path], preprocessor: Preprocessor, modality: Modality, *, generates: bool
) -> LazyFeeds:
    """Batches of the examples in `paths`, which must be of the model's `modality`."""
    for path in paths:
        if path.suffix.lower() not in SUFFIXES[modality]:
            expected = ", ".join((*SUFFIXES[modality], ".npz"))
            raise InputError(f"{path} is no sample for a model that takes {modality}. Expected: {expected}.")
    if modality == "text":
        return LazyFeeds(make for path in paths for make in _text_batches(path, preprocessor, generates))
    read = preprocessor.images if modality == "image" else preprocessor.audio
    return LazyFeeds(partial(_traced, partial(read, [path]), Origin(str(path), str(path))) for path in paths)


def _text_batches(path: Path, preprocessor: Preprocessor, generates: bool) -> Iterator[Callable[[], Feed]]:
    examples = tables.read_texts(path)
    if preprocessor.folder.scores_pairs and all(isinstance(each, str) for each in examples):
        warn(
            f"{path} has single texts, and a model with one score as a rule takes a query and a passage. "
            'Give pairs in a .jsonl file, as {"text": ..., "text_pair": ...}.'
        )
    for start in range(0, len(examples), TEXTS_A_BATCH):
        batch = examples[start : start + TEXTS_A_BATCH]
        which = f"texts {start + 1} to {start + len(batch)}" if len(batch) > 1 else f"text {start + 1}"
        tokenise = partial(preprocessor.texts, batch, padding_side="left" if generates else None)
        yield partial(_traced, tokenise, Origin(f"{which} of {path}", str(path)))


def _traced(make: Callable[[], Feed], origin: Origin) -> Feed:
    return TracedFeed(make(), origin)
