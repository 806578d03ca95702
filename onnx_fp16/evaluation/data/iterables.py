"""Data from Python: feeds, single examples or texts, each with its labels or paired with them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.arrays import npz_batches, split
from onnx_fp16.evaluation.data.batch import Batch, Options, chunks
from onnx_fp16.evaluation.data.texts import text_batches
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.interface import Interface
from onnx_fp16.runtime.feeds import as_array
from onnx_fp16.samples.given import by_position, is_one_example
from onnx_fp16.samples.readers.columns import Example, find_columns

Item = Path | Example | dict[str, Any]


def python_batches(data: Iterable[Any], subject: Subject, options: Options) -> Iterator[Batch]:
    interface, size = subject.interface, subject.interface.fixed_rows or options.batch_size
    items: Iterator[tuple[str, Any]] = (
        (f"item {at}", _understood(item, f"item {at}", interface, options)) for at, item in enumerate(data)
    )
    for (kind, *_), alike in groupby(items, lambda named: _kind(named[1], interface)):
        if kind == "text":
            yield from text_batches((example for _, example in alike), subject, size)
            continue
        for chunk in chunks(alike, size if kind == "row" else 1):
            name, item = chunk[0]
            if kind == "file":
                yield from npz_batches(item, interface, size)
                continue
            try:
                if kind == "row":
                    yield from split(
                        _stacked([row for _, row in chunk], interface), interface, size, [n for n, _ in chunk]
                    )
                else:
                    yield from split(item, interface, size, name)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None


def _understood(item: Any, name: str, interface: Interface, options: Options) -> Item:
    if isinstance(item, os.PathLike) or (isinstance(item, str) and item.lower().endswith(".npz")):
        return Path(item)
    labels = {}
    if is_one_example(item) and len(interface.tensors) > 1:
        item, given = by_position(item, interface)
        labels = {} if given is None else {"labels": given}
    elif isinstance(item, tuple | list) and len(item) == 1 and hasattr(item[0], "shape"):
        item = item[0]
    elif isinstance(item, tuple | list) and len(item) == 2:
        item, labels = item[0], {"labels": item[1]}
    if len(interface.tensors) == 1 and hasattr(item, "shape") and not isinstance(item, str):
        item = dict.fromkeys(interface.tensors, item)
    if isinstance(item, str):
        return Example(name, item, labels.get("labels"))
    if not isinstance(item, Mapping):
        raise InputError(
            f"{name} of the data is a {type(item).__name__}. Expected a dict of arrays by input name or a text, "
            "alone or in a pair with its labels."
        )
    record = {**item, **labels}
    if not any(key in interface.tensors for key in record) and any(isinstance(value, str) for value in item.values()):
        columns = find_columns(list(record), options.columns)
        if columns:
            return columns.example(record, name)
    return {key: as_array(key, value) if key in interface.tensors else value for key, value in record.items()}


def _kind(item: Item, interface: Interface) -> tuple[Any, ...]:
    """Neighbours of one kind can share a batch."""
    if isinstance(item, Path):
        return ("file",)
    if isinstance(item, Example):
        return "text", item.label is None, item.soft_label is None
    main = interface.main
    if main and main.name in item and item[main.name].ndim == len(main.shape) - 1:
        return "row", [(key, as_array(key, value).shape) for key, value in item.items()]
    return ("batch",)


def _stacked(rows: list[dict[str, Any]], interface: Interface) -> dict[str, Any]:
    stacked = {}
    for key, first in rows[0].items():
        spec = interface.tensors.get(key)
        if spec and first.ndim == len(spec.shape):  # A setting, such as a sampling rate.
            if not all(np.array_equal(row[key], first) for row in rows):
                raise InputError(f"{key!r} differs between rows, but has no batch axis. Give whole batches.")
            stacked[key] = first
        else:
            stacked[key] = np.stack(
                [as_array(key, row[key]) for row in rows], (spec and interface.batch_axis(spec)) or 0
            )
    return stacked
