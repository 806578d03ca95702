"""What a caller passes as `samples`: feeds, files and folders.

One graph takes feeds and `.npz` files, through `read_samples`. A model with a preprocessor, or a torch module,
takes other kinds too, through `one_by_one`.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.interface.conform import check_shapes, conform
from onnx_fp16.runtime.feeds import Feed, as_array
from onnx_fp16.samples.lazy_feeds import LazyFeeds, Origin, TracedFeed, with_origin_of
from onnx_fp16.samples.readers import audio, images, texts
from onnx_fp16.samples.readers.npz import npz_files, read_npz
from onnx_fp16.storage.scratch import Scratch

SampleSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""A feed, an `.npz` file, a folder of those, or any iterable of these."""

_KNOWN_SUFFIXES = {".npz", *texts.SUFFIXES, *images.SUFFIXES, *audio.SUFFIXES}
_EXPECTED = f"Expected: {', '.join(sorted(_KNOWN_SUFFIXES))}."


class Given(NamedTuple):
    origin: Origin
    feed: Feed


class GivenForFolder(NamedTuple):
    feeds: LazyFeeds
    files: list[Path]
    """Those that a preprocessor has to read."""


def read_samples(source: SampleSource, model: ModelProto, unused: Collection[str] = ()) -> Iterator[Given]:
    """Each feed is in the model's types. The samples may also hold values for the `unused` names."""

    def without_unused(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in unused}

    count = 0
    for count, item in enumerate(_feeds_and_files(source), 1):
        if isinstance(item, Path):
            origin = Origin(str(item), str(item))
            values = read_npz(item, lambda shapes: check_shapes(without_unused(shapes), model))
        else:
            origin, values = item.origin if isinstance(item, TracedFeed) else Origin(f"sample {count}"), dict(item)
        try:
            feed = conform(without_unused(values), model)
        except InputError as error:
            raise InputError(f"{origin.name}: {error}") from None
        yield Given(origin, feed)
    if not count:
        raise InputError("The samples are empty. Give at least one, or none at all for synthetic ones.")


def named_paths(samples: object) -> list[Path]:
    """The files that `samples` names, those in its folders too. An iterator is left alone, or it would be used up."""
    items = samples if isinstance(samples, list | tuple) else [samples]
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    found = [file for path in paths for file in (_sample_files_in(path) if os.path.isdir(path) else [path])]  # noqa: PTH112
    files.note_read(*found)  # Even where the settings leave them unread, they are the user's samples.
    return found


def one_by_one(samples: Any) -> Iterator[Any]:
    """The samples, with each folder's files in its place and each `.npz` read."""
    is_one = isinstance(samples, str | os.PathLike | Mapping) or hasattr(samples, "shape")
    number = 0
    for number, item in enumerate([samples] if is_one or not isinstance(samples, Iterable) else samples, 1):
        if isinstance(item, str | os.PathLike):
            for path in _files(Path(item)):
                is_archive = path.suffix.lower() == ".npz"
                yield TracedFeed(read_npz(path), Origin(str(path), str(path))) if is_archive else path
        else:
            yield TracedFeed(item, Origin(f"sample {number}")) if isinstance(item, Mapping) else item
    if not number:
        raise InputError("samples is empty. Give at least one, or leave it out.")


def for_a_folder(samples: Any, scratch: Scratch) -> GivenForFolder:
    given = GivenForFolder(LazyFeeds(), [])
    for item in one_by_one(samples):
        if isinstance(item, Path):
            given.files.append(item)
        elif isinstance(item, Mapping):
            given.feeds.store(as_feed(item), scratch)
        else:
            raise InputError(f"A sample must be a path or a dict of inputs, not {type(item).__name__}.")
    return given


def as_feed(values: Mapping[str, Any]) -> Feed:
    """Arrays from arrays, tensors or nested lists, with every float in fp32."""
    feed = {}
    for name, value in values.items():
        array = as_array(name, value)
        if array.dtype.kind not in "fiub":
            raise InputError(f"The sample's {name!r} should be an array of numbers, not {type(value).__name__}.")
        feed[name] = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
    return with_origin_of(values, feed)


def _files(path: Path) -> list[Path]:
    if os.path.isfile(path):  # noqa: PTH113  (Path raises on a long text that was taken for a name)
        if path.suffix.lower() not in _KNOWN_SUFFIXES:
            raise InputError(f"{path} is no kind of sample. {_EXPECTED}")
        return [path]
    if not os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"There is no sample file {str(path)[:200]!r}. Texts go in a .txt file, one a line.")
    found = _sample_files_in(path)
    if not found:
        raise InputError(f"{path} holds no samples. {_EXPECTED}")
    return found


def _sample_files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("[!.]*") if file.suffix.lower() in _KNOWN_SUFFIXES)


def _feeds_and_files(source: Any) -> Iterator[Path | Mapping[str, Any]]:
    if isinstance(source, Mapping):
        yield source
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        archives = npz_files(path) if path.is_dir() else [path]
        if not archives:
            raise InputError(f"{path} holds no .npz files.")
        yield from archives
    elif isinstance(source, Iterable) and not hasattr(source, "shape") and not isinstance(source, bytes):
        for item in source:
            yield from _feeds_and_files(item)
    else:
        raise InputError(f"A sample must be a dict of arrays by input name, or a path; got {type(source).__name__}.")
