"""Makes one feed of given sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.synthetic.roles import Input, Role

MAX_ELEMENTS = 2**28
"""In one synthetic feed: a gigabyte of fp32."""

ALONG_TOKENS = (Role.IDS, Role.MASK, Role.POSITIONS)
_ASSUMED_VOCABULARY = 100


@dataclass(frozen=True)
class Recipe:
    batch: int
    length: int
    past: int = 0
    unnamed_is_batch: bool = False
    """Take unnamed axes of all inputs but the first for the batch, as in a recurrent state."""
    positive: bool = False
    """Keep floats positive, for a model that takes their root or logarithm."""
    filled: tuple[float, ...] = (1.0, 0.6, 0.85)
    """For each row in turn, the share that is not padding."""
    variant: int = 0
    """Chooses flags, and seeds the values."""


def make_feed(inputs: Sequence[Input], recipe: Recipe, fixed: Mapping[str, int], like: Feed | None = None) -> Feed:
    """`fixed` gives sizes by axis name. From the feed `like` comes all that does not run along tokens."""
    shapes = {spec.name: _shape(spec, inputs, recipe, fixed, like) for spec in inputs}
    total = sum(math.prod(max(size, 1) for size in shape) for shape in shapes.values())
    if total > MAX_ELEMENTS or any(len(shape) > 32 for shape in shapes.values()):
        raise InputError(
            f"A synthetic sample would have {total:,} elements, and the limit is {MAX_ELEMENTS:,}. "
            "Give --samples, or smaller sizes with --shape."
        )
    tokens = next((shapes[spec.name] for spec in inputs if spec.role is Role.IDS and spec.shape), ())
    length = tokens[-1] if tokens else recipe.length
    rng = np.random.default_rng([recipe.variant, recipe.length])
    feed = {}
    for spec in inputs:
        shape, given = shapes[spec.name], (like or {}).get(spec.name)
        if (
            spec.role in (Role.OTHER, Role.CHOICE)
            and spec.dtype.kind != "b"
            and isinstance(given, np.ndarray)
            and given.size
        ):
            values = np.resize(given, shape)
        else:
            values = np.asarray(_values(spec, shape, recipe, length, rng)).astype(spec.dtype)
        feed[spec.name] = [values, values[::-1].copy() if shape else values] if spec.is_sequence else values
    return feed


def axis_names(inputs: Sequence[Input]) -> set[str]:
    """What `--shape` can name: an axis by its own name, or as `INPUT:AXIS`."""
    dynamic = [
        (spec, axis, size) for spec in inputs for axis, size in enumerate(spec.shape) if not isinstance(size, int)
    ]
    return {name for spec, axis, size in dynamic for name in (size, f"{spec.name}:{axis}") if name}


def _shape(
    spec: Input, inputs: Sequence[Input], recipe: Recipe, fixed: Mapping[str, int], like: Feed | None
) -> tuple[int, ...]:
    others = {size for other in inputs if other.role is not Role.CACHE for size in other.shape if size}
    token_axes = {size for other in inputs if other.role in ALONG_TOKENS for size in other.shape if size}
    batch_axes = {other.shape[0] for other in inputs if len(other.shape) > 1 and other.shape[0]}

    def size_of(axis: int, size: int | str | None) -> int:
        if isinstance(size, int):
            return size
        word = (size or "").lower()
        if (given := fixed.get(f"{spec.name}:{axis}", fixed.get(size or ""))) is not None:
            return given
        if size and "+" in size and any(term.strip() in fixed for term in size.split("+")):
            return sum(size_of(axis, int(term) if term.strip().isdigit() else term.strip()) for term in size.split("+"))
        if axis in spec.hints:
            return spec.hints[axis]
        leads = axis == 0 and (len(spec.shape) > 1 or spec.role in (Role.LENGTHS, Role.OFFSETS))
        if "batch" in word or (size in batch_axes and "seq" not in word) or (leads and "seq" not in word):
            return recipe.batch
        if "+" in word or "total" in word:
            return recipe.past + recipe.length
        if "past" in word or (spec.role is Role.CACHE and size not in others):
            return recipe.past
        if like and spec.role not in ALONG_TOKENS and size not in token_axes and np.ndim(like.get(spec.name, 0)) > axis:
            return np.shape(like[spec.name])[axis]
        if "channel" in word or word == "c":
            return 3
        return recipe.batch if recipe.unnamed_is_batch and not size and spec is not inputs[0] else recipe.length

    return tuple(size_of(axis, size) for axis, size in enumerate(spec.shape))


def _values(spec: Input, shape: tuple[int, ...], recipe: Recipe, length: int, rng: np.random.Generator) -> np.ndarray:
    match spec.role:
        case Role.IDS:
            # Log-uniform from 0: special and frequent tokens come first, and cause the largest activations.
            rows = spec.rows or _ASSUMED_VOCABULARY
            ids = np.minimum(np.exp(rng.uniform(0, math.log(rows + 1), shape)).astype(np.int64) - 1, rows - 1)
            return ids * _real_tokens(shape, recipe)
        case Role.MASK:
            return _real_tokens(shape, recipe)
        case Role.POSITIONS:
            return np.broadcast_to(np.arange(shape[-1]) + recipe.past, shape)
        case Role.LENGTHS:
            return np.resize(np.ceil(np.array(recipe.filled) * length), shape)
        case Role.OFFSETS:
            return np.linspace(0, length, shape[0], endpoint=False)
        case Role.CHOICE:
            return np.full(shape, spec.choices[recipe.variant % len(spec.choices)])
    is_setting = all(isinstance(size, int) for size in spec.shape) and len(shape) < 2 and math.prod(shape) <= 4
    match spec.dtype.kind:
        case "b" if is_setting:
            return np.full(shape, recipe.past > 0 if "cache" in spec.name else recipe.variant % 2 == 0)
        case "b":
            return rng.random(shape) < 0.5
        case "O":
            return rng.choice(["a", "the", "model", "half"], shape)
        case "i" | "u" if is_setting:
            return np.full(shape, 1 if recipe.positive else 3)
        case "i" | "u":
            return rng.integers(0, 256 if spec.dtype == np.uint8 and not recipe.positive else 2, shape)
    if is_setting or recipe.positive:
        return rng.uniform(0.5 if is_setting else 0.05, 1, shape)
    # Another model's states are small. At a scale of 1, attention over them is chaotic even in fp32.
    is_state = "hidden_state" in spec.name.lower() or "embed" in spec.name.lower()
    return rng.standard_normal(shape, np.float32) * (0.1 if is_state else 1)


def _real_tokens(shape: tuple[int, ...], recipe: Recipe) -> np.ndarray:
    """Ones for tokens, then zeros for padding."""
    if len(shape) < 2:
        return np.ones(shape, bool)
    axis = len(shape) - 2 if len(shape) > 2 and shape[-1] == 1 else len(shape) - 1
    counts = np.ceil(np.resize(recipe.filled, shape[0]) * shape[axis]).reshape(-1, *[1] * (len(shape) - 1))
    places = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return np.broadcast_to(places < counts, shape)
