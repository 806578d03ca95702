"""Tells a tensor's ordinary values from those that look like fills, such as the -1e4 that a mask leaves among logits.

Such values are large, so they would swamp any norm or spread that they are part of. They may come from a constant or
from an input, so they are found from the fp32 values, in one histogram for all samples. Three shapes count:

- Up to three narrow spikes far beyond all other values. An added mask gives these, such as -1e4 plus a logit.
- One spike at either end of the rest, with a wide gap beside it. A Where gives this, with any constant.
- Narrow copies of the real values, far apart. An added mask gives these where the scores share a large offset.

A histogram proves nothing, so it can only make the check stricter: the output is judged whole, and then once more
without its fills. What may be excused as a mask is for the graph to show, in `precision/masks.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

_BINS = 2**16  # A value's bin is the upper half of its bits, so each is under 1 % wide.
_SMALL_TENSOR = 4096  # Below this size, sorting is quicker than counting into all bins.

_LEAST_FAR_VALUE = 50  # Adding less to a score does not mask it.
_MOST_FAR_SPIKES = 3
_GAP_IF_REPEATED, _GAP_IF_SINGLE = 4, 64  # By what factor far spikes must exceed all other values.
_GAP_BETWEEN_COPIES = 8  # In widths of a copy.
_LEAST_REPEATS = 4  # For a spike that is not far.


@dataclass(frozen=True)
class Fills:
    """The real values lie from `low` to `high`. All that is well outside that range is a fill."""

    low: float = -math.inf
    high: float = math.inf

    def real(self, values: np.ndarray) -> np.ndarray:
        """True for each element that is finite and no fill."""
        found = np.isfinite(values)
        if self.low > -math.inf:
            found &= values >= np.float64(self.low)
        if self.high < math.inf:
            found &= values <= np.float64(self.high)
        return found

    def distance(self, fills: np.ndarray) -> np.ndarray:
        """How far each fill is from the real values."""
        return np.maximum(self.low - fills.astype(np.float64), fills.astype(np.float64) - self.high)


@dataclass(frozen=True)
class _Histogram:
    """The bins that hold anything, in ascending order."""

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray

    def part(self, chosen: np.ndarray | slice) -> _Histogram:
        return _Histogram(self.lows[chosen], self.highs[chosen], self.counts[chosen])

    @property
    def width(self) -> float:
        return float(self.highs[-1] - self.lows[0])


def find_fills(tensors: Iterable[np.ndarray]) -> Fills:
    """The fills in what one value of the fp32 model holds over several runs."""
    everything = _histogram(tensors)
    if len(everything.counts) < 2:
        return Fills()
    real = _without_far_spikes(everything)
    if len(real.counts) > 1 and _is_lone_spike(real.part(slice(1)), real.part(slice(1, None))):
        real = real.part(slice(1, None))
    if len(real.counts) > 1 and _is_lone_spike(real.part(slice(-1, None)), real.part(slice(-1))):
        real = real.part(slice(-1))
    real = _without_shifted_copies(real)
    low = float(real.lows[0]) if real.lows[0] > everything.lows[0] else -math.inf
    high = float(real.highs[-1]) if real.highs[-1] < everything.highs[-1] else math.inf
    return Fills(low, high)


def _histogram(tensors: Iterable[np.ndarray]) -> _Histogram:
    counts = np.zeros(_BINS, np.int64)
    for tensor in tensors:
        with np.errstate(over="ignore"):
            bins = np.ascontiguousarray(tensor, np.float32).reshape(-1).view(np.uint32) >> 16
        if len(bins) < _SMALL_TENSOR:
            np.add.at(counts, bins, 1)
        else:
            counts += np.bincount(bins, minlength=_BINS)
    counts[0] += counts[_BINS // 2]  # Minus zero is zero.
    counts[_BINS // 2] = 0
    used = np.flatnonzero(counts).astype(np.uint32)
    used = used[np.isfinite((used << 16).view(np.float32))]
    inner, outer = (((used << 16) | np.uint32(rest)).view(np.float32).astype(np.float64) for rest in (0, 0xFFFF))
    histogram = _Histogram(np.minimum(inner, outer), np.maximum(inner, outer), counts[used])
    return histogram.part(np.argsort(histogram.lows))


def _without_far_spikes(histogram: _Histogram) -> _Histogram:
    magnitudes = np.abs(histogram.lows)
    ascending = np.sort(magnitudes)
    is_gap = (ascending[1:] >= _LEAST_FAR_VALUE) & (ascending[1:] >= _GAP_IF_REPEATED * ascending[:-1])
    for at in np.flatnonzero(is_gap):  # The lowest gap first, so that masks of several sizes go together.
        below, above = ascending[at], ascending[at + 1]
        near, far = histogram.part(magnitudes <= below), histogram.part(magnitudes >= above)
        # An added mask leaves a spike as wide as the real values are.
        spikes = _spikes(far, near.width)
        is_narrow = all(spike.width <= 0.02 * abs(spike.lows[0]) + 2 * near.width for spike in spikes)
        is_repeated = all(spike.counts.sum() > 1 for spike in spikes)
        # A large value that occurs once beside a few small ones may just be a large result.
        stands_alone = above >= _GAP_IF_SINGLE * below and (far.highs[-1] < 0 or near.counts.sum() >= _LEAST_REPEATS)
        # One repeated value near zero, beside values that vary round an offset, is itself the fill.
        near_is_fill = len(near.counts) == len(spikes) == 1 < len(far.counts) and near.counts.sum() >= _LEAST_REPEATS
        if len(spikes) <= _MOST_FAR_SPIKES and is_narrow and (is_repeated or stands_alone) and not near_is_fill:
            return near
    return histogram


def _without_shifted_copies(histogram: _Histogram) -> _Histogram:
    """An offset can bring a mask near: at 300, one of -1000 leaves -700. The copy nearest to zero counts as real."""
    widest_gap = float((histogram.lows[1:] - histogram.highs[:-1]).max(initial=0))
    copies = _spikes(histogram, widest_gap / 2)
    are_narrow = all(copy.width * _GAP_BETWEEN_COPIES <= widest_gap for copy in copies)
    are_repeated = all(copy.counts.sum() >= _LEAST_REPEATS for copy in copies)
    if widest_gap >= _LEAST_FAR_VALUE and len(copies) <= _MOST_FAR_SPIKES + 1 and are_narrow and are_repeated:
        return min(copies, key=lambda copy: abs(copy.lows[0]))
    return histogram


def _spikes(histogram: _Histogram, least_gap: float) -> list[_Histogram]:
    gaps = histogram.lows[1:] - histogram.highs[:-1]
    starts = [0, *(np.flatnonzero(gaps > least_gap + 0.02 * np.abs(histogram.lows[1:])) + 1)]
    return [histogram.part(slice(start, end)) for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _is_lone_spike(spike: _Histogram, rest: _Histogram) -> bool:
    if min(spike.counts.sum(), rest.counts.sum()) < _LEAST_REPEATS:
        return False
    if 0 < spike.lows[0] <= 1:
        return False  # A probability that has saturated is a result.
    gap = max(rest.lows[0] - spike.highs[0], spike.lows[0] - rest.highs[-1])
    return bool(gap > rest.width / 2 + 0.1 * abs(spike.lows[0]))
