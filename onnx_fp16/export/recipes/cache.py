"""A key-value cache as flat, named tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from transformers import DynamicCache

from onnx_fp16.errors import InputError
from onnx_fp16.export.axes import BATCH
from onnx_fp16.export.check import TOLERANCE, relative_error
from onnx_fp16.export.checkpoint import takes
from onnx_fp16.export.tracing import Tensors
from onnx_fp16.samples.scenario import PAST, PRESENT


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    # transformers renamed the argument; models that bring their own code keep the old name.
    return {PAST if takes(model, PAST) else "cache": cache, "use_cache": True, "return_dict": True}


def unflatten(feed: Tensors, part: str = "") -> DynamicCache:
    """The cache in `feed`. It keeps every token, even where a sliding window masks the old ones."""
    cache = DynamicCache()
    layer = 0
    while (key := f"{PAST}.{layer}{part}.key") in feed:
        cache.update(feed[key], feed[f"{PAST}.{layer}{part}.value"], layer)
        layer += 1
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


def require_complete_cache(name: str, stepped: np.ndarray, at_once: np.ndarray) -> None:
    """Logits that came through the cache must equal those of the whole sequence in one step."""
    if not relative_error(stepped, at_once[:, -stepped.shape[1] :]) <= TOLERANCE:
        raise other_state(name)


def other_state(name: str) -> InputError:
    return InputError(f"{name} keeps state that a key-value cache does not hold, so it cannot be exported.")
