"""Makes more rows like the given ones, for a search that has too few to learn from.

A model that amplifies rounding errors does so at other nodes for each input. So what matters is that the new rows
differ in their detail, and stay within the kind and the range of the old ones. Each is made by changing all the data
of one row at random: a signal is cropped, shifted, blurred, and given another gain and some noise, and a text gets a
stretch of another.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed

_LEAST_CROP, _LEAST_GAIN, _MOST_NOISE = 0.2, 0.5, 0.05  # As shares of the length, the gain and the spread.
_SHORTEST_AXIS = 16  # A shorter one may well hold channels or features, whose order means something.
_CROP_MULTIPLE = 32  # Networks that halve their input again and again need such sizes.


def varied(interface: Interface, feed: Feed, other: Feed, rng: np.random.Generator) -> Feed | None:
    """`other` is a second row, to take tokens from. None if the feed has nothing that can be varied."""
    changed = {}
    for name, spec in interface.tensors.items():
        values = feed.get(name)
        if not isinstance(values, np.ndarray) or values.size < 2 or spec.is_setting:
            continue
        if spec.role is Role.IDS and spec is interface.main:
            changed[name] = _spliced(values, other[name], rng)
        elif spec.is_data and spec.role is not Role.STATE and (values.dtype.kind == "f" or _is_signal(spec, values)):
            axes = _ordered_axes(interface, spec, values)
            changed[name] = _signal(values, axes, [axis for axis in axes if _may_crop(interface, spec, axis)], rng)
    return feed | changed if changed else None


def _is_signal(spec: Input, values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" and (spec.role is Role.AUDIO or bool(spec.image_axes(values.shape)))


def _ordered_axes(interface: Interface, spec: Input, values: np.ndarray) -> Sequence[int]:
    """Those of space or time."""
    if spec.role is Role.AUDIO:
        return [values.ndim - 1]
    free = [axis for axis in range(values.ndim) if spec.is_dynamic(axis) and axis != interface.batch_axis(spec)]
    return [axis for axis in spec.image_axes(values.shape) or free if values.shape[axis] >= _SHORTEST_AXIS]


def _may_crop(interface: Interface, spec: Input, axis: int) -> bool:
    """Only if no mask or length has to follow."""
    others = (other for other in interface.tensors.values() if other is not spec)
    return spec.is_dynamic(axis) and all(other.is_setting for other in others)


def _signal(values: np.ndarray, axes: Sequence[int], croppable: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    result = values.astype(np.float64)
    longest = max(axes, key=lambda axis: values.shape[axis], default=None)
    for axis in axes:
        length = values.shape[axis]
        result = np.roll(result, rng.integers(length if axis == longest else length // _SHORTEST_AXIS + 1), axis)
        result += rng.uniform(0, 0.25) * (np.roll(result, 1, axis) + np.roll(result, -1, axis) - 2 * result)
        if axis == longest and axis in croppable:
            cut = int(length * rng.uniform(0, 1 - _LEAST_CROP)) // _CROP_MULTIPLE * _CROP_MULTIPLE
            result = result.take(range(length - cut), axis)
    if axes:
        mean = result.mean()
        result = mean + rng.uniform(_LEAST_GAIN, 1) * (result - mean)
        result += rng.normal(0, rng.uniform(0, _MOST_NOISE) * result.std(), result.shape)
    else:  # Features may each have a scale of their own.
        result += rng.normal(0, _MOST_NOISE, result.shape) * np.minimum(np.abs(result), result.std())
    result = np.clip(result, values.min(), values.max())
    are_whole = np.array_equal(values, np.round(values))
    return np.asarray(np.round(result) if are_whole else result, values.dtype)


def _spliced(ids: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The length stays, and so do the first and the last token and the padding, which are what masks describe."""
    result = ids.reshape(-1, ids.shape[-1]).copy()
    sources = other.reshape(-1, other.shape[-1])
    for line in result:
        source = sources[rng.integers(len(sources))]
        (start, end), (source_start, source_end) = _inner_span(line), _inner_span(source)
        length = min(end - start, source_end - source_start)
        if length < 2:
            continue
        length = int(rng.integers(length // 2, length + 1))
        # Some vocabularies put a separator at every second place, so both stretches start at an even distance.
        to = start + 2 * rng.integers((end - start - length) // 2 + 1)
        taken = source_start + 2 * rng.integers((source_end - source_start - length) // 2 + 1)
        line[to : to + length] = source[taken : taken + length]
    return result.reshape(ids.shape)


def _inner_span(line: np.ndarray) -> tuple[int, int]:
    """All but the runs of one token at either end, and the token beside a run of padding."""
    (changes,) = np.nonzero(line[1:] != line[:-1])
    if len(changes) < 2:
        return 0, 0
    start, end = int(changes[0]) + 1, int(changes[-1]) + 1
    return start + (start > 1), end - (end < len(line) - 1)
