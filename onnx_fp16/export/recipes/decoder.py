"""A causal language model: one graph for the prompt, with an empty cache, and for every later step."""

from __future__ import annotations

from onnx_fp16.export.axes import BATCH, SEQUENCE
from onnx_fp16.export.checkpoint import Checkpoint, takes
from onnx_fp16.export.recipes import cache
from onnx_fp16.export.recipes.one_pass import example_from
from onnx_fp16.export.tracing import Computation, Exported, Tensors, trace
from onnx_fp16.samples.scenario import PAST, as_past, positions

_PAST_LENGTH = "past_sequence_length"
_TOTAL_LENGTH = f"{_PAST_LENGTH} + {SEQUENCE}"
_NEW_TOKENS = 3
_KEY_VALUE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def export_decoder(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    model = checkpoint.load(auto_class)
    layer_types = getattr(model.config, "layer_types", None) or ()
    if not _KEY_VALUE_LAYERS.issuperset(layer_types):  # Mamba and its hybrids
        raise cache.other_state(checkpoint.folder.name)

    def compute(feed: Tensors) -> Tensors:
        state = cache.unflatten(feed)
        tokens = {name: value for name, value in feed.items() if not name.startswith(PAST)}
        logits = model(**tokens, **cache.cache_argument(model, state)).logits
        return {"logits": logits, **cache.flatten({"": state})}

    computation = Computation(model, compute)
    prompt = example_from(checkpoint.batches(model, generates=True))
    whole = {name: prompt[name] for name in ("input_ids", "attention_mask")}
    if takes(model, "position_ids"):
        whole["position_ids"] = positions(whole["attention_mask"])
    at_once = checkpoint.try_out(computation, whole)

    start = checkpoint.try_out(computation, {name: value[:, :-_NEW_TOKENS] for name, value in whole.items()})
    rest = {name: v if name == "attention_mask" else v[:, -_NEW_TOKENS:] for name, v in whole.items()}
    past = as_past(start)
    stepped = checkpoint.try_out(computation, rest | past)
    cache.require_complete_cache(checkpoint.folder.name, stepped["logits"], at_once["logits"])

    axes = {name: {0: BATCH, 1: _TOTAL_LENGTH if name == "attention_mask" else SEQUENCE} for name in rest}
    axes |= cache.cache_axes(past, _PAST_LENGTH)
    axes |= cache.cache_axes(set(stepped) - {"logits"}, _TOTAL_LENGTH)
    return {"model": trace(computation, rest | past, axes)}
