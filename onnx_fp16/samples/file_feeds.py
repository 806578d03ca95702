"""The user's files, of any kind, as the feeds of one graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Role
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.file_batches import TEXTS_A_BATCH
from onnx_fp16.samples.lazy_feeds import Origin, TracedFeed
from onnx_fp16.samples.readers import audio, images, numbers, tables
from onnx_fp16.samples.readers.columns import NamedColumns
from onnx_fp16.samples.readers.npz import read_npy
from onnx_fp16.samples.recipes import Recipes, tokens

_ROWS_A_BATCH = 64
_KNOWN = ", ".join(sorted({".npz", ".npy", *images.SUFFIXES, *audio.SUFFIXES, *numbers.SUFFIXES, ".jsonl"}))


def shown_files(folder: Path) -> list[Path]:
    """At any depth, without hidden files and what macOS adds to an archive."""
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path for path in found if all(map(is_shown, path.relative_to(folder).parts)))


def is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def files_for(folder: Path, recipes: Recipes) -> list[Path]:
    """Those of the first kind that the model takes, so that labels beside photographs are left alone."""
    everything, interface = shown_files(folder), recipes.interface
    kinds: list[Sequence[str]] = [(".npz",), (".npy",)]
    kinds += [images.SUFFIXES] if recipes.image_input or recipes.function else []
    kinds += (
        [(".txt", ".jsonl", ".csv", ".tsv")] if tokens.takes_texts(interface) else [audio.SUFFIXES, (".csv", ".tsv")]
    )
    for suffixes in (*kinds, images.SUFFIXES):
        if found := [path for path in everything if path.suffix.lower() in suffixes]:
            return found
    if not (everything and recipes.function):
        raise InputError(f"{folder} holds no .npz files, and no other samples. Expected: {_KNOWN}.")
    return everything


def feeds_of(path: Path, recipes: Recipes) -> Iterator[TracedFeed]:
    suffix, interface, whole = path.suffix.lower(), recipes.interface, Origin(str(path), str(path))
    if recipes.function:
        yield TracedFeed(recipes.function(path), whole)
    elif suffix in images.SUFFIXES:
        yield TracedFeed(filled_up(recipes.image(path)[0], interface), whole)
    elif suffix in audio.SUFFIXES:
        windows = recipes.sound(path)
        for number, feed in enumerate(windows, 1):
            yield TracedFeed(feed, Origin(f"window {number} of {path}", str(path)) if len(windows) > 1 else whole)
    elif suffix == ".npy":
        yield from _array_feeds(path, interface)
    elif is_table_of_numbers(path, interface):
        table = numbers.NumberTable(path, interface)
        for feed, lines, _ in table.batches(interface.fixed_rows or _ROWS_A_BATCH):
            name = f"lines {lines[0]} to {lines[-1]} of {path}" if len(lines) > 1 else f"line {lines[0]} of {path}"
            yield TracedFeed(filled_up(feed, interface), Origin(name, str(path)))
    elif suffix in tables.SUFFIXES:
        yield from _text_feeds(path, recipes)
    else:
        raise InputError(
            f"{path} is no kind of sample. Expected: {_KNOWN}. For another, give --preprocess FILE.py:NAME."
        )


def is_table_of_numbers(path: Path, interface: Interface) -> bool:
    """Whether a file with this name holds features for this model, and not texts."""
    return path.suffix.lower() in numbers.SUFFIXES and not tokens.takes_texts(interface)


def filled_up(feed: Feed, interface: Interface) -> Feed:
    """For a model with a fixed batch size, the last row is repeated."""
    rows, main = interface.fixed_rows, interface.main
    if not rows or main is None or main.name not in feed or interface.batch_axis(main) != 0:
        return feed
    return {name: values.take(np.minimum(np.arange(rows), len(values) - 1), 0) for name, values in feed.items()}


def only_input(interface: Interface, array: Any, what: str) -> Feed:
    """An array as the feed of a model that has one input. One row gets its batch axis."""
    if len(interface.tensors) != 1:
        raise InputError(
            f"{what} is one array, and the model takes {', '.join(interface.tensors)}. "
            "A sample must be a dict of them, or an .npz file."
        )
    ((name, spec),) = interface.tensors.items()
    return {name: array[None] if array.ndim == len(spec.shape) - 1 else array}


def _array_feeds(path: Path, interface: Interface) -> Iterator[TracedFeed]:
    """A long array is cut into batches."""
    ((name, array),) = only_input(interface, read_npy(path), str(path)).items()
    spec, size = interface.tensors[name], interface.fixed_rows or _ROWS_A_BATCH
    has_rows = array.ndim > 1 and interface.batch_axis(spec) == 0 and spec.role is not Role.STATE
    if not has_rows or len(array) <= size:
        yield TracedFeed({name: np.array(array)}, Origin(str(path), str(path)))
        return
    for start in range(0, len(array), size):
        rows = np.array(array[start : start + size])
        origin = Origin(f"rows {start} to {start + len(rows) - 1} of {path}", str(path))
        yield TracedFeed(filled_up({name: rows}, interface), origin)


def _text_feeds(path: Path, recipes: Recipes) -> Iterator[TracedFeed]:
    is_table = path.suffix.lower() not in (".txt", *tables.JSON_LINES)
    texts: Iterable[Any] = (
        (each.text for each in tables.Table(path, NamedColumns())) if is_table else tables.read_texts(path)
    )
    stream, start = iter(texts), 1
    while batch := list(islice(stream, recipes.texts_in_a_batch(TEXTS_A_BATCH))):
        which = f"texts {start} to {start + len(batch) - 1}" if len(batch) > 1 else f"text {start}"
        yield TracedFeed(recipes.texts(batch), Origin(f"{which} of {path}", str(path)))
        start += len(batch)
