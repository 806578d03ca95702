"""Makes a sample of each row of a batch, which is that much quicker to run."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnx_fp16.errors import RunError
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.scenario import ONCE
from onnx_fp16.verification.evidence import Sample
from onnx_fp16.verification.judge import Judge


def single_rows(judge: Judge, sample: Sample) -> Generator[Sample, None, None]:
    """None if the sample has only one row, or if the fp32 model does not take one row of it."""
    batched, rows = judge.evidence.interface.batched(sample.feed.shapes)
    if rows < 2 or sample.scenario is not ONCE:
        return
    feed = sample.feed.load()
    with suppress(RunError), judge.backend.open_reference(judge.reference.model) as runner:
        for row in range(rows):
            own = feed | {name: feed[name][row : row + 1] for name in batched}
            expected = OnDisk(runner.run(own), judge.backend.scratch)
            counted = {}
            for name, mask in sample.counted.items():
                whole = sample.expected.shapes.get(name, ())
                if whole[:1] != (rows,) or expected.shapes.get(name) != (1, *whole[1:]) or not _fits(mask, whole):
                    return
                counted[name] = np.broadcast_to(mask, whole)[row : row + 1]
            yield replace(sample, feed=OnDisk(own, judge.backend.scratch), expected=expected, counted=counted)


def _fits(mask: np.ndarray, shape: tuple[int, ...]) -> bool:
    return mask.ndim <= len(shape) and all(
        own in (1, size) for own, size in zip(mask.shape[::-1], shape[::-1], strict=False)
    )
