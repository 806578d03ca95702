"""A causal language model: one graph for the prompt, with an empty cache, and for every later step."""

from __future__ import annotations

from typing import Any

from onnx_fp16.export.axes import BATCH, SEQUENCE
from onnx_fp16.export.checkpoint import Checkpoint, takes
from onnx_fp16.export.recipes import cache
from onnx_fp16.export.recipes.one_pass import example_from
from onnx_fp16.export.tracing import Computation, Exported, Tensors, trace
from onnx_fp16.graph.io import PAST
from onnx_fp16.interface.decoding import positions
from onnx_fp16.runtime.feeds import Feed

_PAST_LENGTH = "past_sequence_length"
_TOTAL_LENGTH = f"{_PAST_LENGTH} + {SEQUENCE}"


def export_decoder(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    model = checkpoint.load(auto_class)
    prompt = example_from(checkpoint.batches(model, generates=True))
    return {"model": trace_decoder(checkpoint, model, {name: prompt[name] for name in ("input_ids", "attention_mask")})}


def trace_decoder(checkpoint: Checkpoint, model: Any, prompt: Feed) -> Exported:
    """The prompt has tokens or their embeddings, and a mask."""

    def compute(feed: Tensors) -> Tensors:
        state = cache.unflatten(feed)
        tokens = {name: value for name, value in feed.items() if not name.startswith(PAST)}
        logits = model(**tokens, **cache.cache_argument(model, state)).logits
        return {"logits": logits, **cache.flatten({"": state})}

    computation, whole = Computation(model, compute), dict(prompt)
    if takes(model, "position_ids"):
        whole["position_ids"] = positions(whole["attention_mask"])
    feed, outputs = cache.later_step(checkpoint, computation, whole)

    axes = {name: {0: BATCH, 1: _TOTAL_LENGTH if name == "attention_mask" else SEQUENCE} for name in whole}
    axes |= cache.cache_axes((name for name in feed if name not in whole), _PAST_LENGTH)
    axes |= cache.cache_axes(set(outputs) - {"logits"}, _TOTAL_LENGTH)
    return trace(computation, feed, axes, outputs)
