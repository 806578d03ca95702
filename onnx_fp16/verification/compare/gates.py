"""The gates: checks for damage that one norm over the whole output hides.

A gate only adds up figures for each row or channel, and decides when it has seen all samples. So the same rows
get the same verdict in any batching. Each gate gives the least tolerance that it would pass, which is its own
figure divided by how much looser than the tolerance it is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx_fp16.verification.compare.near_ties import WIDEST_GAP, ChangedChoices, heights
from onnx_fp16.verification.compare.profile import Profile, Rows, as_rows, item_sizes

# How many tolerances each gate allows.
_CENTRED, _MANY_CHANNELS, _ONE_CHANNEL, _TOP_DROP = 10, 20, 40, 50

_LEAST_PROBABILITY = 1e-7
_HIGHEST_RANK_OF_SCORES = 3
"""Beyond it, the last axis is as a rule a row of pixels, whose neighbours are all near ties."""
_FAR_ABOVE_NOISE = 20
"""How many times the noise of the other channels an error must be for its channel to be judged alone."""


class Finding(NamedTuple):
    needed: float = 0.0
    """The least tolerance that passes."""
    cause: str = ""


@dataclass
class _ChannelSums:
    """For each channel of one axis."""

    counts: np.ndarray
    squares: np.ndarray
    squared_errors: np.ndarray


class Gates:
    """Those of one output."""

    def __init__(self, profile: Profile, atol: float) -> None:
        self._profile, self._atol = profile, atol
        self._varying_rows, self._squared_centred_errors = 0, 0.0
        self.top_choices = ChangedChoices()
        self._holds_scores = True
        self._largest_drop = 0.0
        self._channels: dict[tuple[int, int], _ChannelSums] = {}
        """By the axis and its length."""

    def add(self, expected: np.ndarray, actual: np.ndarray, error: np.ndarray, real: np.ndarray | None) -> None:
        """The three arrays are zero where the reference is not `real`. None means that all of it is."""
        if not expected.size or not expected.ndim:
            return
        if expected.shape[-1] > 1:
            rows, real_in_rows = as_rows(expected, real)
            sums = Rows.of(rows, real_in_rows)
            self._add_centred_errors(sums, Rows.of(error.reshape(rows.shape), real_in_rows))
            self._add_top_choices(rows, actual.reshape(rows.shape), real_in_rows, sums.vary)
            self._holds_scores &= expected.ndim <= _HIGHEST_RANK_OF_SCORES
        if expected.ndim > 1:
            self._add_channels(expected, error, real)

    def worst(self) -> Finding:
        findings = [Finding(), self._centred_finding(), *self._top_choice_findings()]
        findings += [self._channel_finding(axis, sums) for (axis, _), sums in self._channels.items()]
        return max(findings)

    # A language model's logits share an offset of -68 that a Softmax ignores, so take each row's mean off.

    def _add_centred_errors(self, expected: Rows, errors: Rows) -> None:
        scales = np.maximum(expected.spreads, max(self._profile.typical_spread, self._atol))
        vary = expected.vary
        self._varying_rows += int(vary.sum())
        self._squared_centred_errors += float(np.sum((errors.spreads[vary] / scales[vary]) ** 2))

    def _centred_finding(self) -> Finding:
        figure = math.sqrt(self._squared_centred_errors / max(self._varying_rows, 1))
        return Finding(figure / _CENTRED, f"its error is {figure:.2e} once each row's mean is taken off")

    # Erasing the top token of every row costs almost nothing in a norm over 50,000 logits.

    def _add_top_choices(self, rows: np.ndarray, theirs: np.ndarray, real: np.ndarray | None, vary: np.ndarray) -> None:
        if real is None:
            best, chosen = rows.argmax(-1), theirs.argmax(-1)
        else:
            best, chosen = (np.where(real, values, -np.inf).argmax(-1) for values in (rows, theirs))
        changed = np.flatnonzero((best != chosen) & vary)
        rows, theirs = rows[changed].astype(np.float64), theirs[changed].astype(np.float64)
        real = np.ones(rows.shape, bool) if real is None else real[changed]

        # Probabilities are judged on their logarithms, so that a Softmax at the end does not change what a tie is.
        is_probability = (rows.min(-1, initial=0) >= 0) & (np.abs(rows.sum(-1) - 1) < 1e-3)
        for values in (rows, theirs):
            values[is_probability] = np.log(np.maximum(values[is_probability], _LEAST_PROBABILITY))
        # Not every output holds scores. A nearly dead row of a feature map has no top choice that matters.
        least_height = np.where(is_probability, 1.0, max(self._profile.typical_spread, self._atol))

        at, best, chosen = np.arange(len(changed)), best[changed], chosen[changed]
        height = np.maximum(heights(rows, real, rows[at, best, None])[:, 0], least_height)
        gap = rows[at, best] - rows[at, chosen]
        self.top_choices.add(int(vary.sum()), gap / height)
        drop = gap + theirs[at, chosen] - theirs[at, best]
        self._largest_drop = max(self._largest_drop, float((drop / height).max(initial=0)))

    def _top_choice_findings(self) -> list[Finding]:
        gaps, total = self.top_choices.gaps, self.top_choices.total
        if not len(gaps):
            return []
        # As with labels, a share of the rows up to the tolerance may differ for any reason.
        shares = np.arange(1, len(gaps) + 1) / total
        disagreement = float(np.minimum(gaps / WIDEST_GAP, shares).max())
        changes = f"its top-1 choice changes in {len(gaps):,} of {total:,} rows"
        # A near tie excuses a change, unless the best has dropped far below its rival.
        findings = [Finding(max(disagreement, self._largest_drop / _TOP_DROP), f"{changes}, not only in near ties")]
        if self._holds_scores:
            findings.append(Finding(self.top_choices.tolerance_for_their_number(), f"{changes}, too many to excuse"))
        return findings

    # A detector's scores can be lost beside its pixel coordinates.

    def _add_channels(self, expected: np.ndarray, error: np.ndarray, real: np.ndarray | None) -> None:
        # An item that is larger than is typical is scaled down, so that it cannot hide the others.
        typical = self._profile.typical_size or 1.0
        weights = (typical / np.maximum(item_sizes(expected, real), typical)) ** 2
        for axis in {1, expected.ndim - 1}:
            length = expected.shape[axis]
            if length < 2:
                continue
            shape = (len(expected), math.prod(expected.shape[1:axis]), length, -1)
            sums = self._channels.setdefault((axis, length), _ChannelSums(*np.zeros((3, length))))
            sums.counts += expected.size // length if real is None else real.reshape(shape).sum((0, 1, 3))
            for total, values in ((sums.squares, expected), (sums.squared_errors, error)):
                view = values.reshape(shape)
                total += weights @ np.einsum("iacb,iacb->ic", view, view, dtype=np.float64)

    def _channel_finding(self, axis: int, sums: _ChannelSums) -> Finding:
        # With fewer values than this, a channel is too often near zero by chance.
        (channels,) = np.nonzero(sums.counts >= (4 if len(sums.counts) <= 16 else 8))
        if len(channels) < 2:
            return Finding()
        sizes = np.sqrt(sums.squares[channels] / sums.counts[channels])
        errors = np.sqrt(sums.squared_errors[channels] / sums.counts[channels])
        floor = max(10 * self._atol, 1e-30)
        relative = np.where(errors > floor, errors / np.maximum(sizes, floor), 0)

        # Among many channels one is still near zero by chance, and ordinary noise swamps it. Damage differs from
        # that by being far above the noise, or by hitting a tenth of the channels.
        noise = np.quantile(errors[errors > 0], 0.25) if (errors > 0).sum() > len(channels) // 2 else 0.0
        reached_by_a_tenth = np.sort(relative)[-math.ceil(len(channels) / 10)]
        alone = np.where(errors > _FAR_ABOVE_NOISE * noise, relative / _ONE_CHANNEL, 0)
        needed = np.where(relative <= reached_by_a_tenth, relative / _MANY_CHANNELS, alone)
        worst = int(needed.argmax())
        cause = f"channel {channels[worst]} of its axis {axis} has an error of {relative[worst]:.2e}"
        return Finding(float(needed[worst]), cause)
