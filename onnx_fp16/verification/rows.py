"""Makes samples for a search out of those that it has: single rows, which are quicker to run, and rows like them."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

import numpy as np

from onnx_fp16.errors import RunError
from onnx_fp16.progress import advance
from onnx_fp16.runtime.feeds import Feed, RunModel
from onnx_fp16.samples.scenario import ONCE
from onnx_fp16.samples.variations import varied
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.sample import Sample

_Item = TypeVar("_Item")


def single_rows(judge: Judge, sample: Sample) -> Generator[Sample, None, None]:
    """None if the sample has only one row, or if the fp32 model does not take one row of it."""
    if sample.rows.count < 2 or sample.scenario is not ONCE:
        return
    with suppress(RunError), _reference(judge) as run:
        for row in range(sample.rows.count):
            if not (found := judge.evidence.maker.of_rows(sample, [row], run)):
                return
            yield found


def with_a_typical_one(hardest_first: list[_Item], most: int) -> list[_Item]:
    """So many of the first. The last of them is one from the middle, which shows what is amplified on the others."""
    if len(hardest_first) <= most:
        return hardest_first
    return [*hardest_first[: most - 1], hardest_first[max(len(hardest_first) // 2, most - 1)]]


def hardest_rows(judge: Judge, samples: list[Sample], scores: Mapping[Sample, np.ndarray], most: int) -> list[Sample]:
    """Each sample, cut down to so many of its rows with the highest scores if the fp32 model takes those alone."""
    large = [sample for sample in samples if sample in scores and sample.rows.count > most]
    smaller: dict[Sample, Sample | None] = {}
    if large:
        with suppress(RunError), _reference(judge) as run:
            for sample in large:
                rows = sorted(with_a_typical_one(np.argsort(-scores[sample], kind="stable").tolist(), most))
                smaller[sample] = judge.evidence.maker.of_rows(sample, rows, run)
    return [smaller.get(sample) or sample for sample in samples]


def rows_like_the_samples(judge: Judge, count: int) -> list[Sample]:
    """At most so many, since the fp32 model may refuse some. They are the same in every run."""
    evidence, rng, made = judge.evidence, np.random.default_rng(0), []
    main = evidence.interface.main
    batch_axis = evidence.interface.batch_axis(main) if main else None
    takes_one_row = main is not None and batch_axis is not None and main.is_dynamic(batch_axis)

    def any_row(sample: Sample) -> Feed:
        feed = sample.feed.load()
        return sample.rows.take(feed, [int(rng.integers(sample.rows.count))]) if takes_one_row else feed

    with suppress(RunError), _reference(judge) as run:
        for number in range(count):
            advance("make rows like the samples", number, count)
            sample, other = (evidence.samples[at % len(evidence.samples)] for at in (number, rng.integers(2**31)))
            feed = varied(evidence.interface, any_row(sample), any_row(other), rng)
            if feed and (found := evidence.maker.like(sample, f"a row made from {sample.name}", feed, run)):
                made.append(found)
    return made


@contextmanager
def _reference(judge: Judge) -> Iterator[RunModel]:
    with judge.backend.open_reference(judge.reference.model) as runner, closing(judge.evidence.maker.other_masks):
        yield runner.run
