"""The error of one output on one sample, as docs/verification.md defines it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnx_fp16.runtime.feeds import arrays
from onnx_fp16.storage.stats import MASK_MAGNITUDE
from onnx_fp16.verification.compare import excuses
from onnx_fp16.verification.compare.fills import Fills
from onnx_fp16.verification.compare.gates import Gates
from onnx_fp16.verification.compare.profile import Profile, profile_of, real_elements

_WEAKEST_STAND_IN = 1e4  # What other converters put in a mask's place.
_SAME_MASK = 1e-3  # Two masks are the same if they differ by less than this share.
_ONE_FILL = 10  # How many tolerances a single fill may be off by.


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
    elements: int = 0
    excused: Counter[str] = field(default_factory=Counter)
    """How many of the elements were excused, by the kind of excuse."""

    def worst(self, other: Difference) -> Difference:
        """The worst figures of the two, and the sums of their counts."""
        leader = other if other.needed > self.needed else self
        return replace(
            leader,
            relative_l2=max(self.relative_l2, other.relative_l2),
            max_abs=max(self.max_abs, other.max_abs),
            cosine=math.nan if math.isnan(self.cosine + other.cosine) else min(self.cosine, other.cosine),
            shown=self.shown or other.shown,
            elements=self.elements + other.elements,
            excused=self.excused + other.excused,
        )


def broken(cause: str) -> Difference:
    return Difference(math.inf, math.inf, math.nan, math.inf, cause, shown=True)


def difference(
    reference: Any,
    candidate: Any,
    atol: float,
    *,
    profile: Profile | None = None,
    counted: np.ndarray | None = None,
    gates: Gates | None = None,
) -> Difference:
    """Takes tensors, sequences, maps and optionals.

    `counted` is true where the output is not padding. Without a `profile`, this reference alone says what is a
    fill. The real values are also added to the `gates`.
    """
    references, candidates = list(arrays(reference)), list(arrays(candidate))
    if len(references) != len(candidates) or _keys(reference) != _keys(candidate):
        return broken(f"it holds {len(candidates)} values, not the reference's {len(references)}, or other keys")
    found = Difference()
    for expected, actual in zip(references, candidates, strict=True):
        if expected.shape != actual.shape:
            return broken(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")
        if (expected.dtype.kind == "f") != (actual.dtype.kind == "f"):
            return broken(f"its type is {actual.dtype.name}, not {expected.dtype.name}")
        everywhere = None if counted is None else np.broadcast_to(counted, expected.shape)
        if expected.dtype.kind == "f":
            profile = profile or profile_of(lambda: ((each, counted) for each in references if each.dtype.kind == "f"))
            own = _floats(expected, actual, atol, profile.fills, everywhere, gates)
        else:
            own = _labels(expected, actual, everywhere)
        padding = Counter({excuses.PADDING: 0 if everywhere is None else int((~everywhere).sum())})
        found = found.worst(replace(own, elements=expected.size, excused=own.excused + padding))
    return found


def relative_error(reference: np.ndarray, candidate: np.ndarray, atol: float = 0.0) -> float:
    """The same error for two arrays of which nothing is known, so that no value is a fill and none is excused.

    Masks of -1e9 or below and values that are not finite must be in the same places, and are then left out.
    """
    if reference.shape != candidate.shape:
        return math.inf
    if reference.dtype.kind != "f":
        return _labels(reference, candidate, None).relative_l2
    reference = reference.astype(np.float64)
    ordinary = np.isfinite(reference) & (reference > -MASK_MAGNITUDE)
    if not np.allclose(candidate[~ordinary], reference[~ordinary], rtol=_SAME_MASK, equal_nan=True):
        return math.inf
    wanted = reference[ordinary]
    distance = _norm(candidate[ordinary] - wanted)
    return _ratio(distance, max(_norm(wanted), atol * math.sqrt(wanted.size))) if math.isfinite(distance) else math.inf


def new_non_finite(expected: np.ndarray, actual: np.ndarray) -> str | None:
    """Says how many values are NaN or infinite where the reference is finite. None if there are none."""
    fresh = ~np.isfinite(actual)
    if fresh.any():
        fresh &= np.isfinite(expected)
    if not fresh.any():
        return None
    return f"{fresh.sum():,} of its {actual.size:,} values are {'NaN' if np.isnan(actual[fresh]).any() else 'infinite'}"


def _keys(value: Any) -> list[Any]:
    first = value[0] if isinstance(value, list) and value else value
    return sorted(first) if isinstance(first, dict) else []


def _labels(expected: np.ndarray, actual: np.ndarray, counted: np.ndarray | None) -> Difference:
    if counted is not None:
        expected, actual = expected[counted], actual[counted]
    share = float(np.mean(expected != actual)) if expected.size else 0.0
    largest = float(share > 0)
    if expected.dtype.kind in "biu" and actual.dtype.kind in "biu":
        largest = float(np.abs(expected.astype(float) - actual.astype(float)).max(initial=0))
    return Difference(share, largest, 1 - share, share, f"{share:.1%} of its elements differ", bool(expected.size))


def _floats(
    expected: np.ndarray, actual: np.ndarray, atol: float, fills: Fills, counted: np.ndarray | None, gates: Gates | None
) -> Difference:
    if cause := new_non_finite(expected, actual):
        return broken(cause)
    real = real_elements(expected, fills, counted)
    of_fills, count = Difference(), expected.size
    if real is not None:
        is_fill = ~real if counted is None else ~real & counted
        of_fills, count = _fills(expected[is_fill], actual[is_fill], fills), int(real.sum())
        expected, actual = np.where(real, expected, 0), np.where(real, actual, 0)

    dtype = np.result_type(expected, actual, np.float32)
    size, own_size = _norm(expected), _norm(actual)
    if max(size, own_size) > 1e30:  # Their difference might overflow.
        dtype = np.dtype(np.float64)
    expected, actual = expected.astype(dtype, copy=False), actual.astype(dtype, copy=False)
    error = actual - expected
    if gates:
        gates.add(expected, actual, error, real)

    distance, floor = _norm(error), atol * math.sqrt(count)
    relative = _ratio(distance, max(size, floor))
    shown, cosine = size > floor, 1.0
    if shown:
        cosine = min((size**2 + own_size**2 - distance**2) / (2 * size * own_size), 1.0) if own_size else 0.0
    near_zero = Counter({excuses.NEAR_ZERO: count if distance and not shown else 0})
    largest, cause = float(np.abs(error).max(initial=0)), f"its relative error is {relative:.2e}"
    return Difference(relative, largest, cosine, relative, cause, shown, excused=near_zero).worst(of_fills)


def _fills(expected: np.ndarray, actual: np.ndarray, fills: Fills) -> Difference:
    """A fill's error is measured against its distance from the real values."""
    is_infinite = np.isinf(expected)
    if (expected[is_infinite] != actual[is_infinite]).any():
        return broken("it lacks an infinity that the reference has")
    is_finite = np.isfinite(expected)
    expected, actual = expected[is_finite].astype(np.float64), actual[is_finite].astype(np.float64)

    # A mask that no half type holds may be replaced by a smaller one, if that is still far below all real values.
    is_mask = expected <= -MASK_MAGNITUDE
    if (actual[is_mask] > min(-_WEAKEST_STAND_IN, 4 * fills.low)).any():
        return broken("it lacks a mask value that the reference has")
    stand_ins = Counter({excuses.STAND_IN: int((actual[is_mask] > 0.99 * expected[is_mask]).sum())})

    expected, actual = expected[~is_mask], actual[~is_mask]
    if not expected.size:
        return Difference(excused=stand_ins)
    errors = np.abs(actual - expected) / fills.distance(expected)
    needed = max(math.sqrt(np.mean(errors**2)), float(errors.max()) / _ONE_FILL)
    cause = f"its fills, such as {expected[errors.argmax()]:.3g}, are off by up to {errors.max():.2e} of their size"
    return Difference(needed=needed, cause=cause, shown=True, excused=stand_ins)


def _ratio(distance: float, size: float) -> float:
    if size:
        return distance / size
    return math.inf if distance else 0.0


def _norm(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
