"""The error of one output on one sample, as docs/verification.md defines it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_fp16.runtime.feeds import arrays
from onnx_fp16.storage.stats import MASK_MAGNITUDE
from onnx_fp16.verification.compare.gates import hidden_damage, norm

_MASK_STAND_IN = -1e4  # The weakest that converters put in a mask's place.


@dataclass(frozen=True)
class Difference:
    relative_l2: float = 0.0
    max_abs: float = 0.0
    cosine: float = 1.0
    needed: float = 0.0
    """The least tolerance that passes: infinite if none does."""
    cause: str = ""
    """What sets `needed`."""
    shown: bool = False
    """Whether the reference is large enough to show anything."""

    def worst(self, other: Difference) -> Difference:
        leader = other if other.needed > self.needed else self
        return replace(
            leader,
            relative_l2=max(self.relative_l2, other.relative_l2),
            max_abs=max(self.max_abs, other.max_abs),
            cosine=math.nan if math.isnan(self.cosine + other.cosine) else min(self.cosine, other.cosine),
            shown=self.shown or other.shown,
        )


def broken(cause: str) -> Difference:
    return Difference(math.inf, math.inf, math.nan, math.inf, cause, shown=True)


def difference(reference: Any, candidate: Any, atol: float, counted: np.ndarray | None = None) -> Difference:
    """Takes tensors, sequences, maps and optionals. `counted` marks the positions that are no padding."""
    references, candidates = list(arrays(reference)), list(arrays(candidate))
    if len(references) != len(candidates) or _keys(reference) != _keys(candidate):
        return broken(f"it holds {len(candidates)} values, not the reference's {len(references)}, or other keys")
    found = Difference()
    for expected, actual in zip(references, candidates, strict=True):
        if expected.shape != actual.shape:
            return broken(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")
        if (expected.dtype.kind == "f") != (actual.dtype.kind == "f"):
            return broken(f"its type is {actual.dtype.name}, not {expected.dtype.name}")
        compare = _floats if expected.dtype.kind == "f" else _labels
        found = found.worst(compare(expected, actual, atol, counted))
    return found


def _keys(value: Any) -> list[Any]:
    first = value[0] if isinstance(value, list) and value else value
    return sorted(first) if isinstance(first, dict) else []


def _labels(expected: np.ndarray, actual: np.ndarray, _atol: float, counted: np.ndarray | None) -> Difference:
    if counted is not None:
        expected, actual = _positions(expected, counted), _positions(actual, counted)
    share = float(np.mean(expected != actual)) if expected.size else 0.0
    numeric = expected.dtype.kind in "biu" and actual.dtype.kind in "biu"
    largest = (
        float(np.abs(expected.astype(float) - actual.astype(float)).max(initial=0)) if numeric else float(share > 0)
    )
    return Difference(share, largest, 1 - share, share, f"{share:.1%} of its elements differ", bool(expected.size))


def _floats(expected: np.ndarray, actual: np.ndarray, atol: float, counted: np.ndarray | None) -> Difference:
    if (fresh := new_non_finite(expected, actual)) is not None:
        return broken(fresh)
    if counted is not None:
        expected, actual = _positions(expected, counted), _positions(actual, counted)
    ordinary = np.isfinite(expected) & (expected > np.float32(-MASK_MAGNITUDE))
    peak = max(
        float(np.abs(values, where=ordinary, out=np.zeros_like(values)).max(initial=0)) for values in (expected, actual)
    )
    dtype = np.result_type(expected, actual, np.float32) if peak < 1e15 else np.float64
    expected, actual = expected.astype(dtype, copy=False), actual.astype(dtype, copy=False)
    if not ordinary.all():
        special, got = expected[~ordinary], actual[~ordinary]
        if not np.where(np.isinf(special), got == special, got <= _MASK_STAND_IN).all():
            return broken("it lacks an infinity or a mask value that the reference has")
        expected, actual = np.where(ordinary, expected, 0), np.where(ordinary, actual, 0)
    error, size, floor = actual - expected, norm(expected), atol * math.sqrt(ordinary.sum())
    distance, own_size = norm(error), norm(actual)
    relative = distance / max(size, floor) if max(size, floor) else math.inf if distance else 0.0
    shown = size > floor
    cosine = (size**2 + own_size**2 - distance**2) / (2 * size * own_size) if shown and own_size else float(not shown)
    needed, cause = relative, f"its relative error is {relative:.2e}"
    if shown and distance:
        needed, cause = max((needed, cause), *hidden_damage(expected, error, ordinary, atol))
    return Difference(relative, float(np.abs(error).max(initial=0)), min(cosine, 1.0), float(needed), cause, shown)


def new_non_finite(expected: np.ndarray, actual: np.ndarray) -> str | None:
    fresh = ~np.isfinite(actual)
    if fresh.any():
        fresh &= np.isfinite(expected)
    if not fresh.any():
        return None
    return f"{fresh.sum():,} of its {actual.size:,} values are {'NaN' if np.isnan(actual[fresh]).any() else 'infinite'}"


def _positions(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """`counted` has the rank of `values`, and sizes of one on the axes that it does not vary along."""
    axes = [axis for axis, size in enumerate(counted.shape) if size > 1 or axis == 0]
    return np.moveaxis(values, axes, range(len(axes)))[counted.reshape([counted.shape[axis] for axis in axes])]
