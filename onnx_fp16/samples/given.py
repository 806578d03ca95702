"""What a caller passes as `samples`: feeds, files and folders.

One graph reads them through `read_samples`. A model folder or a torch module, whose graph does not exist yet, reads
them through `one_by_one`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from onnx_fp16 import files
from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.graph.io import feedable_inputs
from onnx_fp16.interface import Interface
from onnx_fp16.interface.conform import check_shapes, conform
from onnx_fp16.runtime.feeds import Feed, as_array
from onnx_fp16.samples.file_feeds import feeds_of, files_for, only_input, shown_files
from onnx_fp16.samples.lazy_feeds import LazyFeeds, Origin, TracedFeed, with_origin_of
from onnx_fp16.samples.readers import audio, images, texts
from onnx_fp16.samples.readers.columns import LABELS, key
from onnx_fp16.samples.readers.npz import npz_files, read_npz
from onnx_fp16.samples.recipes import Recipes, users_function
from onnx_fp16.storage.scratch import Scratch

SampleSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""A feed, a file, a folder, or any iterable of these. An iterable may also give arrays, alone or with their labels."""

_KNOWN_SUFFIXES = {".npz", *texts.SUFFIXES, *images.SUFFIXES, *audio.SUFFIXES}
_LABELS = {*LABELS, "targets", "y", "softlabel", "softlabels"}
_EXPECTED = f"Expected: {', '.join(sorted(_KNOWN_SUFFIXES))}."


class Given(NamedTuple):
    origin: Origin
    feed: Feed


class GivenForFolder(NamedTuple):
    feeds: LazyFeeds
    files: list[Path]
    """Those that a preprocessor has to read."""


def read_samples(
    source: SampleSource, model: ModelProto, recipes: Recipes, unused: Collection[str] = ()
) -> Iterator[Given]:
    """Each feed is in the model's types. The samples may also hold labels, and values for the `unused` names."""
    inputs = {value.name for value in feedable_inputs(model)}

    def only_inputs(values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value for name, value in values.items() if name in inputs or not (name in unused or is_label(name))
        }

    count = 0
    for count, item in enumerate(_feeds_and_archives(source, recipes), 1):
        if isinstance(item, Path):
            origin = Origin(str(item), str(item))
            values = read_npz(item, lambda shapes: check_shapes(only_inputs(shapes), model))
        else:
            origin, values = item.origin if isinstance(item, TracedFeed) else Origin(f"sample {count}"), dict(item)
        try:
            feed = conform(only_inputs(values), model)
        except InputError as error:
            raise InputError(f"{origin.name}: {error}") from None
        yield Given(origin, feed)
    if not count:
        raise InputError("The samples are empty. Give at least one, or none at all for synthetic ones.")


def is_label(name: object) -> bool:
    return key(name) in _LABELS


def is_one_example(item: Any) -> bool:
    """Whether this is arrays that belong together, as a DataLoader gives them, and not a list of samples."""
    if not isinstance(item, list | tuple) or not item:
        return False
    has_labels = (
        len(item) == 2 and isinstance(item[0], Mapping) and not isinstance(item[1], Mapping | str | os.PathLike)
    )
    return hasattr(item[0], "shape") or has_labels


def by_position(item: Sequence[Any], interface: Interface) -> tuple[Mapping[str, Any], Any]:
    """The inputs of one example, and its labels or None."""
    if isinstance(item[0], Mapping):
        return item[0], item[1]
    names = list(interface.tensors)
    if len(item) not in (len(names), len(names) + 1):
        raise InputError(f"A sample has {len(item)} arrays, and the model takes {', '.join(names)}. Give dicts.")
    return dict(zip(names, item, strict=False)), item[-1] if len(item) > len(names) else None


def named_paths(samples: object) -> list[Path]:
    """The files that `samples` names, those in its folders too. An iterator is left alone, or it would be used up."""
    items = samples if isinstance(samples, list | tuple) else [samples]
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    found = [file for path in paths for file in (_sample_files_in(path) if os.path.isdir(path) else [path])]  # noqa: PTH112
    files.note_read(*found)  # Even where the settings leave them unread, they are the user's samples.
    return found


def one_by_one(samples: Any, function: Callable[[Path], Feed] | None = None) -> Iterator[Any]:
    """The samples, with each folder's files in its place and each `.npz` read. The user's `function` reads any file."""
    is_one = isinstance(samples, str | os.PathLike | Mapping) or hasattr(samples, "shape")
    number = 0
    for number, item in enumerate([samples] if is_one or not isinstance(samples, Iterable) else samples, 1):
        if isinstance(item, str | os.PathLike) and function:
            given = Path(item)
            for path in (_sample_files_in(given) or shown_files(given)) if given.is_dir() else [given]:
                yield TracedFeed(function(path), Origin(str(path), str(path)))
        elif isinstance(item, str | os.PathLike):
            for path in _files(Path(item)):
                is_archive = path.suffix.lower() == ".npz"
                yield TracedFeed(read_npz(path), Origin(str(path), str(path))) if is_archive else path
        else:
            yield TracedFeed(item, Origin(f"sample {number}")) if isinstance(item, Mapping) else item
    if not number:
        raise InputError("samples is empty. Give at least one, or leave it out.")


def for_a_folder(samples: Any, config: OptimizationConfig, scratch: Scratch) -> GivenForFolder:
    given, function = GivenForFolder(LazyFeeds(), []), users_function(config)
    if config.preprocess and not function:
        raise InputError("A model folder brings its own preprocessor, so there --preprocess takes only FILE.py:NAME.")
    for item in one_by_one(samples, function):
        item = item[0] if is_one_example(item) and isinstance(item[0], Mapping) else item
        if isinstance(item, Path):
            given.files.append(item)
        elif isinstance(item, Mapping):
            given.feeds.store(
                as_feed(with_origin_of(item, {n: v for n, v in item.items() if not is_label(n)})), scratch
            )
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


def _feeds_and_archives(source: Any, recipes: Recipes, is_whole: bool = True) -> Iterator[Path | Mapping[str, Any]]:
    if isinstance(source, Mapping):
        yield source
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        if not os.path.exists(path):  # noqa: PTH110  (Path raises on a long text that was taken for a name)
            raise InputError(f"{str(path)[:200]}: cannot be read: No such file or folder.")
        for file in (npz_files(path) or files_for(path, recipes)) if path.is_dir() else [path]:
            is_archive = file.suffix.lower() == ".npz" and not recipes.function
            yield from [file] if is_archive else feeds_of(file, recipes)
    elif is_one_example(source) and not (is_whole and isinstance(source, list)):
        yield by_position(source, recipes.interface)[0]
    elif hasattr(source, "shape") and not hasattr(source, "columns"):
        yield only_input(recipes.interface, as_array("sample", source), "The sample")
    elif isinstance(source, Iterable) and not hasattr(source, "shape") and not isinstance(source, bytes):
        for item in source:
            yield from _feeds_and_archives(item, recipes, is_whole=False)
    else:
        raise InputError(f"A sample must be a dict of arrays by input name, or a path; got {type(source).__name__}.")
