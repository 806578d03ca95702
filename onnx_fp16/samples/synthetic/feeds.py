"""Makes one feed from a recipe: first the size of each axis, and then values that suit each input's role."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnx_fp16.errors import CannotBeRun, InputError
from onnx_fp16.graph.io import has_word
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.synthetic import signals

MAX_ELEMENTS = 2**28
"""In one synthetic feed: a gigabyte of fp32."""

_ALONG_TOKENS = (Role.IDS, Role.MASK, Role.POSITIONS)
_ASSUMED_VOCABULARY = 100
_HIGHEST_RANK = 32  # numpy's.


@dataclass(frozen=True)
class Recipe:
    batch: int
    length: int
    past: int = 0
    unnamed_is_batch: bool = False
    """Take unnamed axes of all inputs but the first for the batch, as in a recurrent state."""
    positive: bool = False
    """Keep floats positive, for a model that takes their root or logarithm."""
    descending: bool = False
    """Of two numbers that are compared with the same stored values, make the first the greater."""
    filled: tuple[float, ...] = (1.0, 0.6, 0.85)
    """For each row in turn, the share that is not padding."""
    variant: int = 0
    """Chooses flags, and seeds the values."""
    scale: int = 0
    """Which of their usual scales images and sound are on."""
    stretch: int = 1
    """How many times wider than high an image is."""


def make_feed(inputs: Sequence[Input], recipe: Recipe, fixed: Mapping[str, int], like: Feed | None = None) -> Feed:
    """`fixed` gives sizes by axis name. From the feed `like` comes all that does not run along tokens."""
    shapes = shapes_of(inputs, recipe, fixed, like)
    total = sum(math.prod(max(size, 1) for size in shape) for shape in shapes.values())
    if total > MAX_ELEMENTS or any(len(shape) > _HIGHEST_RANK for shape in shapes.values()):
        raise CannotBeRun(
            f"A synthetic sample would have {total:,} elements, and the limit is {MAX_ELEMENTS:,}. "
            "Give --samples, or smaller sizes with --shape."
        )
    tokens = next((shapes[spec.name] for spec in inputs if spec.role is Role.IDS and spec.shape), ())
    length = tokens[-1] if tokens else recipe.length
    rng = np.random.default_rng([recipe.variant, recipe.length])
    feed: Feed = {}
    for spec in inputs:
        shape, given = shapes[spec.name], (like or {}).get(spec.name)
        is_copied = (spec.is_data or spec.role is Role.CHOICE) and spec.dtype.kind != "b"
        if is_copied and isinstance(given, np.ndarray) and given.size:
            values = np.resize(given, shape)
        elif spec.is_setting and spec.compared_range:
            values = np.asarray(rng.uniform(*_bounds(spec, inputs, recipe), shape), spec.dtype)
        else:
            values = np.asarray(_values(spec, shape, recipe, length, rng)).astype(spec.dtype)
        feed[spec.name] = values
        if spec.is_sequence:
            feed[spec.name] = [values, values[::-1].copy() if shape else values]
    return feed


def distinct_feeds(
    inputs: Sequence[Input], recipes: Iterable[Recipe], fixed: Mapping[str, int], like: Feed | None = None
) -> Iterator[tuple[Recipe, Feed]]:
    """Where axes are fixed, many recipes come to the same feed. Those, and feeds that are too large, are left out."""
    seen = set()
    for recipe in recipes:
        outline = (recipe.positive, recipe.descending, recipe.filled, *shapes_of(inputs, recipe, fixed, like).values())
        if outline not in seen:
            seen.add(outline)
            with suppress(InputError):
                yield recipe, make_feed(inputs, recipe, fixed, like)


def axis_names(inputs: Sequence[Input]) -> set[str]:
    """What `--shape` can name: an axis by its own name, or as `INPUT:AXIS`."""
    names: set[str] = set()
    for spec in inputs:
        for axis, size in enumerate(spec.shape):
            if not isinstance(size, int):
                names.update(filter(None, (size, f"{spec.name}:{axis}")))
    return names


def shapes_of(
    inputs: Sequence[Input], recipe: Recipe, fixed: Mapping[str, int], like: Feed | None = None
) -> dict[str, tuple[int, ...]]:
    sizer = _Sizer(inputs, recipe, fixed, like or {})
    return {spec.name: tuple(sizer.size(spec, *axis) for axis in enumerate(spec.shape)) for spec in inputs}


class _Sizer:
    """Chooses the size of each axis, by the first of its tests that applies."""

    def __init__(self, inputs: Sequence[Input], recipe: Recipe, fixed: Mapping[str, int], like: Feed) -> None:
        self.inputs, self.recipe, self.fixed, self.like = inputs, recipe, fixed, like
        self.outside_the_cache = {size for spec in inputs if spec.role is not Role.CACHE for size in spec.shape if size}
        self.token_axes = {size for spec in inputs if spec.role in _ALONG_TOKENS for size in spec.shape if size}
        self.batch_axes = {spec.shape[0] for spec in inputs if len(spec.shape) > 1 and spec.shape[0]}

    def size(self, spec: Input, axis: int, declared: int | str | None) -> int:
        if isinstance(declared, int):
            return declared
        recipe, name = self.recipe, declared or ""
        word, terms = name.lower(), [term.strip() for term in name.split("+")]

        # What the user or the graph says.
        for key in (f"{spec.name}:{axis}", name):
            if key in self.fixed:
                return self.fixed[key]
        if any(term in self.fixed for term in terms):
            return sum(self.size(spec, axis, int(term) if term.isdigit() else term) for term in terms)
        if axis in spec.hints:
            return spec.hints[axis]

        # What the axis's name and place suggest.
        leads = axis == 0 and (len(spec.shape) > 1 or spec.role in (Role.LENGTH, Role.OFFSETS))
        if "batch" in word or ((leads or declared in self.batch_axes) and "seq" not in word):
            return recipe.batch
        if "+" in word or "total" in word:
            return recipe.past + recipe.length
        if "past" in word or (spec.role is Role.CACHE and declared not in self.outside_the_cache):
            return recipe.past
        is_along_tokens = spec.role in _ALONG_TOKENS or declared in self.token_axes
        if not is_along_tokens and np.ndim(self.like.get(spec.name, 0)) > axis:
            return np.shape(self.like[spec.name])[axis]
        if "channel" in word or word == "c":
            return 3
        if recipe.unnamed_is_batch and not name and spec is not self.inputs[0]:
            return recipe.batch
        is_width = len(spec.shape) == 4 and axis == (2 if spec.shape[3] in (1, 3) else 3)
        return recipe.length * (recipe.stretch if is_width else 1)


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
        case Role.LENGTH:
            return np.resize(np.ceil(np.array(recipe.filled) * length), shape)
        case Role.OFFSETS:
            return np.linspace(0, length, shape[0], endpoint=False)
        case Role.CHOICE:
            return np.full(shape, spec.choices[recipe.variant % len(spec.choices)])
    if spec.is_setting and spec.dtype.kind != "O":
        return _setting(spec, shape, recipe, rng)
    if signals.scales_of(spec, shape) and (spec.dtype.kind == "f" or not recipe.positive):
        return _signal(spec, shape, recipe, rng)
    if spec.dtype.kind == "f":
        return _noise(spec, shape, recipe, rng)
    if spec.dtype == np.uint8 and not recipe.positive:
        return rng.integers(0, 256, shape)
    if spec.dtype.kind == "O":
        return rng.choice(["a", "the", "model", "half"], shape)
    return rng.random(shape) < 0.5 if spec.dtype.kind == "b" else rng.integers(0, 2, shape)


def _setting(spec: Input, shape: tuple[int, ...], recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    if spec.dtype.kind == "b":
        return np.full(shape, recipe.past > 0 if has_word(spec.name, "cache") else recipe.variant % 2 == 0)
    if spec.dtype.kind in "iu":
        return np.full(shape, 1 if recipe.positive else 3)
    return rng.uniform(0.5, 1, shape)


def _bounds(spec: Input, inputs: Sequence[Input], recipe: Recipe) -> tuple[float, float]:
    """Where to draw a number that is compared with stored values. Two such numbers enclose the middle one."""
    assert spec.compared_range
    least, middle, greatest = spec.compared_range
    if least == greatest:
        least, greatest = least - (abs(middle) or 1) / 2, greatest + (abs(middle) or 1) / 2
    alike = [each.name for each in inputs if each.is_setting and each.compared_range == spec.compared_range]
    if len(alike) < 2:
        return least, greatest
    is_lower = (alike.index(spec.name) < len(alike) / 2) != recipe.descending
    return (least, middle) if is_lower else (middle, greatest)


def _signal(spec: Input, shape: tuple[int, ...], recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    scales = signals.scales_of(spec, shape)
    low, high = scales[recipe.scale % len(scales)]
    if recipe.positive:
        low = 0.05 * high
    if spec.role is Role.AUDIO:
        return low + (high - low) * (signals.voices(shape, rng) + 1) / 2
    return low + (high - low) * signals.pictures(shape, spec.image_axes(shape), recipe.variant, rng)


def _noise(spec: Input, shape: tuple[int, ...], recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    if recipe.positive:
        return rng.uniform(0.05, 1, shape)
    # Another model's states are small. At a scale of 1, attention over them is chaotic even in fp32.
    return rng.standard_normal(shape, np.float32) * (0.1 if spec.is_embedding else 1)


def _real_tokens(shape: tuple[int, ...], recipe: Recipe) -> np.ndarray:
    """Ones for tokens, then zeros for padding."""
    if len(shape) < 2:
        return np.ones(shape, bool)
    axis = len(shape) - 2 if len(shape) > 2 and shape[-1] == 1 else len(shape) - 1
    counts = np.ceil(np.resize(recipe.filled, shape[0]) * shape[axis]).reshape(-1, *[1] * (len(shape) - 1))
    places = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return np.broadcast_to(places < counts, shape)
