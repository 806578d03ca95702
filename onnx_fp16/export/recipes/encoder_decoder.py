"""An encoder-decoder: the encoder, and one decoder that has a branch with a cache and one without."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import MoEModelOutput

from onnx_fp16.export.axes import BATCH, set_axes, varying_axes
from onnx_fp16.export.checkpoint import Checkpoint
from onnx_fp16.export.merge import merge_decoders
from onnx_fp16.export.recipes import cache
from onnx_fp16.export.recipes.one_pass import example_from, fields_of
from onnx_fp16.export.sizes import trace_with_free_picture
from onnx_fp16.export.tracing import Computation, Exported, Tensors, trace
from onnx_fp16.graph.io import PAST, PRESENT, SWITCH
from onnx_fp16.runtime.feeds import Feed

_ENCODER_LENGTH = "encoder_sequence_length"
_CACHED_ENCODER_LENGTH = "encoder_sequence_length_out"  # As optimum calls it.
_NEW_LENGTH = "decoder_sequence_length"
_PAST_LENGTH = "past_decoder_sequence_length"
_SELF, _CROSS = ".decoder", ".encoder"


def export_encoder_decoder(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    model = checkpoint.load(auto_class)
    batches = [{n: v for n, v in b.items() if n != "token_type_ids"} for b in checkpoint.batches(model)]
    example = example_from(batches)
    encoder = fields_of(model.get_encoder(), ("last_hidden_state",))
    hidden = checkpoint.try_out(encoder, example)["last_hidden_state"]
    axes = varying_axes(batches)
    if "input_ids" in example:
        axes = {name: {0: BATCH, 1: _ENCODER_LENGTH} for name in example}
    return {
        "encoder_model": trace_with_free_picture(encoder, example, axes, "pixel_values"),
        "decoder_model_merged": _export_decoder(checkpoint, model, hidden, example.get("attention_mask")),
    }


def _export_decoder(checkpoint: Checkpoint, model: Any, hidden: np.ndarray, mask: np.ndarray | None) -> Exported:
    step = _decoder_step(model)
    first_feed = {} if mask is None else {"encoder_attention_mask": mask}
    first_feed |= {"input_ids": np.arange(2, 18, dtype=np.int64).reshape(2, 8), "encoder_hidden_states": hidden}
    later_feed, stepped = cache.later_step(checkpoint, step, first_feed)
    past = [name for name in later_feed if name not in first_feed]

    axes = {name: {0: BATCH, 1: _NEW_LENGTH if name == "input_ids" else _ENCODER_LENGTH} for name in first_feed}
    axes |= cache.cache_axes((name for name in past if _SELF in name), _PAST_LENGTH)
    axes |= cache.cache_axes((name for name in past if _CROSS in name), _ENCODER_LENGTH)
    grown = cache.cache_axes((name for name in stepped if _SELF in name), f"{_PAST_LENGTH} + {_NEW_LENGTH}")
    made = cache.cache_axes((PRESENT + name.removeprefix(PAST) for name in past if _CROSS in name), _ENCODER_LENGTH)
    merged = merge_decoders(trace(step, first_feed, axes | made).model, trace(step, later_feed, axes | grown).model)
    for value in merged.graph.inputs:
        if value.name in past and _CROSS in value.name:  # It is empty at first, and TensorRT equates axes of one name.
            set_axes(value, {2: _CACHED_ENCODER_LENGTH})
    _free_unusual_head_size(merged, model.config.get_text_config(decoder=True).hidden_size)

    def reference(feed: Feed) -> Feed:
        return step.run({name: feed[name] for name in (later_feed if feed[SWITCH].item() else first_feed)})

    return Exported(merged, reference)


def _decoder_step(model: Any) -> Computation:
    def compute(feed: Tensors) -> Tensors:
        own, cross = cache.unflatten(feed, _SELF), cache.unflatten(feed, _CROSS)
        parts = {_SELF: own} if cross.layers else {_SELF: own, _CROSS: cross}
        masks = {"attention_mask": feed["encoder_attention_mask"]} if "encoder_attention_mask" in feed else {}
        result = model(
            decoder_input_ids=feed["input_ids"],
            # This class has every field that a decoder may read, also one of a mixture of experts.
            encoder_outputs=MoEModelOutput(last_hidden_state=feed["encoder_hidden_states"]),
            **masks,
            **cache.cache_argument(model, EncoderDecoderCache(own, cross)),
        )
        return {"logits": result.logits, **cache.flatten(parts)}

    return Computation(model, compute)


def _free_unusual_head_size(merged: ir.Model, hidden_size: int) -> None:
    """optimum sizes the first step's empty cache as hidden size over heads, even where T5's heads differ."""
    for value in merged.graph.inputs:
        if (value.name or "").startswith(PAST) and value.shape is not None:
            _, heads, _, size = value.shape
            if isinstance(heads, int) and hidden_size // heads != size:
                set_axes(value, {3: "head_size"})
