"""The error of each row of one output, as docs/verification.md defines it."""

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
from onnx_fp16.verification.compare.gates import Compared, Finding, gates, ratio, top_choices
from onnx_fp16.verification.compare.near_ties import WIDEST_GAP
from onnx_fp16.verification.compare.profile import (
    Profile,
    Scales,
    counts_by_row,
    judged_elements,
    profile_of,
    squares,
    with_rows_first,
)

_WEAKEST_STAND_IN = 1e4  # What other converters put in a mask's place.
_SAME_MASK = 1e-3  # Two masks are the same if they differ by less than this share.
_ONE_FILL = 10  # How many tolerances a single fill may be off by.


@dataclass(frozen=True)
class Difference:
    relative_l2: float = 0.0
    """This and the next two are those of the worst row."""
    max_abs: float = 0.0
    cosine: float = 1.0
    by_row: np.ndarray = field(default_factory=lambda: np.zeros(1))
    """The least tolerance that each row passes at: infinite if there is none. One figure may stand for all rows."""
    cause: str = ""
    """What is wrong with the worst row."""
    shown: bool = False
    """Whether the reference is large enough to show anything."""
    elements: int = 0
    excused: Counter[str] = field(default_factory=Counter)
    """How many of the elements were excused, by the kind of excuse."""
    choices: int = 0
    """How many top choices there are, of which near ties are a share."""

    @property
    def needed(self) -> float:
        """The least tolerance that passes."""
        return float(self.by_row.max())

    def worst(self, other: Difference) -> Difference:
        """The worst figures of the two, the sums of their counts, and the rows of the worse."""
        return replace(
            other if other.needed > self.needed else self,
            relative_l2=max(self.relative_l2, other.relative_l2),
            max_abs=max(self.max_abs, other.max_abs),
            cosine=math.nan if math.isnan(self.cosine + other.cosine) else min(self.cosine, other.cosine),
            shown=self.shown or other.shown,
            elements=self.elements + other.elements,
            excused=self.excused + other.excused,
            choices=self.choices + other.choices,
        )

    def beside(self, other: Difference) -> Difference:
        """The same for two things that were found in the same rows."""
        return replace(self.worst(other), by_row=np.maximum(self.by_row, other.by_row))


@dataclass(frozen=True)
class Terms:
    """How one output of one sample is to be judged."""

    atol: float
    profile: Profile | None = None
    """Without one, this reference alone gives the scales."""
    row_axis: int | None = None
    counted: np.ndarray | None = None
    """False where a value need only be finite."""
    tolerance: float | None = None
    """Without one, the error is only measured, and no gate is applied."""
    is_strict: bool = False


def broken(cause: str) -> Difference:
    return Difference(math.inf, math.inf, math.nan, np.full(1, math.inf), cause, shown=True)


def difference(reference: Any, candidate: Any, terms: Terms) -> Difference:
    """Takes tensors, sequences, maps and optionals."""
    references, candidates = list(arrays(reference)), list(arrays(candidate))
    if len(references) != len(candidates) or _keys(reference) != _keys(candidate):
        return broken(f"it holds {len(candidates)} values, not the reference's {len(references)}, or other keys")
    found = Difference()
    for expected, actual in zip(references, candidates, strict=True):
        if expected.shape != actual.shape:
            return broken(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")
        if (expected.dtype.kind == "f") != (actual.dtype.kind == "f"):
            return broken(f"its type is {actual.dtype.name}, not {expected.dtype.name}")
        if not expected.size:
            continue
        expected, counted = in_rows(expected, terms.counted, terms.row_axis)
        actual = with_rows_first(actual, terms.row_axis)
        own = (
            _floats(expected, actual, counted, terms)
            if expected.dtype.kind == "f"
            else _labels(expected, actual, counted)
        )
        padding = Counter({excuses.PADDING: 0 if counted is None else int((~counted).sum())})
        found = found.beside(replace(own, elements=expected.size, excused=own.excused + padding))
    return found


def in_rows(values: np.ndarray, counted: np.ndarray | None, axis: int | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The values and where they count, both of one shape and with their rows first."""
    if counted is not None:
        counted = with_rows_first(np.broadcast_to(counted, values.shape), axis)
    return with_rows_first(values, axis), counted


def relative_error(reference: np.ndarray, candidate: np.ndarray, atol: float = 0.0) -> float:
    """The same error for two arrays of which nothing is known, so that no value is a fill and none is excused.

    Masks of -1e9 or below and values that are not finite must be in the same places, and are then left out.
    """
    if reference.shape != candidate.shape:
        return math.inf
    if reference.dtype.kind != "f":
        return float(np.mean(reference != candidate)) if reference.size else 0.0
    ordinary = np.isfinite(reference) & (reference > np.float64(-MASK_MAGNITUDE))
    if not ordinary.all():
        masks = reference[~ordinary].astype(np.float64)
        if not np.allclose(candidate[~ordinary], masks, rtol=_SAME_MASK, equal_nan=True):
            return math.inf
        reference, candidate = reference[ordinary], candidate[ordinary]
    distance = _norm(np.asarray(np.subtract(candidate, reference, dtype=np.float64)))
    size = max(_norm(reference), atol * math.sqrt(reference.size))
    return _ratio(distance, size) if math.isfinite(distance) else math.inf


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
    differs = expected != actual if counted is None else (expected != actual) & counted
    shares = differs.reshape(len(differs), -1).sum(-1) / np.maximum(counts_by_row(expected, counted), 1)
    share = float(shares.max())
    largest = float(share > 0)
    if expected.dtype.kind in "biu" and actual.dtype.kind in "biu":
        largest = float(np.abs(expected[differs].astype(float) - actual[differs].astype(float)).max(initial=0))
    cause = f"{share:.1%} of its elements differ" if expected[0].size > 1 else "it differs"
    return Difference(share, largest, 1 - share, shares, cause, shown=counted is None or bool(counted.any()))


def _floats(expected: np.ndarray, actual: np.ndarray, counted: np.ndarray | None, terms: Terms) -> Difference:
    if cause := new_non_finite(expected, actual):
        return broken(cause)
    profile = terms.profile or profile_of(lambda: [(expected, counted)])
    masks = () if terms.is_strict else profile.masks
    judged = judged_elements(expected, counted, Fills(), masks)
    found = _judged_values(expected, actual, judged, profile.of_all, terms)
    if judged is not None:
        others = ~judged if counted is None else ~judged & counted
        found = found.beside(_infinities_and_masks(expected, actual, others, judged))
    if profile.without_fills:
        ordinary = judged_elements(expected, counted, profile.fills, masks)
        again = _judged_values(expected, actual, ordinary, profile.without_fills, terms)
        found = replace(found.beside(again), excused=found.excused | again.excused, choices=found.choices)
        if ordinary is not None:
            found = found.beside(_fills(expected, actual, ~ordinary if judged is None else ~ordinary & judged, profile))
    return found


def _judged_values(
    expected: np.ndarray, actual: np.ndarray, judged: np.ndarray | None, scales: Scales, terms: Terms
) -> Difference:
    if judged is not None:
        expected, actual = np.where(judged, expected, 0), np.where(judged, actual, 0)
    own_squares = squares(actual)
    may_overflow = max(own_squares.max(), squares(expected).max()) > 1e60  # In their difference.
    dtype = np.result_type(expected, actual, np.float64 if may_overflow else np.float32)
    ours, theirs = (np.ascontiguousarray(each, dtype) for each in (expected, actual))
    compared = Compared(ours, theirs, judged, scales, terms.atol, expected.ndim - (terms.row_axis is None))

    sizes, distances, own_sizes = compared.sizes, compared.distances, np.sqrt(own_squares / compared.counts)
    is_shown = sizes > terms.atol
    relative = ratio(distances, compared.floored_sizes)
    findings = [Finding(relative, lambda row: f"its relative error is {relative[row]:.2e}")]
    excused = Counter({excuses.NEAR_ZERO: int(compared.counts[~is_shown & (distances > 0)].sum())})
    choices = 0
    if terms.tolerance is not None:
        changed = top_choices(compared)
        findings += gates(compared, changed)
        is_tie = (changed.gaps > 0) & (changed.gaps <= WIDEST_GAP * terms.tolerance)
        excused[excuses.NEAR_TIE], choices = int(is_tie.sum()), int(changed.lines_by_row.sum())
        if terms.is_strict:
            is_changed = np.isin(np.arange(len(expected)), changed.rows[changed.gaps > 0])
            findings.append(Finding(np.where(is_changed, math.inf, 0), lambda _: "its top-1 choice changes"))

    by_row = np.max([finding.needed for finding in findings], axis=0)
    row = int(by_row.argmax())
    # A gate's figure says little once the error itself is too high.
    is_plainly_wrong = terms.tolerance is not None and relative[row] > terms.tolerance
    leader = findings[0] if is_plainly_wrong else max(findings, key=lambda finding: finding.needed[row])
    with np.errstate(all="ignore"):
        cosines = np.nan_to_num((sizes**2 + own_sizes**2 - distances**2) / (2 * sizes * own_sizes), nan=0, posinf=0)
    cosine = float(cosines[is_shown & (sizes >= compared.floored_sizes)].min(initial=1))
    largest = max(float(compared.error.max()), -float(compared.error.min()))
    return Difference(
        float(relative.max()), largest, cosine, by_row, leader.cause(row), bool(is_shown.any()), 0, excused, choices
    )


def _infinities_and_masks(
    expected: np.ndarray, actual: np.ndarray, where: np.ndarray, judged: np.ndarray
) -> Difference:
    """A mask that no half type holds may be replaced by a smaller one, if that is still far below all other values."""
    is_infinite, is_masked = where & np.isinf(expected), where & np.isfinite(expected)
    if (expected[is_infinite] != actual[is_infinite]).any():
        return broken("it lacks an infinity that the reference has")
    lowest = float(expected[judged].min(initial=0))
    masks, given = expected[is_masked].astype(np.float64), actual[is_masked].astype(np.float64)
    is_replaced = np.abs(given - masks) > 0.01 * np.abs(masks)
    if (given[is_replaced] > min(-_WEAKEST_STAND_IN, 4 * lowest)).any():
        return broken("it lacks a mask value that the reference has")
    return Difference(excused=Counter({excuses.STAND_IN: int(is_replaced.sum())}))


def _fills(expected: np.ndarray, actual: np.ndarray, where: np.ndarray, profile: Profile) -> Difference:
    """A fill's error is measured against its distance from the other values."""
    errors = np.zeros(expected.shape)
    errors[where] = np.abs(actual[where] - expected[where].astype(np.float64)) / profile.fills.distance(expected[where])
    cause = f"its fill of {expected.flat[errors.argmax()]:.3g} is off by {errors.max():.2e} of its size"
    return Difference(by_row=errors.reshape(len(errors), -1).max(-1) / _ONE_FILL, cause=cause)


def _ratio(distance: float, size: float) -> float:
    if size:
        return distance / size
    return math.inf if distance else 0.0


def _norm(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
