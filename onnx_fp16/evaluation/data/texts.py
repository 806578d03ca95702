"""Texts to batches, through the model's tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.batch import Batch, chunks
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.samples.readers.columns import Example


def text_batches(examples: Iterable[Example], subject: Subject, size: int) -> Iterator[Batch]:
    for chunk in chunks(examples, subject.recipes.texts_in_a_batch(size)):
        texts = [example.text for example in chunk]
        yield Batch(
            subject.interface.feed(subject.recipes.texts(texts)),
            [example.place for example in chunk],
            None if chunk[0].label is None else np.array([example.label for example in chunk], object),
            None if chunk[0].soft_label is None else _soft_labels(chunk),
            [text if isinstance(text, str) else " | ".join(text) for text in texts],
        )


def _soft_labels(chunk: list[Example]) -> np.ndarray:
    rows: list[np.ndarray] = []
    for example in chunk:
        try:
            rows.append(np.array(example.soft_label, float).reshape(len(rows[0]) if rows else -1))
        except (TypeError, ValueError):
            raise InputError(f"{example.place}: soft labels must be a list with a number for each class.") from None
    return np.stack(rows)
