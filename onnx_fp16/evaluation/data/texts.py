"""Texts to batches, through the model's tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.arrays import split
from onnx_fp16.evaluation.data.batch import Batch, chunks
from onnx_fp16.evaluation.data.columns import Example
from onnx_fp16.evaluation.interface import Interface
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.export.samples import decoding
from onnx_fp16.runtime.session import Feed
from onnx_fp16.runtime.synthetic.roles import Role


def text_batches(examples: Iterable[Example], subject: Subject, size: int) -> Iterator[Batch]:
    interface, preprocessor = subject.interface, subject.preprocessor("text")
    if preprocessor is None:
        raise InputError(
            f"Texts need a tokenizer, and {subject.name} has none beside it or one folder up. "
            "Put its tokenizer files there, or give .npz feeds."
        )
    if "input_ids" not in interface.inputs:
        raise InputError(f"{subject.name} has no input 'input_ids' for a tokenizer to fill. Give .npz feeds.")
    length = interface.inputs["input_ids"].shape[-1]
    if isinstance(length, int):
        preprocessor.max_tokens = length
    if "attention_mask" not in interface.inputs and "input_ids" not in interface.pad_ids:
        size = 1  # The model would read a shorter row's padding as text.
    for chunk in chunks(examples, interface.fixed_rows or size):
        tokens = preprocessor.texts([example.text for example in chunk], padding_side="right")
        if isinstance(length, int):
            fills = {"input_ids": preprocessor.tokenizer.pad_token_id}
            tokens = {
                name: np.pad(values, ((0, 0), (0, length - values.shape[1])), constant_values=fills.get(name, 0))
                for name, values in tokens.items()
            }
        values = _whole_feed(tokens, interface)
        if chunk[0].label is not None:
            values["labels"] = np.array([example.label for example in chunk], object)
        if chunk[0].soft_label is not None:
            values["soft_labels"] = _soft_labels(chunk)
        (batch,) = split(values, interface, len(chunk), [example.place for example in chunk])
        yield replace(
            batch, texts=[each.text if isinstance(each.text, str) else " | ".join(each.text) for each in chunk]
        )


def _whole_feed(tokens: Feed, interface: Interface) -> Feed:
    ids = tokens["input_ids"]
    values = {
        "token_type_ids": np.zeros_like(ids),
        "position_ids": decoding.positions(tokens["attention_mask"]),
        decoding.SWITCH: np.array([False]),
        **tokens,
    }
    for name, spec in interface.inputs.items():
        if spec.role is Role.CACHE:
            values[name] = np.zeros([len(ids), *(size if isinstance(size, int) else 0 for size in spec.shape[1:])])
    return {name: value for name, value in values.items() if name in interface.feedable}


def _soft_labels(chunk: list[Example]) -> np.ndarray:
    rows: list[np.ndarray] = []
    for example in chunk:
        try:
            rows.append(np.array(example.soft_label, float).reshape(len(rows[0]) if rows else -1))
        except (TypeError, ValueError):
            raise InputError(f"{example.place}: soft labels must be a list with a number for each class.") from None
    return np.stack(rows)
