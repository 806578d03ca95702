"""Looks within each row for damage that the row's norm hides.

Each gate gives, for each row, the least tolerance that it passes at. No gate looks at another row of the candidate, so
neither the batching nor any number of good rows can change what it finds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnx_fp16.verification.compare.near_ties import WIDEST_GAP, crowding, heights
from onnx_fp16.verification.compare.profile import (
    Channels,
    Lines,
    Scales,
    as_lines,
    by_channel,
    channel_squares,
    counts_by_row,
    squares,
)

# How many tolerances each gate allows. Rounding leaves a smaller thing less right than the whole row.
_PART, _CENTRED, _ONE_ELEMENT, _TOP_DROP, _BETWEEN_ROWS = 5, 10, 25, 50, 50

_ORDINARY = 2
"""An element of up to so many times its channel's size is held to that. Among a million, some are far off by chance."""
_FOR_FEATURES = 2
"""Unlike a score or a size, no feature is read alone. So its limit, and what is ordinary, grow by this factor."""
_BOTH_SIGNS = 0.1  # A channel holds features if this share of its range lies on either side of zero.
_A_PROBABILITY = 0.2  # The size that a Softmax's classes count as, however many there are.
_DEAD_LINE = 1e-2  # A line whose peak is below this share of its row's size has no top choice.
_SMALLEST_CHANNEL = 10  # In units of atol.
_HIGHEST_RANK_OF_SCORES = 3
"""Beyond it, the last axis is as a rule a line of pixels, whose neighbours are all near ties."""


class Finding(NamedTuple):
    needed: np.ndarray
    """For each row, the least tolerance that passes."""
    cause: Callable[[int], str]
    """Says what is wrong with a row."""


@dataclass(frozen=True)
class Compared:
    """One output of one sample, with its rows first. Both tensors are zero where they are not `judged`."""

    expected: np.ndarray
    actual: np.ndarray
    judged: np.ndarray | None
    """None if all of it is."""
    scales: Scales
    atol: float
    rank: int
    """Of the output as the model gives it."""

    @cached_property
    def error(self) -> np.ndarray:
        return np.asarray(self.actual - self.expected)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.maximum(counts_by_row(self.expected, self.judged), 1)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The root mean square of each row."""
        return np.sqrt(squares(self.expected) / self.counts)

    @cached_property
    def distances(self) -> np.ndarray:
        """The same of its error."""
        return np.sqrt(squares(self.error) / self.counts)

    @cached_property
    def floored_sizes(self) -> np.ndarray:
        """A row of few numbers may be near zero by chance, and is then held to a share of the typical row."""
        return np.maximum(self.sizes, np.maximum(self.scales.row / (2 * self.counts), self.atol))

    @cached_property
    def lines(self) -> Lines:
        return Lines.of(self.expected, self.judged)

    @property
    def may_hold_scores(self) -> bool:
        return self.rank <= _HIGHEST_RANK_OF_SCORES

    def sum_by_row(self, by_line: np.ndarray) -> np.ndarray:
        return by_line.reshape(len(self.expected), -1).sum(-1)


class TopChoices(NamedTuple):
    """The lines whose highest value is at another place in the candidate."""

    rows: np.ndarray
    gaps: np.ndarray
    """Between the two scores in fp32, as a share of their height."""
    drops: np.ndarray
    """How far the best score fell against its rival, in the same unit."""
    lines_by_row: np.ndarray
    """How many lines have a top choice at all."""


def ratio(errors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where(errors > 0, errors / sizes, 0.0)


def gates(compared: Compared, choices: TopChoices) -> Iterator[Finding]:
    if compared.scales.row_distance:
        yield _between_rows(compared)
    yield _centred(compared)
    yield from _top_choice(compared, choices)
    for axis, channels in compared.scales.channels.items():
        if compared.expected.ndim > -axis and compared.expected.shape[axis] == len(channels.sizes):
            yield from _parts(compared, axis, channels)
            yield _single_elements(compared, axis, channels)
    if not compared.scales.channels:
        yield _single_elements(compared, None, None)


def _between_rows(compared: Compared) -> Finding:
    """Predictions of 5000 ± 1 are all wrong if they are off by 2."""
    scales = compared.scales
    figures = compared.distances / (scales.row_distance * _loudness(compared))
    return Finding(
        figures / _BETWEEN_ROWS, lambda row: f"its error is {figures[row]:.2g} times the difference between two rows"
    )


def _centred(compared: Compared) -> Finding:
    """A language model's logits share an offset of -68 that a Softmax ignores, so take each line's mean off."""
    lines, errors = compared.lines, Lines.of(compared.error, compared.judged)
    scales = np.maximum(lines.spreads, max(compared.scales.line_spread, compared.atol))
    squared = np.where(lines.vary, ratio(errors.spreads, scales) ** 2, 0)
    figures = np.sqrt(compared.sum_by_row(squared) / np.maximum(compared.sum_by_row(lines.vary), 1))
    return Finding(
        figures / _CENTRED, lambda row: f"its error is {figures[row]:.2e} once the mean of the last axis is taken off"
    )


def top_choices(compared: Compared) -> TopChoices:
    ours, theirs, vary = as_lines(compared.expected), as_lines(compared.actual), compared.lines.vary
    judged = None if compared.judged is None else as_lines(compared.judged)
    best, chosen = ((each if judged is None else np.where(judged, each, -np.inf)).argmax(-1) for each in (ours, theirs))
    changed = np.flatnonzero((best != chosen) & vary)
    lines_in_a_row = len(vary) // len(compared.expected)
    least_peak = np.maximum(_DEAD_LINE * compared.sizes[changed // lines_in_a_row], _SMALLEST_CHANNEL * compared.atol)
    changed = changed[np.abs(ours[changed]).max(-1, initial=0) > least_peak]
    ours, theirs = ours[changed].astype(np.float64), theirs[changed].astype(np.float64)
    real = np.ones(ours.shape, bool) if judged is None else judged[changed]

    at, best, chosen = np.arange(len(changed)), best[changed], chosen[changed]
    spread = compared.scales.line_spread
    height = heights(ours, real, ours[at, best, None], ours[at, chosen, None], spread)[:, 0]
    # A nearly dead line of a feature map has no top choice that matters.
    height = np.maximum(height, max(0.0 if compared.may_hold_scores else spread, compared.atol))
    gap = ours[at, best] - ours[at, chosen]
    drop = gap + theirs[at, chosen] - theirs[at, best]
    rows = changed // lines_in_a_row
    return TopChoices(rows, gap / height, drop / height, compared.sum_by_row(vary))


def _top_choice(compared: Compared, choices: TopChoices) -> Iterator[Finding]:
    """Erasing the top token everywhere costs almost nothing in a norm over 50,000 logits."""
    wrong, crowded = np.zeros((2, len(compared.expected)))
    for row in np.unique(choices.rows):
        own, total = choices.rows == row, choices.lines_by_row[row]
        gaps = np.sort(choices.gaps[own])[::-1]
        # As with labels, a share of a row's lines up to the tolerance may differ for any reason.
        disagreement = np.minimum(gaps / WIDEST_GAP, np.arange(1, len(gaps) + 1) / total).max()
        # A near tie excuses a change, unless the best has dropped far below its rival.
        wrong[row] = max(disagreement, choices.drops[own].max() / _TOP_DROP)
        crowded[row] = crowding(gaps, total) if compared.may_hold_scores else 0.0

    def changes(row: int) -> str:
        count, total = int((choices.rows == row).sum()), choices.lines_by_row[row]
        return "its top-1 choice changes" + (f" at {count:,} of {total:,} positions" if total > 1 else "")

    yield Finding(wrong, lambda row: f"{changes(row)}, by more than a near tie")
    yield Finding(crowded, lambda row: f"{changes(row)}, too many to excuse")


def _parts(compared: Compared, axis: int, channels: Channels) -> Iterator[Finding]:
    """A detector's scores can be lost beside its pixel coordinates."""
    if not channels.parts:
        return
    sizes, errors = (channel_squares(values, axis) for values in (compared.expected, compared.error))
    if compared.judged is None:
        counts = np.full(sizes.shape, compared.expected[0].size // len(channels.sizes))
    else:
        counts = by_channel(compared.judged, axis).sum((1, 3))
    sizes = np.maximum(sizes, counts * _channel_sizes(compared, channels) ** 2)
    for part in channels.parts:
        figures = np.sqrt(ratio(errors[:, part].sum(-1), sizes[:, part].sum(-1)))
        named = f"channel {part[0]}" if len(part) == 1 else f"the {len(part):,} channels like channel {part[-1]}"
        yield Finding(figures / _PART, _part_cause(f"{named} of {_axis_name(axis)}", figures))


def _axis_name(axis: int) -> str:
    """Axes count from the end here, since an output's rows have been moved to the front."""
    return "its last axis" if axis == -1 else f"axis {-axis} from its end"


def _part_cause(named: str, figures: np.ndarray) -> Callable[[int], str]:
    return lambda row: f"its error is {figures[row]:.2e} in {named}"


def _single_elements(compared: Compared, axis: int | None, channels: Channels | None) -> Finding:
    """Three lost objects are few among 2,100 anchors. An element is held to its own size, or to its channel's."""
    if axis is None or channels is None:
        expected, error = (values.reshape(len(values), 1, 1, -1) for values in (compared.expected, compared.error))
        floors = np.maximum(compared.floored_sizes, _A_PROBABILITY * compared.scales.are_probabilities)[:, None]
    else:
        expected, error = by_channel(compared.expected, axis), by_channel(compared.error, axis)
        floors = _channel_sizes(compared, channels)
    lowest, highest = expected.min((1, 3)), expected.max((1, 3))
    has_both_signs = np.minimum(-lowest, highest) > _BOTH_SIGNS * (highest - lowest)
    relative = np.abs(expected)
    floors = np.maximum(_ORDINARY * floors, np.finfo(np.float32).tiny)
    leeway = np.where(has_both_signs, _FOR_FEATURES, 1)
    np.maximum(relative, (leeway * floors)[:, None, :, None], out=relative, casting="unsafe")
    with np.errstate(over="ignore"):
        relative *= leeway[:, None, :, None]
        relative = np.abs(np.divide(error, relative, out=relative), out=relative).reshape(len(expected), -1)
    places = relative.argmax(-1)
    figures = relative[np.arange(len(places)), places].astype(np.float64)

    def cause(row: int) -> str:
        ours, theirs = (values[row].reshape(-1)[places[row]] for values in (compared.expected, compared.actual))
        return f"one of its values is {theirs:.4g}, where fp32 gives {ours:.4g}"

    return Finding(figures / _ONE_ELEMENT, cause)


def _channel_sizes(compared: Compared, channels: Channels) -> np.ndarray:
    """By row and channel."""
    return np.maximum(_loudness(compared)[:, None] * channels.sizes, _SMALLEST_CHANNEL * compared.atol)


def _loudness(compared: Compared) -> np.ndarray:
    """How many times larger than the typical row each row is. Its rounding errors are larger by as much."""
    return np.maximum(compared.sizes / compared.scales.row, 1)
