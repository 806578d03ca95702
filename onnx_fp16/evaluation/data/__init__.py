"""The user's data as a stream of batches. A format has a reader in `samples/readers`, and a branch in `open_data`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from onnx_fp16 import files
from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.batch import Data, Options
from onnx_fp16.evaluation.data.images import image_data, images_in
from onnx_fp16.evaluation.data.iterables import python_batches
from onnx_fp16.evaluation.data.sample_files import file_data, table_data
from onnx_fp16.evaluation.data.texts import text_batches
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.file_feeds import is_table_of_numbers
from onnx_fp16.samples.readers import tables
from onnx_fp16.samples.readers.audio import SUFFIXES as SOUNDS
from onnx_fp16.samples.readers.images import SUFFIXES as IMAGES
from onnx_fp16.samples.readers.npz import npz_files


def check_source(source: Any, config: OptimizationConfig) -> None:
    """What can be said before a model is fetched or exported."""
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Iterable) or isinstance(source, bytes):
            raise InputError(f"The data must be a path or an iterable, not {type(source).__name__}.")
        return
    path = Path(source)
    files.note_read(path)
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    known = (".npz", ".npy", *tables.SUFFIXES, *IMAGES, *SOUNDS)
    if not path.is_dir() and path.suffix.lower() not in known and not config.preprocess:
        raise InputError(
            f"{path}: the data must be .npz, .npy, .csv, .tsv, .jsonl, .txt, an image, a sound or a folder. "
            "Save a workbook as CSV UTF-8."
        )


def open_data(source: Any, subject: Subject, options: Options) -> Data:
    if not isinstance(source, str | os.PathLike):
        is_pair = isinstance(source, tuple) and len(source) == 2 and hasattr(source[1], "shape")
        is_one = is_pair or isinstance(source, Mapping) or getattr(source, "ndim", 0) > 1
        if hasattr(source, "to_dict") and hasattr(source, "columns"):  # A data frame iterates over its header.
            source, is_one = source.to_dict("records"), False
        return Data(python_batches([source] if is_one else source, subject, options))
    path = Path(source)
    if path.is_dir() and (archives := npz_files(path)):
        return Data(python_batches(archives, subject, options))
    if path.is_dir() and images_in(path, "**/*"):
        return image_data(path, subject, options.batch_size)
    if path.suffix.lower() == ".npz":
        return Data(python_batches([path], subject, options))
    if path.is_dir() or subject.recipes.function or path.suffix.lower() not in tables.SUFFIXES:
        return file_data(path, subject, options.batch_size)
    if is_table_of_numbers(path, subject.interface):
        return table_data(path, subject, options)
    table = tables.Table(path, options.columns)
    notes = []
    if columns := table.columns:
        labels = f"labels from {columns.label!r}" if columns.label else "no labels (--label-column names their column)"
        notes.append(f"Texts from {' and '.join(map(repr, columns.texts))}, {labels}.")
    return Data(text_batches(table, subject, options.batch_size), table.rows, tuple(notes))


def single_rows(source: Any, subject: Subject, options: Options) -> Iterator[tuple[str, tuple[Feed, int], Any]]:
    """Each row's place, a feed with its index in that, and its label or None."""
    for batch in open_data(source, subject, Options(1, options.columns)).batches:
        for row, place in enumerate(batch.places):
            yield place, (batch.feed, row), None if batch.labels is None else batch.labels[row]
