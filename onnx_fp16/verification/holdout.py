"""Keeps some of the user's rows from the search, and says what they show about rows that are still to come.

A search tries many plans on its rows, so a pass on those says little about others. The rest are a reserve, in stages.
If a stage has a miss, it joins the search with all stages before it, and only the later ones still count as unseen.
"""

from __future__ import annotations

import bisect
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_fp16.report import Unseen
from onnx_fp16.runtime.feeds import arrays
from onnx_fp16.verification.sample import Sample

CONFIDENCE = 0.95
FEWEST_ROWS = 16
"""With fewer rows, none is held out unless the user asks for it."""
USUAL_SHARE = 0.5

_STAGES = 2


@dataclass(frozen=True)
class Stage:
    samples: list[Sample]
    """What the search gets if this stage is opened."""
    rows: dict[Sample, np.ndarray]
    """The indices of its rows in the user's samples."""
    new_rows: dict[Sample, np.ndarray]
    """Those of them that repeat no earlier row. Only these count as unseen."""


@dataclass(frozen=True)
class Holdout:
    tuned_on: list[Sample]
    stages: Sequence[Stage] = ()

    def is_held_out(self, sample: Sample) -> np.ndarray:
        """For each of its rows."""
        found = np.zeros(sample.rows.count, bool)
        for stage in self.stages:
            found[stage.rows.get(sample, [])] = True
        return found

    def opened(self, count: int) -> Holdout:
        joining = [sample for stage in self.stages[:count] for sample in stage.samples]
        return Holdout([*self.tuned_on, *joining], self.stages[count:])


TakeRows = Callable[[Sample, Sequence[int]], Sample | None]
"""Makes a sample of some rows of another. None if the fp32 model does not take them alone."""


def all_unseen(samples: list[Sample]) -> Holdout:
    """For a model that no search of ours has made."""
    rows = _all_rows(samples)
    return Holdout([], [Stage(samples, rows, _new_rows(rows, set()))])


def hold_out(samples: list[Sample], share: float | None, take_rows: TakeRows) -> Holdout:
    """The same samples always give the same split. The rows of a file stay together, unless it is the only one."""
    total = count_rows(samples)
    if share is None:
        share = USUAL_SHARE if total >= FEWEST_ROWS else 0.0
    wanted = min(round(share * total), total - 1)
    if wanted < 1:
        return Holdout(samples)
    units = _grouped(samples, lambda sample: sample.file or sample.name)
    if len(units) == 1:
        units = _grouped(samples, lambda sample: sample.name)
    if len(units) > 1:
        groups = _split(units, wanted)
        rows = list(map(_all_rows, groups))
    elif len(samples) > 1:
        return Holdout(samples)
    else:
        order = np.random.default_rng(0).permutation(total)
        indices = [np.sort(part) for part in (order[wanted:], *np.array_split(order[:wanted], _STAGES)) if len(part)]
        parts = [take_rows(samples[0], part.tolist()) for part in indices]
        if not all(parts):
            return Holdout(samples)
        groups, rows = [[part] for part in parts if part], [{samples[0]: part} for part in indices]
    known: set[bytes] = set()
    _, *stages = (Stage(group, own, _new_rows(own, known)) for group, own in zip(groups, rows, strict=True))
    return Holdout(groups[0], stages)


def count_rows(samples: Iterable[Sample]) -> int:
    return len({sample.row_key(row) for sample in samples for row in range(sample.rows.count)})


def _grouped(samples: list[Sample], key: Callable[[Sample], str]) -> list[list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return list(groups.values())


def _split(units: list[list[Sample]], wanted: int) -> list[list[Sample]]:
    """The samples to tune on, and then each stage. The units are shuffled, since a folder is often sorted by class."""
    sizes, order = list(map(count_rows, units)), np.random.default_rng(0).permutation(len(units)).tolist()
    reserve: list[int] = []
    held = 0
    for at in order:
        if held + sizes[at] / 2 <= wanted and len(reserve) < len(units) - 1:
            reserve.append(at)
            held += sizes[at]
    reserve = reserve or [min(order, key=sizes.__getitem__)]
    parts = [sorted(set(order) - set(reserve)), *(part.tolist() for part in np.array_split(reserve, _STAGES))]
    return [[sample for at in part for sample in units[at]] for part in parts if part]


def _all_rows(samples: list[Sample]) -> dict[Sample, np.ndarray]:
    return {sample: np.arange(sample.rows.count) for sample in samples}


def _new_rows(rows: dict[Sample, np.ndarray], known: set[bytes]) -> dict[Sample, np.ndarray]:
    """Those whose inputs are not among the `known`, to which they are added."""
    found = {}
    for sample, indices in rows.items():
        new = []
        for row, digest in zip(indices, _digests(sample, indices), strict=True):
            if digest not in known:
                known.add(digest)
                new.append(row)
        found[sample] = np.array(new, int)
    return found


def _digests(sample: Sample, rows: np.ndarray) -> Iterator[bytes]:
    feed = sample.feed.load()
    for row in rows:
        own, digest = sample.rows.take(feed, [row]), hashlib.sha256()
        for name in sorted(own):
            for array in arrays(own[name]):
                digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
        yield digest.digest()


def what_is_shown(stages: Sequence[Stage], scores: dict[Sample, np.ndarray]) -> Unseen | None:
    """`scores` has each row's error as a share of its tolerance. None if there is no unseen row."""
    worst: dict[tuple[str, int], float] = defaultdict(float)
    for stage in stages:
        for sample, rows in stage.new_rows.items():
            for row in rows:
                worst[sample.row_key(row)] = max(worst[sample.row_key(row)], scores[sample][row])
    count, misses = len(worst), sum(bool(score > 1) for score in worst.values())
    return Unseen(count, misses, bound(misses, count)) if count else None


def bound(misses: int, rows: int) -> float:
    """Clopper and Pearson's: the miss rate at which so few misses would be as unlikely as the confidence allows."""
    counts = np.arange(misses + 1)
    log_ways = np.concatenate([[0.0], np.cumsum(np.log(rows - counts[:-1]) - np.log(counts[1:]))])
    low, high = 0.0, 1.0
    while high - low > 1e-12:
        rate = (low + high) / 2
        chance = np.exp(log_ways + counts * math.log(rate) + (rows - counts) * math.log1p(-rate)).sum()
        low, high = (rate, high) if chance > 1 - CONFIDENCE else (low, rate)
    return high


def rows_needed(misses: int, rate: float) -> int:
    """The fewest unseen rows among which so many misses still show this rate."""
    most = math.ceil((2 * misses + 5) / rate)
    return bisect.bisect_left(range(most), True, misses + 1, key=lambda rows: bound(misses, rows) <= rate)
