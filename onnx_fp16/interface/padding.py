"""Finds the positions of the outputs that are padding, by running the fp32 model with other values there.

An input's role only suggests a mask. It does not say whether 0 or 1 marks the padding, nor which axis of which output
runs along it. So a position counts as padding only if four things are shown, for one input that holds the data:

1. The model ignores it. With other data at the marked positions, the output stays the same at all others.
2. The mask is why. With the mask lifted, that same change does reach the other positions.
3. The output has that position. The change shows there, and so the axis is not another of the same length.
4. The other positions are the real ones. With other data there, the output changes there.

Some callers read such positions, so they too are judged, apart from those that have no right answer: where the fp32
model gives NaN, or gives something else if its masks' constants have another size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from onnx_fp16.errors import RunError
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel, spread

Counted = dict[str, np.ndarray]
"""By output: true where it is judged, in a shape that broadcasts to it. An output that is all judged is left out."""

Example = tuple[Callable[[], Feed], Callable[[], Outputs]]
"""Functions that give a feed and the fp32 model's outputs for it, so that few need be in memory at a time."""

_UNCHANGED = 1e-4  # As a share of an output's typical value. Masked sums may differ in their last bits.
_MOST_SAMPLES = 8
_POOLED = 0
"""Stands for the axis of an output that has none along the mask. Only a row that is all padding is padding there."""


@dataclass(frozen=True, eq=False)
class _Claim:
    """That a mask hides some positions of an input."""

    mask: str
    hides_with: int
    """The value that marks padding."""
    data: Input

    def hidden(self, feed: Feed) -> np.ndarray | None:
        """True at the hidden positions of the data, by row. None if the feed has none."""
        mask, data = feed.get(self.mask), feed.get(self.data.name)
        if not isinstance(mask, np.ndarray) or not isinstance(data, np.ndarray) or mask.ndim != 2 or data.ndim < 2:
            return None
        if len(mask) != len(data) or not 0 < data.shape[1] <= mask.shape[1] or not np.isin(mask, (0, 1)).all():
            return None
        hidden = mask[:, -data.shape[1] :] == self.hides_with  # With a cache, the mask covers the past too.
        return hidden if hidden.any() else None

    def with_other_data(self, feed: Feed, hidden: np.ndarray) -> Feed:
        data = feed[self.data.name]
        if self.data.role is Role.IDS:
            other = np.where(data > 0, data - 1, data + 1)
        else:
            size = float(np.abs(np.nan_to_num(data)).max()) or 1.0
            other = data + np.random.default_rng(0).uniform(0.25, 0.5, data.shape) * size
        where = hidden.reshape(*hidden.shape, *[1] * (data.ndim - 2))
        return feed | {self.data.name: np.where(where, other, data).astype(data.dtype)}

    def with_mask_lifted(self, feed: Feed) -> Feed:
        return feed | {self.mask: np.full_like(feed[self.mask], 1 - self.hides_with)}


class Padding:
    """What has been shown about a model's masks."""

    def __init__(
        self,
        inputs: Sequence[Input],
        run: RunModel,
        samples: Sequence[Example],
        run_with_other_masks: Callable[[Feed], Outputs | None] = lambda _: None,
    ) -> None:
        self._run_with_other_masks = run_with_other_masks
        self._axes: dict[_Claim, dict[str, int]] = {}
        """For each claim that holds, the axis along the mask of each output that it holds for."""
        for mask in (spec for spec in inputs if spec.role is Role.MASK and len(spec.shape) == 2):
            for claim in _claims(mask, inputs):
                try:
                    axes = _test(claim, run, samples)
                except RunError:
                    continue
                if axes:
                    self._axes[claim] = axes
                    break

    def counted(self, feed: Feed, outputs: Outputs) -> Counted:
        found: Counted = {}
        with_other_masks = cache(partial(self._run_with_other_masks, feed))
        for name, axis, padding in self.positions(feed, outputs):
            is_accidental = _differs(outputs[name], (with_other_masks() or outputs)[name], nan_counts=True)
            within_a_position = tuple(at for at in range(1, padding.ndim) if at != axis)
            excused = padding & is_accidental.any(within_a_position, keepdims=True)
            if excused.any():
                found[name] = found.get(name, np.True_) & ~excused
        return found

    def positions(self, feed: Feed, outputs: Outputs) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each output with padding, for each mask: its name, the axis, and where the padding lies over it."""
        for claim, axes in self._axes.items():
            hidden = claim.hidden(feed)
            if hidden is None:
                continue
            for name, axis in axes.items():
                padding = _laid_over(hidden, outputs[name], axis)
                if padding is not None and padding.any():
                    yield name, axis, padding


def _claims(mask: Input, inputs: Sequence[Input]) -> Iterator[_Claim]:
    """The likeliest first."""
    ids = [spec for spec in inputs if spec.role is Role.IDS]
    most_rows = max((spec.rows for spec in ids), default=0)
    data = [spec for spec in ids if spec.rows == most_rows]  # Not the token types.
    data += [spec for spec in inputs if spec.is_data and spec.dtype.kind == "f"]
    for hides_with in (0, 1):
        for spec in data:
            if len(spec.shape) > 1:
                yield _Claim(mask.name, hides_with, spec)


def _test(claim: _Claim, run: RunModel, samples: Sequence[Example]) -> dict[str, int]:
    """The outputs for which the claim holds, each with its axis. The smallest sample, which is quickest, is first."""
    padded = [(hidden, *sample) for sample in samples if (hidden := claim.hidden(sample[0]())) is not None]
    padded.sort(key=lambda sample: sample[0].size)
    partly_hidden = [sample for sample in padded if (sample[0].any(1) & ~sample[0].all(1)).any()]
    if not partly_hidden:
        return {}

    # The mask is why the model ignores the data.
    hidden, load_feed, load_outputs = partly_hidden[0]
    lifted = claim.with_mask_lifted(load_feed())
    before, after = run(lifted), run(claim.with_other_data(lifted, hidden))
    possible = set()
    for name, value in before.items():
        if not isinstance(value, np.ndarray):
            continue
        for axis in range(value.ndim):
            padding = _laid_over(hidden, value, axis)
            if padding is not None and changes(value, after[name], ~padding):
                possible.add((name, axis))

    # The mask is not read upside down, as it would be where a masked output is a constant.
    if possible:
        before, after = load_outputs(), run(claim.with_other_data(load_feed(), ~hidden))
        real = {(name, axis): _laid_over(hidden, before[name], axis) for name, axis in possible}
        possible = {key for key, at in real.items() if at is not None and changes(before[key[0]], after[key[0]], ~at)}

    # The model does ignore it, in samples of all sizes, and the output has those positions.
    has_positions = set()
    for hidden, load_feed, load_outputs in spread(padded, _MOST_SAMPLES):
        if not possible:
            break
        before, after = load_outputs(), run(claim.with_other_data(load_feed(), hidden))
        for name, axis in list(possible):
            padding = _laid_over(hidden, before[name], axis)
            if padding is None or changes(before[name], after[name], ~padding):
                possible.remove((name, axis))
            elif axis == _POOLED or changes(before[name], after[name], padding, nan_counts=True):
                has_positions.add((name, axis))
    return dict(sorted(possible & has_positions))


def _laid_over(hidden: np.ndarray, output: np.ndarray, axis: int) -> np.ndarray | None:
    """The hidden positions in a shape that broadcasts to the output. None if they do not fit that axis."""
    if output.ndim <= axis or len(output) != len(hidden):
        return None
    shape = [len(hidden)] + [1] * (output.ndim - 1)
    if axis == _POOLED:
        return np.reshape(hidden.all(axis=1), shape)
    earlier = output.shape[axis] - hidden.shape[1]  # A cache starts with the positions of earlier steps.
    if earlier < 0:
        return None
    shape[axis] = output.shape[axis]
    return np.pad(hidden, ((0, 0), (earlier, 0))).reshape(shape)


def changes(before: np.ndarray, after: np.ndarray, where: np.ndarray, nan_counts: bool = False) -> bool:
    """Whether the output differs at any of these places. With `nan_counts`, being NaN there is enough."""
    if before.shape != after.shape:
        return True
    where = np.broadcast_to(where, before.shape)
    if not ((before != after) & where).any():  # As a rule, a mask hides its positions to the last bit.
        return False
    return bool(_differs(before[where], after[where], nan_counts).any())


def _differs(before: np.ndarray, after: np.ndarray, nan_counts: bool) -> np.ndarray:
    if before.shape != after.shape:
        return np.zeros(before.shape, bool)
    differs = np.asarray(before != after)
    if before.dtype.kind == "f" and differs.any():
        size = np.median(np.abs(np.nan_to_num(before.reshape(-1)[:: max(before.size // 4096, 1)])))
        differs[differs.copy()] = ~np.isclose(
            before[differs], after[differs], _UNCHANGED, _UNCHANGED * size, not nan_counts
        )
    return differs
