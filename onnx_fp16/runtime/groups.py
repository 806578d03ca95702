"""Hands a session several feeds at once, where that is quicker than one after the other. The outputs are the same."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from onnx_fp16.errors import OutOfMemory, RunError
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel, arrays

RunGroup = Callable[[list[Feed]], list[Outputs]]

_MOST_TOGETHER = 8
_SECONDS_OF_A_GROUP = 1.0
"""Longer runs keep all cores busy alone, and may take too much memory to run side by side."""


def run_in_groups(run: RunModel, together: RunGroup, feeds: Iterable[Feed]) -> Iterator[Outputs]:
    """The outputs of each feed. An error comes at its own feed."""
    feeds = iter(feeds)
    while group := list(islice(feeds, _MOST_TOGETHER)):
        yield from _run_group(run, together, group)


def run_quick_ones_in_groups(run: RunModel, together: RunGroup, feeds: Iterable[Feed]) -> Iterator[Outputs]:
    """The same, but a group is only as large as the pace of the one before it allows. The first feed runs alone."""
    group: list[Feed] = []
    seconds_per_element = math.inf
    for feed in feeds:
        is_full = len(group) == _MOST_TOGETHER or _elements([*group, feed]) * seconds_per_element > _SECONDS_OF_A_GROUP
        if group and is_full:
            start = time.perf_counter()
            yield from _run_group(run, together, group)
            seconds_per_element, group = (time.perf_counter() - start) / _elements(group), []
        group.append(feed)
    yield from _run_group(run, together, group)


def _run_group(run: RunModel, together: RunGroup, group: list[Feed]) -> Iterator[Outputs]:
    results: list[Outputs] = []
    if len(group) > 1:
        with suppress(RunError, OutOfMemory):
            results = together(group)
    return (results.pop(0) for _ in group) if results else map(run, group)


def _elements(feeds: list[Feed]) -> int:
    return 1 + sum(array.size for feed in feeds for value in feed.values() for array in arrays(value))
