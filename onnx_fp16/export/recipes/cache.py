"""A key-value cache as flat, named tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from transformers import DynamicCache, DynamicLayer

from onnx_fp16.errors import InputError
from onnx_fp16.export.axes import BATCH
from onnx_fp16.export.check import TOLERANCE, export_error
from onnx_fp16.export.checkpoint import Checkpoint, takes
from onnx_fp16.export.tracing import Computation, Tensors
from onnx_fp16.graph.io import PAST, PRESENT
from onnx_fp16.interface import Interface
from onnx_fp16.interface.decoding import next_feed
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.conversations import EMBEDDINGS

_NEW_TOKENS = 3
_KEY_VALUE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    # transformers renamed the argument; models that bring their own code keep the old name.
    return {PAST if takes(model, PAST) else "cache": cache, "use_cache": True, "return_dict": True}


def unflatten(feed: Tensors, part: str = "") -> DynamicCache:
    """The cache in `feed`. It keeps every token, even where a sliding window masks the old ones."""
    cache = DynamicCache()
    while (key := f"{PAST}.{len(cache.layers)}{part}.key") in feed:
        # `cache.update` would join each tensor to an empty one, which takes a fifth of the time of a trace.
        layer, keys, values = DynamicLayer(), feed[key], feed[f"{PAST}.{len(cache.layers)}{part}.value"]
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        cache.layers.append(layer)
    return cache


def flatten(parts: Mapping[str, Any]) -> Tensors:
    """The `present` tensors of the caches in `parts`, layer by layer, which is the order optimum needs."""
    return {
        f"{PRESENT}.{index}{part}.{kind}": tensor
        for index, layers in enumerate(zip(*(cache.layers for cache in parts.values()), strict=True))
        for part, layer in zip(parts, layers, strict=True)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }


def cache_axes(names: Iterable[str], length: str) -> dict[str, dict[int, str]]:
    return {name: {0: BATCH, 2: length} for name in names}


def later_step(checkpoint: Checkpoint, computation: Computation, whole: Feed) -> tuple[Feed, Feed]:
    """The feed and the outputs of a step that reads the last tokens of `whole` on the cache of the others.

    Its logits must equal those of the whole sequence in one step. Otherwise the cache is not all that the model keeps.
    """
    at_once = checkpoint.try_out(computation, whole)
    past = {PAST + name.removeprefix(PRESENT): value for name, value in at_once.items() if name.startswith(PRESENT)}
    interface = Interface.of_arrays(whole | past, at_once)
    prompt = {name: v if name.startswith("encoder_") else v[:, :-_NEW_TOKENS] for name, v in whole.items()}
    rest = {name: whole[name][:, -_NEW_TOKENS:] for name in ("input_ids", EMBEDDINGS) if name in whole}
    tokens = next(iter(rest.values()))
    feed = next_feed(interface, interface.cache, prompt, checkpoint.try_out(computation, prompt), tokens) | rest
    outputs = checkpoint.try_out(computation, feed)
    if not export_error(outputs["logits"], at_once["logits"][:, -_NEW_TOKENS:]) <= TOLERANCE:
        raise other_state(checkpoint.folder.name)
    return feed, outputs


def refuse_other_states(checkpoint: Checkpoint) -> None:
    """As Mamba and its hybrids have."""
    if not _KEY_VALUE_LAYERS.issuperset(getattr(checkpoint.config.get_text_config(), "layer_types", None) or ()):
        raise other_state(checkpoint.folder.name)


def other_state(name: str) -> InputError:
    return InputError(f"{name} keeps state that a key-value cache does not hold, so it cannot be exported.")
