"""What the fp32 model typically gives for one output, over all samples together.

Every tensor here has its rows along the first axis. A line is a vector along the last axis. The typical figures are
taken over rows or lines, so the batching of the rows does not move them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from onnx_fp16.storage.stats import MASK_MAGNITUDE
from onnx_fp16.verification.compare.fills import Fills, find_fills

FP32_NOISE = 1e-5
"""Values that agree to this share of their size are equal, as far as an fp32 model can say."""

_LAST_DIGITS = 1e-6
_UNLIKE = 8  # Channels belong to different parts if there is a gap of this factor between their sizes.
_FEW_CHANNELS, _VALUES_AMONG_FEW, _VALUES_AMONG_MANY = 16, 4, 8
"""With fewer values than these, one of the channels is too often small by chance for its size to be believed."""
_COMPARED_ELEMENTS = 4096  # Of each row, to find how far rows are apart.

Masks = Collection[float]
"""The magnitudes of the masks, of -1e9 or below, that the graph writes into a value."""

Reference = tuple[np.ndarray, np.ndarray | None]
"""A float tensor, and where it is judged. None if that is everywhere."""


@dataclass(frozen=True)
class Channels:
    """Those along one axis."""

    sizes: np.ndarray
    """The root mean square of each, in a row of typical size."""
    parts: list[np.ndarray]
    """The indices of each group of like size, such as boxes and scores. Empty if all are alike."""


@dataclass(frozen=True)
class Scales:
    row: float = 0.0
    """The root mean square of a row."""
    line_spread: float = 0.0
    """The standard deviation within a line."""
    row_distance: float = 0.0
    """The root mean square of the difference between two rows. Zero if no two rows differ."""
    channels: dict[int, Channels] = field(default_factory=dict)
    """By axis, counted from the end."""
    are_probabilities: bool = False
    """Whether each line adds up to one."""


@dataclass(frozen=True)
class Profile:
    fills: Fills
    masks: Masks
    of_all: Scales
    without_fills: Scales | None
    """None if there are no fills."""

    @property
    def line_spread(self) -> float:
        return (self.without_fills or self.of_all).line_spread


@dataclass(frozen=True)
class Lines:
    """Sums over the judged values of each line. The other elements must be zero."""

    counts: np.ndarray
    means: np.ndarray
    spreads: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, judged: np.ndarray | None) -> Lines:
        lines = as_lines(values)
        counts = np.full(len(lines), lines.shape[1]) if judged is None else as_lines(judged).sum(-1)
        divisors = np.maximum(counts, 1)
        means = lines.sum(-1, dtype=np.float64) / divisors
        return cls(counts, means, np.sqrt(np.maximum(squares(lines) / divisors - means**2, 0)))

    @property
    def vary(self) -> np.ndarray:
        """Whether each line has values that differ."""
        return (self.counts > 1) & (self.spreads > FP32_NOISE * np.abs(self.means))


def profile_of(references: Callable[[], Iterable[Reference]], masks_in_graph: Callable[[], Masks] = tuple) -> Profile:
    """`references` is called several times, so that one tensor is in memory at a time.

    `masks_in_graph` is called only if some value is low enough to be a mask.
    """
    fills = find_fills(values if counted is None else values[counted] for values, counted in references())
    is_low = any(((values <= np.float64(-MASK_MAGNITUDE)) & (values > -np.inf)).any() for values, _ in references())
    masks = masks_in_graph() if is_low else ()

    def scales(left_out: Fills) -> Scales:
        def views() -> Iterable[Reference]:
            for values, counted in references():
                if values.size:
                    judged = judged_elements(values, counted, left_out, masks)
                    yield values if judged is None else np.where(judged, values, 0), judged

        return _scales(views)

    return Profile(fills, masks, scales(Fills()), None if fills == Fills() else scales(fills))


def is_mask(values: np.ndarray, masks: Masks) -> np.ndarray:
    """True where the value is the very constant. A score that it was added to is lost in fp32's last digits."""
    found = np.zeros(values.shape, bool)
    for size in masks:
        found |= np.abs(values + np.float64(size)) <= _LAST_DIGITS * size
    return found


def judged_elements(values: np.ndarray, counted: np.ndarray | None, fills: Fills, masks: Masks) -> np.ndarray | None:
    """True where the value is finite, counted, no fill and no mask. None if that is everywhere."""
    judged = fills.real(values)
    if masks:
        judged &= ~is_mask(values, masks)
    if counted is not None:
        judged &= counted
    return None if judged.all() else judged


def with_rows_first(values: np.ndarray, axis: int | None) -> np.ndarray:
    return values[None] if axis is None else np.moveaxis(values, axis, 0)


def as_lines(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


def squares(values: np.ndarray) -> np.ndarray:
    """The sum of squares for each index of the first axis."""
    flat = values.reshape(len(values), -1)
    return np.asarray(np.einsum("re,re->r", flat, flat, dtype=np.float64))


def counts_by_row(values: np.ndarray, judged: np.ndarray | None) -> np.ndarray:
    return np.full(len(values), values[0].size) if judged is None else judged.reshape(len(values), -1).sum(-1)


def by_channel(values: np.ndarray, axis: int) -> np.ndarray:
    """With the four axes: row, all before the channel, channel, all after it."""
    return values.reshape(len(values), math.prod(values.shape[1:axis]), values.shape[axis], -1)


def channel_squares(values: np.ndarray, axis: int) -> np.ndarray:
    """By row and channel."""
    view = by_channel(values, axis)
    return np.asarray(np.einsum("racb,racb->rc", view, view, dtype=np.float64))


def _scales(views: Callable[[], Iterable[Reference]]) -> Scales:
    sizes, spreads, distances, channel_shapes = [], [], [], []
    latest: dict[tuple[int, ...], np.ndarray] = {}
    are_probabilities = True
    for values, judged in views():
        lines = Lines.of(values, judged)
        sizes.append(_row_sizes(values, judged))
        spreads.append(lines.spreads[lines.vary])
        distances.append(_row_distances(values, judged, latest))
        channel_shapes.append({(axis, values.shape[axis]) for axis in _channel_axes(values)})
        sums = (lines.means * lines.counts)[lines.counts > 0]
        are_probabilities &= bool(np.allclose(sums, 1, atol=1e-3) and values.min() >= 0)
    typical = _median_above_zero(sizes)
    # The classes of a Softmax are one part, however unlikely some of them are.
    shared = set.intersection(*channel_shapes) if typical and not are_probabilities else ()
    channels = {axis: _channels(views, axis, length, typical) for axis, length in shared}
    return Scales(typical, _median_above_zero(spreads), _median_above_zero(distances), channels, are_probabilities)


def _row_sizes(values: np.ndarray, judged: np.ndarray | None) -> np.ndarray:
    return np.sqrt(squares(values) / np.maximum(counts_by_row(values, judged), 1))


def _row_distances(
    values: np.ndarray, judged: np.ndarray | None, latest: dict[tuple[int, ...], np.ndarray]
) -> np.ndarray:
    """From each row to the one before it of the same shape. `latest` carries that row from sample to sample."""
    size, shape = values[0].size, tuple(length for length in values.shape[1:] if length > 1)
    chosen = np.linspace(0, size - 1, min(size, _COMPARED_ELEMENTS)).astype(int)
    rows = values.reshape(len(values), -1)[:, chosen].astype(np.float64)
    if judged is not None:
        rows[~judged.reshape(len(values), -1)[:, chosen]] = np.nan
    rows = np.vstack([latest[shape], rows]) if shape in latest else rows
    latest[shape] = rows[-1].copy()
    steps = np.diff(rows, axis=0)
    counts = np.maximum((~np.isnan(steps)).sum(-1), 1)
    distances, levels = (np.sqrt(np.nansum(each**2, -1) / counts) for each in (steps, rows[1:]))
    return np.asarray(distances[distances > FP32_NOISE * levels])


def _channel_axes(values: np.ndarray) -> set[int]:
    """The first and the last axis within a row that have more than one index."""
    axes = [axis for axis in range(1 - values.ndim, 0) if values.shape[axis] > 1]
    return {*axes[:1], *axes[-1:]}


def _channels(views: Callable[[], Iterable[Reference]], axis: int, length: int, typical: float) -> Channels:
    counts, sums = np.zeros((2, length))
    for values, judged in views():
        # A row that is larger than is typical is scaled down, so that it cannot hide the others.
        weights = (typical / np.maximum(_row_sizes(values, judged), typical)) ** 2
        sums += weights @ channel_squares(values, axis)
        counts += np.count_nonzero(by_channel(values, axis), axis=(0, 1, 3))  # After a Relu, a zero has no size.
    sizes = np.sqrt(sums / np.maximum(counts, 1))
    is_known = counts >= (_VALUES_AMONG_FEW if length <= _FEW_CHANNELS else _VALUES_AMONG_MANY)
    known = np.flatnonzero(is_known)[np.argsort(sizes[is_known], kind="stable")]
    parts = np.split(known, np.flatnonzero(sizes[known[1:]] >= _UNLIKE * sizes[known[:-1]]) + 1)
    usual = max(_median_above_zero([sizes]), 0.0 if is_known.any() else typical)
    return Channels(np.where(is_known, sizes, np.maximum(sizes, usual)), parts if len(parts) > 1 else [])


def _median_above_zero(parts: list[np.ndarray]) -> float:
    figures = np.concatenate([np.zeros(0), *parts])
    figures = figures[figures > 0]
    return float(np.median(figures)) if len(figures) else 0.0
