"""Makes samples: it finds the rows and the padding of each output, and the scales that errors are measured by."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from onnx_fp16.errors import InputError, RunError
from onnx_fp16.interface.padding import Counted, Padding
from onnx_fp16.interface.rows import RowFinder, Rows
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel, floats
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.probes import Probe
from onnx_fp16.samples.scenario import ONCE, Recurrence, Scenario
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.verification.compare.error import in_rows
from onnx_fp16.verification.compare.profile import Masks, Profile, Reference, Scales, profile_of
from onnx_fp16.verification.other_masks import OtherMasks
from onnx_fp16.verification.sample import PROBE_LIMIT, Sample
from onnx_fp16.verification.thinning import is_thinned, thinned


class Run(NamedTuple):
    name: str
    feed: OnDisk
    outputs: OnDisk
    file: str | None = None


@dataclass(frozen=True)
class SampleMaker:
    """Adds to a feed and its outputs all that is needed to judge them."""

    padding: Padding
    other_masks: OtherMasks
    """The model that `padding` runs. Whoever makes samples closes it afterwards."""
    row_finder: RowFinder
    masks_in: Callable[[str], Masks]
    limits: Mapping[str, float]
    scratch: Scratch

    def samples(self, runs: list[Run]) -> list[Sample]:
        profiles: dict[str, Profile] = {}
        samples = []
        for name, feed, expected, file in runs:
            outputs = expected.load()
            counted = self.padding.counted(feed.load(), outputs)
            try:
                refuse_nan(outputs, self.limits, counted)
            except RunError as error:
                raise InputError(f"{name}: the fp32 model fails on it: {error}.") from None
            rows = self.row_finder.rows(feed.shapes, outputs)
            samples.append(Sample(name, feed, expected, profiles, rows, counted, file=file))
        for output in runs[0].outputs.names:
            profiles[output] = self._profile(output, samples)
        return samples

    def like(self, model: Sample, name: str, feed: Feed, run: RunModel) -> Sample | None:
        """Another sample that is judged by the same scales. None if the fp32 model does not take the feed."""
        try:
            outputs = run(feed)
            counted = self.padding.counted(feed, outputs)
            refuse_nan(outputs, self.limits, counted)
        except RunError:
            return None
        stored, expected = OnDisk(feed, self.scratch), OnDisk(outputs, self.scratch)
        return Sample(name, stored, expected, model.profiles, self.row_finder.rows(stored.shapes, outputs), counted)

    def of_rows(self, sample: Sample, rows: Sequence[int], run: RunModel) -> Sample | None:
        return self.like(sample, f"some rows of {sample.name}", sample.rows.take(sample.feed.load(), rows), run)

    def derived(
        self,
        name: str,
        feed: Feed,
        outputs: Outputs,
        scenario: Scenario = ONCE,
        counted: Counted | None = None,
        usual: Mapping[str, Profile] | None = None,
    ) -> Sample:
        """`usual` has the profiles of the samples, for a probe."""
        stored, expected = OnDisk(feed, self.scratch), OnDisk(outputs, self.scratch)
        rows = Rows() if isinstance(scenario, Recurrence) else self.row_finder.rows(stored.shapes, outputs)
        sample = Sample(name, stored, expected, {}, rows, counted or {}, scenario, is_derived=True)
        profiles = {}
        for output in outputs:
            own, spread = self._profile(output, [sample]), usual[output].line_spread if usual else 0.0
            without_fills = own.without_fills and _of_made_up_rows(own.without_fills, spread)
            profiles[output] = replace(own, of_all=_of_made_up_rows(own.of_all, spread), without_fills=without_fills)
        return replace(sample, profiles=profiles)

    def probe(self, probe: Probe, usual: Mapping[str, Profile]) -> Sample:
        counted, outputs = self.padding.counted(probe.feed, probe.outputs), dict(probe.outputs)
        for name, value in probe.outputs.items():
            if not isinstance(value, np.ndarray):
                continue
            if probe.change.rows is not None:  # A row that is all padding has no right answer.
                counted[name] = counted.get(name, np.True_) & _in_rows(value, probe.change.rows)
            if is_thinned(value):
                outputs[name] = thinned(value)
                if name in counted:
                    counted[name] = thinned(np.broadcast_to(counted[name], value.shape))
        sample = self.derived(f"the probe {probe.change.name}", probe.feed, outputs, ONCE, counted, usual)
        return replace(sample, leeway=PROBE_LIMIT, change=probe.change, seconds=probe.seconds)

    def _profile(self, output: str, samples: Sequence[Sample]) -> Profile:
        def references() -> Iterator[Reference]:
            for each in samples:
                for array in floats(each.expected.load_one(output)):
                    yield in_rows(array, each.counted.get(output), each.rows.output_axes.get(output))

        return profile_of(references, partial(self.masks_in, output))


def _of_made_up_rows(scales: Scales, usual_spread: float) -> Scales:
    """On a near-silent input all rows and scores may be alike. That matters no more than it does on the samples."""
    return replace(scales, line_spread=max(scales.line_spread, usual_spread), row_distance=0.0)


def refuse_nan(outputs: Outputs, names: Iterable[str], counted: Counted) -> None:
    for name in names:
        if any((np.isnan(array) & counted.get(name, True)).any() for array in floats(outputs[name])):
            raise RunError(f"the reference output {name!r} already holds NaN, so there is nothing to compare with")


def _in_rows(output: np.ndarray, rows: tuple[bool, ...]) -> np.ndarray:
    """True in these rows of the output. Nowhere, if its first axis is not the batch."""
    if output.shape[:1] != (len(rows),):
        return np.array(False)
    return np.reshape(rows, [len(rows)] + [1] * (output.ndim - 1))
