"""Finds the positions of an output that an attention mask excludes, whose values may change as a batch is padded."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import ModelProto

from onnx_fp16.graph.shapes import Shape, declared_shape
from onnx_fp16.runtime.feeds import Feed


class MaskedPositions:
    def __init__(self, model: ModelProto) -> None:
        self._shapes = {value.name: declared_shape(value) for value in (*model.graph.input, *model.graph.output)}

    def counted(self, output: str, value: Any, feed: Feed) -> np.ndarray | None:
        """True where the output counts, with its rank. None if all of it does, or if that is in doubt."""
        name = self._mask_name(output, feed)
        mask = feed.get(name)
        if not isinstance(mask, np.ndarray) or not isinstance(value, np.ndarray) or mask.ndim != 2 or not value.ndim:
            return None
        if len(value) != len(mask) or mask.all() or not np.isin(mask, (0, 1)).all():
            return None
        shape = [len(mask)] + [1] * (value.ndim - 1)
        ids = name.replace("attention_mask", "input_ids")
        # With a cache the mask covers the past too, and the outputs only its end.
        lengths = {mask.shape[1], *(np.shape(feed[ids])[1:2] if ids in feed else ())}
        for axis in (2, 1) if value.ndim == 4 else (1,) if value.ndim > 1 else ():
            if value.shape[axis] in lengths and self._runs_along_tokens(output, axis, value.ndim, (name, ids)):
                shape[axis] = value.shape[axis]
                return (mask[:, mask.shape[1] - shape[axis] :] != 0).reshape(shape)
        rows = np.asarray(mask.any(axis=1))
        return None if rows.all() else rows.reshape(shape)

    def _mask_name(self, output: str, feed: Feed) -> str:
        if "encoder" in output and "encoder_attention_mask" in feed:
            return "encoder_attention_mask"
        is_decoders = "decoder_input_ids" in feed and "encoder" not in output
        return "decoder_attention_mask" if is_decoders else "attention_mask"

    def _runs_along_tokens(self, output: str, axis: int, rank: int, inputs: tuple[str, ...]) -> bool:
        """An axis of classes can have the length of the text by chance."""
        declared: Shape = self._shapes.get(output) or ()
        size = declared[axis] if axis < len(declared) else None
        token_axes = {shape[1] for name in inputs if len(shape := self._shapes.get(name) or ()) > 1}
        if isinstance(size, int):
            return rank > 2 and size in token_axes
        return rank > 2 or (size is not None and size in token_axes)
