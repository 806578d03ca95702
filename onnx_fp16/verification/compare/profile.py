"""What the fp32 model typically gives for one value, over all samples together.

The typical figures are medians over rows, so neither an outlier nor the batching of the rows moves them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from onnx_fp16.verification.compare.fills import Fills, find_fills

FP32_NOISE = 1e-5
"""Values that agree to this share of their size are equal, as far as an fp32 model can say."""

Reference = tuple[np.ndarray, np.ndarray | None]
"""A float tensor, and where it is not padding. None if it has no padding."""


@dataclass(frozen=True)
class Profile:
    fills: Fills
    typical_spread: float
    """The standard deviation of the real values in a row, along the last axis."""
    typical_size: float
    """The root mean square of the real values in one item of the batch."""


@dataclass(frozen=True)
class Rows:
    """Sums over the real values of each row. The elements that are not real must be zero."""

    counts: np.ndarray
    means: np.ndarray
    spreads: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, real: np.ndarray | None) -> Rows:
        counts = np.full(len(rows), rows.shape[1]) if real is None else real.sum(-1)
        divisors = np.maximum(counts, 1)
        means = rows.sum(-1, dtype=np.float64) / divisors
        squares = np.einsum("rc,rc->r", rows, rows, dtype=np.float64) / divisors
        return cls(counts, means, np.sqrt(np.maximum(squares - means**2, 0)))

    @property
    def vary(self) -> np.ndarray:
        """Whether each row has values that differ."""
        return (self.counts > 1) & (self.spreads > FP32_NOISE * np.abs(self.means))


def profile_of(references: Callable[[], Iterable[Reference]]) -> Profile:
    """`references` is called twice, so that one tensor is in memory at a time."""
    fills = find_fills(
        values if counted is None else values[np.broadcast_to(counted, values.shape)]
        for values, counted in references()
    )
    spreads, sizes = [], []
    for values, counted in references():
        if not values.size or not values.ndim:
            continue
        real = real_elements(values, fills, counted)
        if real is not None:
            values = np.where(real, values, 0)
        rows = Rows.of(*as_rows(values, real))
        spreads.append(rows.spreads[rows.vary])
        sizes.append(item_sizes(values, real))
    return Profile(fills, _median_above_zero(spreads), _median_above_zero(sizes))


def real_elements(values: np.ndarray, fills: Fills, counted: np.ndarray | None) -> np.ndarray | None:
    """True where the value is finite, no fill and no padding. None if that is everywhere."""
    real = fills.real(values)
    if counted is not None:
        real &= counted
    return None if real.all() else real


def as_rows(values: np.ndarray, real: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    width = values.shape[-1]
    return values.reshape(-1, width), None if real is None else real.reshape(-1, width)


def item_sizes(values: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """The root mean square of each item along the first axis. The elements that are not real must be zero."""
    items = values.reshape(len(values), -1)
    counts = items.shape[1] if real is None else np.maximum(real.reshape(items.shape).sum(-1), 1)
    return np.sqrt(np.einsum("ie,ie->i", items, items, dtype=np.float64) / counts)


def _median_above_zero(parts: list[np.ndarray]) -> float:
    figures = np.concatenate([np.zeros(0), *parts])
    figures = figures[figures > 0]
    return float(np.median(figures)) if len(figures) else 0.0
