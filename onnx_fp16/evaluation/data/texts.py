"""Texts to batches, through the model's tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.batch import Batch, chunks
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.interface.decoding import first_feed
from onnx_fp16.samples.readers.columns import Example


def text_batches(examples: Iterable[Example], subject: Subject, size: int) -> Iterator[Batch]:
    interface, preprocessor = subject.interface, subject.preprocessor("text")
    if preprocessor is None:
        raise InputError(
            f"Texts need a tokenizer, and {subject.name} has none beside it or one folder up. "
            "Put its tokenizer files there, or give .npz feeds."
        )
    if "input_ids" not in interface.tensors:
        raise InputError(f"{subject.name} has no input 'input_ids' for a tokenizer to fill. Give .npz feeds.")
    length = interface.tensors["input_ids"].shape[-1]
    if isinstance(length, int):
        preprocessor.max_tokens = length
    if "attention_mask" not in interface.tensors and interface.tensors["input_ids"].pad_id is None:
        size = 1  # The model would read a shorter row's padding as text.
    for chunk in chunks(examples, interface.fixed_rows or size):
        texts = [example.text for example in chunk]
        spare = texts[-1:] * ((interface.fixed_rows or 0) - len(texts))
        tokens = preprocessor.texts(texts + spare, padding_side="right")
        if isinstance(length, int):
            fills = {"input_ids": preprocessor.tokenizer.pad_token_id}
            tokens = {
                name: np.pad(values, ((0, 0), (0, length - values.shape[1])), constant_values=fills.get(name, 0))
                for name, values in tokens.items()
            }
        yield Batch(
            interface.feed(first_feed(interface, tokens)),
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
