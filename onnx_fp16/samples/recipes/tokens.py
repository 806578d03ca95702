"""Texts as the tokens, or the strings, that a model takes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.interface import Interface
from onnx_fp16.interface.decoding import first_feed
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.samples.readers.texts import Text


def string_inputs(interface: Interface) -> list[Input]:
    """Empty unless the model takes nothing else."""
    specs = list(interface.tensors.values())
    return specs if all(spec.dtype.kind == "O" for spec in specs) else []


def takes_texts(interface: Interface) -> bool:
    return bool(_with_role(interface, "input_ids", Role.IDS)) or 0 < len(string_inputs(interface)) <= 2


def as_strings(interface: Interface, texts: Sequence[Text]) -> Feed:
    """Empty unless the graph does its own tokenising."""
    specs, columns = string_inputs(interface), np.array(texts, object).reshape(len(texts), -1).T
    if specs and len(specs) != len(columns):
        raise InputError(f"The model takes {len(specs)} strings for each row, and the texts have {len(columns)}.")
    shapes = ([len(texts), *[1] * len(spec.shape)][: len(spec.shape)] for spec in specs)
    return {spec.name: column.reshape(shape) for spec, column, shape in zip(specs, columns, shapes, strict=False)}


def tells_padding(interface: Interface) -> bool:
    if specs := string_inputs(interface):
        return all(spec.shape for spec in specs)
    ids = _with_role(interface, "input_ids", Role.IDS)
    return bool(_with_role(interface, "attention_mask", Role.MASK)) or (ids is not None and ids.pad_id is not None)


def tokenised(interface: Interface, preprocessor: Preprocessor, texts: Sequence[Text]) -> Feed:
    ids, mask = _with_role(interface, "input_ids", Role.IDS), _with_role(interface, "attention_mask", Role.MASK)
    if ids is None:
        raise InputError("The model has no input 'input_ids' for a tokenizer to fill. Give .npz feeds.")
    length = ids.shape[-1]
    if isinstance(length, int):
        preprocessor.max_tokens = length
    tokens = preprocessor.texts(texts, padding_side="right")
    if isinstance(length, int):
        fills = {"input_ids": preprocessor.tokenizer.pad_token_id}
        tokens = {
            name: np.pad(values, ((0, 0), (0, length - values.shape[1])), constant_values=fills.get(name, 0))
            for name, values in tokens.items()
        }
    if ids.rows and tokens["input_ids"].max() >= ids.rows:
        raise InputError(
            f"The tokenizer of {preprocessor.folder.name} gives the id {tokens['input_ids'].max()}, and the model's "
            f"table has {ids.rows} rows. It is another model's tokenizer."
        )
    feed = first_feed(interface, tokens) | {ids.name: tokens["input_ids"]}
    if mask:
        feed[mask.name] = tokens["attention_mask"]
    return {name: value for name, value in feed.items() if name in interface.feedable}


def _with_role(interface: Interface, usual_name: str, role: Role) -> Input | None:
    """The input of the usual name, or else the one of this role that has the largest table."""
    fitting = (spec for spec in interface.tensors.values() if spec.role is role and len(spec.shape) == 2)
    return interface.tensors.get(usual_name) or max(fitting, key=lambda spec: spec.rows, default=None)
