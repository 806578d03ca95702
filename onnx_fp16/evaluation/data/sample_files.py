"""Data that is read as samples are: tables of numbers, sounds, arrays, and what the user's own function prepares."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnx_fp16.evaluation.data.arrays import split
from onnx_fp16.evaluation.data.batch import Batch, Data, Options
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.samples.file_feeds import feeds_of, files_for, filled_up
from onnx_fp16.samples.readers.numbers import NumberTable


def table_data(path: Path, subject: Subject, options: Options) -> Data:
    interface = subject.interface
    table = NumberTable(path, interface, options.columns.label)
    size = interface.fixed_rows or options.batch_size
    rows = sum(len(each.lines) for each in table.batches(size))  # So a fault is found before any model runs.
    batches = (
        Batch(interface.feed(filled_up(feed, interface)), [f"{path.name}, line {line}" for line in lines], labels)
        for feed, lines, labels in table.batches(size)
    )
    labels = (
        f"Labels from {table.label_name!r}." if table.label_name else "No labels (--label-column names their column)."
    )
    return Data(batches, rows, (labels,))


def file_data(path: Path, subject: Subject, size: int) -> Data:
    """In a folder, the name of a file's subfolder is its class."""
    files = files_for(path, subject.recipes) if path.is_dir() else [path]
    names = [file.relative_to(path if path.is_dir() else path.parent) for file in files]
    classes = tuple(sorted({name.parts[0] for name in names})) if all(len(name.parts) > 1 for name in names) else ()

    def batches() -> Iterator[Batch]:
        for file, name in zip(files, names, strict=True):
            for feed in feeds_of(file, subject.recipes):
                for batch in split(feed, subject.interface, size, feed.origin.name.replace(str(file), name.as_posix())):
                    has_class = len(classes) > 1 and batch.labels is None
                    yield replace(batch, labels=np.full(len(batch), name.parts[0])) if has_class else batch

    return Data(batches(), class_order=classes)
