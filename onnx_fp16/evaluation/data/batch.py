"""What every reader of data gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np

from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.readers.columns import NamedColumns

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    feed: Feed
    """For a model with a fixed batch size it may repeat the last row, beyond those in `places`."""
    places: list[str]
    """Where the user finds each row."""
    labels: np.ndarray | None = None
    """As the data has them: class numbers or names, or what the user's own metric takes."""
    soft_labels: np.ndarray | None = None
    texts: list[str] | None = None

    def __len__(self) -> int:
        return len(self.places)


@dataclass(frozen=True)
class Data:
    batches: Iterator[Batch]
    rows: int | None = None
    """If that is known before they are read."""
    notes: tuple[str, ...] = ()
    class_order: tuple[str, ...] = ()
    """Class names in the order to assume if the model names none."""


@dataclass(frozen=True)
class Options:
    batch_size: int
    columns: NamedColumns


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    stream = iter(items)
    while chunk := list(islice(stream, size)):
        yield chunk
