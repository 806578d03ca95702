"""Probes for integer inputs: longer sequences, padding, later positions, and other ids or classes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.cost import predicts_its_length
from onnx_fp16.samples.probes.change import Change, Proposal
from onnx_fp16.samples.probes.sources import Sources
from onnx_fp16.samples.synthetic.feeds import Recipe, distinct_feeds

_LONGEST = 512
_PADDED_LENGTH = 32
_LATER_POSITIONS = (30000, 4000, 1500, 400, 60)


def long_and_padded(sources: Sources) -> Iterator[Proposal]:
    """Random tokens, since one unseen token can raise a peak 70 times. All else comes from the smallest sample."""
    ids = _sequence(sources)
    if ids is None:
        return
    sample = sources.samples[0]
    like, tokens = sample.load(), max(int(np.prod(sample.shapes[ids.name])), 1)
    longest = _LONGEST
    if predicts_its_length(sources.flow):
        longest = min(longest, 2 * max(each.shapes[ids.name][-1] for each in sources.samples))

    def feeds(recipes: Iterable[Recipe]) -> Iterator[tuple[Recipe, Feed]]:
        return distinct_feeds(sources.inputs, recipes, {}, like)

    def long() -> Iterator[tuple[Change, Feed]]:
        # A table of positions sets the model's limit, and some models skip its first two rows.
        table_rows = {stored.dims[0] for stored in sources.flow.stored.values() if len(stored.dims) == 2}
        limits = {longest, 256, 128, 64, 32, 8, 1} | table_rows | {rows - 2 for rows in table_rows}
        lengths = sorted((length for length in limits if 0 < length <= longest), reverse=True)
        for _, feed in feeds(Recipe(1, length, filled=(1.0,), variant=7) for length in lengths):
            length = feed[ids.name].shape[-1]
            yield Change(ids.name, f"of {length} random tokens", f"up to {length} random tokens"), feed

    def padded(filled: tuple[float, ...]) -> Iterator[tuple[Change, Feed]]:
        recipes = [Recipe(3, length, filled=filled, variant=8) for length in (_PADDED_LENGTH, 8)]
        for recipe, feed in feeds([*recipes, *(replace(recipe, filled=(0.5,)) for recipe in recipes)]):
            rows = tuple(np.resize(recipe.filled, len(feed[ids.name])) > 0)
            yield Change(ids.name, "with padded rows", "padded rows", rows=rows), feed

    is_fixed = isinstance(ids.shape[-1], int)
    yield Proposal(long(), sources.seconds(sample, 1 if is_fixed else longest / tokens))
    # A full row, a half-padded one and one that is all padding: in one batch, if the model takes three rows.
    batches: list[tuple[float, ...]] = [(1.0, 0.5, 0.0)]
    if isinstance(ids.shape[0], int) and ids.shape[0] < 3:
        batches = [(0.5,), (0.0,)]
    for filled in batches:  # A mask shows on no other probe.
        yield Proposal(padded(filled), sources.seconds(sample), is_essential=True)


def positions(sources: Sources) -> Iterator[Proposal]:
    specs, sample = sources.with_role(Role.POSITIONS), sources.samples[0]

    def later() -> Iterator[tuple[Change, Feed]]:
        feed = sample.load()
        last = max(int(feed[spec.name].max(initial=0)) for spec in specs)
        for shift in _LATER_POSITIONS:
            if all(last + shift <= np.iinfo(spec.dtype).max for spec in specs):
                name = f"with {specs[0].name!r} moved on by {shift:,}"
                moved = {spec.name: feed[spec.name] + shift for spec in specs}
                yield Change(specs[0].name, name, f"up to {last + shift:,}"), feed | moved

    if specs:
        yield Proposal(later(), sources.seconds(sample))


def other_ids(sources: Sources) -> Iterator[Proposal]:
    """Ids from all over each table, its last row too: other speakers, classes or items, and rare tokens."""
    specs, sample = [spec for spec in sources.with_role(Role.IDS) if spec.rows > 1], sources.samples[0]
    if not specs:
        return
    feed = sample.load()
    is_single = any(feed[spec.name].size == 1 for spec in specs)
    for seed in range(3 if is_single else 1):
        rng, changed = np.random.default_rng(seed), {}
        for spec in specs:
            rows = min(spec.rows, np.iinfo(spec.dtype).max)
            changed[spec.name] = rng.integers(0, rows, feed[spec.name].shape).astype(spec.dtype)
            if not seed:
                changed[spec.name].reshape(-1)[-1:] = rows - 1
        leader = max(specs, key=lambda spec: spec.rows).name
        change = Change(leader, f"with other ids in {leader!r}", "ids from the whole table")
        yield Proposal([(change, feed | changed)], sources.seconds(sample))


def _sequence(sources: Sources) -> Input | None:
    return next((spec for spec in sources.with_role(Role.IDS) if spec.shape), None)
