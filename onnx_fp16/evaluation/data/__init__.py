"""The user's data as a stream of batches. A format has a reader in `samples/readers`, and a branch in `open_data`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.batch import Data, Options
from onnx_fp16.evaluation.data.images import image_data
from onnx_fp16.evaluation.data.iterables import python_batches
from onnx_fp16.evaluation.data.texts import text_batches
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.samples.readers import tables
from onnx_fp16.samples.readers.npz import npz_files


def check_source(source: Any) -> None:
    """What can be said before a model is fetched or exported."""
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Iterable) or isinstance(source, bytes):
            raise InputError(f"The data must be a path or an iterable, not {type(source).__name__}.")
        return
    path = Path(source)
    files.note_read(path)
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    if not path.is_dir() and path.suffix.lower() not in (".npz", *tables.SUFFIXES):
        raise InputError(
            f"{path}: the data must be .npz, .csv, .tsv, .jsonl, .txt or a folder. Save a workbook as CSV UTF-8."
        )


def open_data(source: Any, subject: Subject, options: Options) -> Data:
    if not isinstance(source, str | os.PathLike):
        is_pair = isinstance(source, tuple) and len(source) == 2 and hasattr(source[1], "shape")
        is_one = is_pair or isinstance(source, Mapping) or getattr(source, "ndim", 0) > 1
        if hasattr(source, "to_dict") and hasattr(source, "columns"):  # A data frame iterates over its header.
            source, is_one = source.to_dict("records"), False
        return Data(python_batches([source] if is_one else source, subject, options))
    path = Path(source)
    if path.is_dir():
        feeds = npz_files(path)
        return Data(python_batches(feeds, subject, options)) if feeds else image_data(path, subject, options.batch_size)
    if path.suffix.lower() == ".npz":
        return Data(python_batches([path], subject, options))
    table = tables.Table(path, options.columns)
    notes = []
    if columns := table.columns:
        labels = f"labels from {columns.label!r}" if columns.label else "no labels (--label-column names their column)"
        notes.append(f"Texts from {' and '.join(map(repr, columns.texts))}, {labels}.")
    return Data(text_batches(table, subject, options.batch_size), table.rows, tuple(notes))
