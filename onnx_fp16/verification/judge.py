"""Runs a candidate on the evidence, and says whether it gives the reference's answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import RunError
from onnx_fp16.graph.flow import Flow
from onnx_fp16.progress import advance
from onnx_fp16.runtime.executor import Executor
from onnx_fp16.runtime.feeds import Feed, Outputs, arrays
from onnx_fp16.runtime.providers import Backend
from onnx_fp16.simulation.noise import noise_seeds
from onnx_fp16.simulation.runner import Instrument, Runner
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import Target
from onnx_fp16.verification.compare import ties
from onnx_fp16.verification.compare.error import Difference, broken, difference, new_non_finite
from onnx_fp16.verification.compare.padding import Padding
from onnx_fp16.verification.evidence import Evidence, Sample

PADDING_NOTE = "Positions that the attention mask excludes were left out, and only had to be finite."
TIES_NOTE = "Near ties changed a selection; rows were matched before they were compared."


@dataclass
class Outcome:
    """What a candidate did on some samples."""

    by_sample: dict[Sample, dict[str, Difference]] = field(default_factory=dict)
    ratios: dict[tuple[Sample, str], float] = field(default_factory=dict)
    """For each sample and judged output, the tolerance that it needs over the one that it has."""
    fault: str | None = None
    """Why the candidate could not be judged."""
    notes: list[str] = field(default_factory=list)
    cpu_nodes: list[str] | None = None

    @property
    def score(self) -> float:
        """At most 1 if every output is within its tolerance."""
        return math.inf if self.fault else max(self.ratios.values(), default=0.0)

    def scores(self) -> dict[Sample, float]:
        """By sample, the worst first."""
        worst = dict.fromkeys(self.by_sample, 0.0)
        for (sample, _), ratio in self.ratios.items():
            worst[sample] = max(worst[sample], ratio)
        return dict(sorted(worst.items(), key=lambda item: -item[1]))


class Judge:
    def __init__(
        self,
        reference: Flow,
        evidence: Evidence,
        config: OptimizationConfig,
        backend: Backend,
        target: Target,
        scratch: Scratch,
    ) -> None:
        self.reference, self.evidence, self.config = reference, evidence, config
        self.backend, self.target, self.scratch = backend, target, scratch
        self._padding, self._seeds = Padding(reference.model), noise_seeds(reference.model)
        self._selects = bool(ties.choosers(reference, target.half))
        # A half-precision counter can stall, and its loop never end.
        time_limit = 60 + 200 * evidence.slowest if backend.method == "simulated" else 3600
        self.executor = replace(backend.for_candidates, time_limit=time_limit)

    def open(self, model: ModelProto, instrument: Instrument | None = None) -> Runner:
        """A candidate, on the backend."""
        return Runner(model, self.executor, self.target, self.scratch, seeds=self._seeds, instrument=instrument)

    def open_for_measuring(self, model: ModelProto, instrument: Instrument) -> Runner:
        """A model to be measured and not judged. It runs on the CPU, where any half precision in it is simulated."""
        return Runner(model, Executor("cpu"), self.target, self.scratch, seeds=self._seeds, instrument=instrument)

    def compare(
        self, candidate: ModelProto, samples: Sequence[Sample] | None = None, give_up_above: float = math.inf
    ) -> Outcome:
        """By default on all samples and probes. Stops at the first that scores above `give_up_above`."""
        chosen = [*self.evidence.samples, *self.evidence.probes] if samples is None else samples
        outcome, doing = Outcome(), "load"
        try:
            with self.open(candidate) as runner:
                outcome.cpu_nodes = runner.cpu_nodes
                for done, sample in enumerate(chosen):
                    if samples is None:
                        advance("verify", done, len(chosen))
                    doing, feed = f"run on {sample.name}", sample.feed.load()
                    outputs = sample.scenario.outputs(runner.run, feed)
                    self._record(
                        outcome, sample, self._differences(outcome, sample, feed, sample.expected.load(), outputs)
                    )
                    if not self._selects and outcome.score > give_up_above:
                        break
        except RunError as error:
            outcome.fault = f"The fp16 model does not {doing}: {error}."
            return outcome
        if self._selects:
            self._excuse_ties(outcome, candidate)
        return outcome

    def _differences(
        self, outcome: Outcome, sample: Sample, feed: Feed, expected: Outputs, actual: Outputs
    ) -> dict[str, Difference]:
        if sample.is_probe:
            return {
                name: broken(cause)
                for name in self.evidence.tolerances
                for cause in _overflows(expected.get(name), actual[name])
            }
        found = {}
        for name, tolerance in self.evidence.tolerances.items():
            counted = self._padding.counted(name, expected[name], feed)
            if counted is not None and PADDING_NOTE not in outcome.notes:
                outcome.notes.append(PADDING_NOTE)
            found[name] = difference(expected[name], actual[name], self.config.atol, counted)
            if callable(tolerance):
                found[name] = _ask(tolerance, expected[name], actual[name], found[name])
        return found

    def _record(self, outcome: Outcome, sample: Sample, differences: dict[str, Difference]) -> None:
        outcome.by_sample[sample] = differences
        for name, found in differences.items():
            if (limit := self.evidence.limits.get(name)) is not None:
                outcome.ratios[sample, name] = found.needed / limit if limit else math.inf if found.needed else 0.0

    def _excuse_ties(self, outcome: Outcome, candidate: ModelProto) -> None:
        failed = list(dict.fromkeys(s for (s, _), ratio in outcome.ratios.items() if ratio > 1 and not s.is_probe))
        choices = ties.pair_choices(self.reference, Flow(candidate), self.target.half) if failed else []
        if not choices:
            return
        steps = [choice.candidate for choice in choices]
        try:
            with (
                self.open(candidate, lambda model: ties.expose(model, steps)) as free,
                self.open_for_measuring(self.reference.model, lambda model: ties.force(model, choices)) as forced,
            ):
                for sample in failed:
                    feed = sample.feed.load()
                    actual = free.run(feed)
                    expected = forced.run(feed | ties.forced_feed(choices, actual))
                    needed = max(ties.tolerance_needed(choice, expected, actual) for choice in choices)
                    if 0 < needed <= self.config.tolerance:
                        self._record(outcome, sample, self._differences(outcome, sample, feed, expected, actual))
                        if TIES_NOTE not in outcome.notes:
                            outcome.notes.append(TIES_NOTE)
        except RunError:
            return  # The choices do not even fit the reference, so the failure stands.


def _overflows(expected: object, actual: object) -> Iterator[str]:
    """Where a probe's output is not finite, and the reference's is."""
    references = list(arrays(expected))
    for at, array in enumerate(arrays(actual)):
        known = at < len(references) and references[at].shape == array.shape
        if array.dtype.kind == "f" and (cause := new_non_finite(references[at] if known else np.zeros(()), array)):
            yield cause


def _ask(function: Callable[..., object], expected: object, actual: object, found: Difference) -> Difference:
    """The user's function returns whether the output passes, or an error to hold to the tolerance."""
    if overflow := next(_overflows(expected, actual), None):
        return broken(overflow)
    answer = function(expected, actual)
    if answer is None or isinstance(answer, bool | np.bool_):
        return replace(
            found, needed=0.0 if answer else math.inf, cause="its function in output_tolerances refuses it", shown=True
        )
    error = float(answer)  # type: ignore[arg-type]
    return replace(
        found,
        needed=math.inf if math.isnan(error) else error,
        cause=f"its function gives an error of {error:.2e}",
        shown=True,
    )
