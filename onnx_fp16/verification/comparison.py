"""Adds up what a candidate does on the evidence, sample by sample."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.report import Excuse, Stepwise
from onnx_fp16.report.data import AIM
from onnx_fp16.runtime.feeds import Outputs, arrays
from onnx_fp16.samples.scenario import Decoding, Recurrence
from onnx_fp16.verification import amplification, stepwise
from onnx_fp16.verification.compare import excuses
from onnx_fp16.verification.compare.error import Difference, Terms, broken, difference, new_non_finite
from onnx_fp16.verification.compare.gates import ratio
from onnx_fp16.verification.evidence import Evidence
from onnx_fp16.verification.sample import Sample
from onnx_fp16.verification.selections import Excused
from onnx_fp16.verification.thinning import thinned


@dataclass(frozen=True)
class Measurement:
    """One output, held to its tolerance on one sample."""

    output: str
    sample: Sample
    by_row: np.ndarray
    """The least tolerance that each row passes at. One figure may stand for all rows."""
    limit: float
    cause: str
    is_finite: bool = True

    @property
    def needed(self) -> float:
        """The least tolerance that passes."""
        return float(self.by_row.max()) / self.sample.leeway

    @cached_property
    def row_scores(self) -> np.ndarray:
        """At most 1 where the row passes."""
        return ratio(self.by_row, np.asarray(self.limit * self.sample.leeway))

    @cached_property
    def score(self) -> float:
        return float(self.row_scores.max())

    @property
    def tolerances(self) -> float:
        """The error in tolerances. For a probe that is more than its score."""
        return self.score * self.sample.leeway


@dataclass(frozen=True)
class Comparison:
    """What a candidate did on some samples. These are figures: only `pipeline/check.py` makes a verdict of them."""

    evidence: Evidence
    measurements: list[Measurement] = field(default_factory=list)
    by_sample: dict[Sample, dict[str, Difference]] = field(default_factory=dict)
    fault: str | None = None
    """Why the candidate could not be judged."""
    near_ties: list[Excuse] = field(default_factory=list)
    stepwise: list[Stepwise] = field(default_factory=list)
    cpu_nodes: list[str] | None = None
    unsteady: frozenset[Sample] = frozenset()
    """The probes that are left out, because they make the fp32 model itself unstable."""

    @property
    def score(self) -> float:
        """The worst error as a share of what it may be."""
        if self.fault:
            return math.inf
        return max((each.score for each in self.measurements), default=0.0)

    def scores(self) -> dict[Sample, float]:
        """By sample, the worst first."""
        worst = dict.fromkeys(self.by_sample, 0.0)
        for each in self.measurements:
            worst[each.sample] = max(worst[each.sample], each.score)
        return dict(sorted(worst.items(), key=lambda item: -item[1]))

    @cached_property
    def row_scores(self) -> dict[Sample, np.ndarray]:
        """For each of the samples proper, the worst score of each row. An output without rows counts for all."""
        found = {sample: np.zeros(sample.rows.count) for sample in self.by_sample if not sample.is_derived}
        for each in self.measurements:
            if each.sample in found:
                found[each.sample] = np.maximum(found[each.sample], each.row_scores)
        return found

    @property
    def is_right_where_seen(self) -> bool:
        """Whether all is within tolerance, apart from rows that are held out."""
        held_out = self.evidence.holdout.is_held_out
        return not self.fault and not any(
            ((each.row_scores > 1) & ~held_out(each.sample)).any() for each in self.exceeded()
        )

    def within(self, evidence: Evidence) -> Comparison | None:
        """The same on a part of the evidence. None if that has a sample which was not measured."""
        samples = set(evidence.everything)
        if not self.fault and not samples <= self.by_sample.keys():
            return None
        measurements = [each for each in self.measurements if each.sample in samples]
        by_sample = {sample: found for sample, found in self.by_sample.items() if sample in samples}
        return replace(self, evidence=evidence, measurements=measurements, by_sample=by_sample)

    def with_more(self, other: Comparison) -> Comparison:
        """`other` has the same candidate on further samples, and the evidence that holds both."""
        if other.fault:
            return other
        measurements, by_sample = [*self.measurements, *other.measurements], self.by_sample | other.by_sample
        return replace(self, evidence=other.evidence, measurements=measurements, by_sample=by_sample)

    def without_leeway(self, samples: Collection[Sample]) -> Comparison:
        """The comparison on these samples alone, had they demanded the tolerance. It holds copies of them that do."""
        strict = {sample: replace(sample, leeway=1) for sample in samples}
        measurements = [
            replace(each, sample=strict[each.sample]) for each in self.measurements if each.sample in strict
        ]
        return Comparison(
            self.evidence, measurements, {copy: self.by_sample[sample] for sample, copy in strict.items()}
        )

    def exceeded(self) -> list[Measurement]:
        """The measurements that fail, the worst first."""
        return sorted((each for each in self.measurements if each.score > 1), key=lambda each: -each.score)

    def without_unsteady(self, probes: frozenset[Sample]) -> Comparison:
        """A candidate must still be finite on them."""
        kept = [each for each in self.measurements if each.sample not in probes or not each.is_finite]
        return replace(self, measurements=kept, unsteady=probes)

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """The worst for each output, over the samples proper."""
        proper = [found for sample, found in self.by_sample.items() if not sample.is_derived]
        return {
            name: reduce(Difference.worst, (each[name] for each in proper))
            for name in self.evidence.tolerances
            if proper
        }

    @cached_property
    def headroom(self) -> float:
        """Above 1 if the model amplifies errors unevenly, so that other rows may score so many times higher."""
        return amplification.headroom(np.concatenate([np.zeros(0), *self.row_scores.values()]))

    @property
    def is_unsafe(self) -> bool:
        """Whether the error is beyond the tolerance, or must be expected to be on other rows."""
        worst_row = max((scores.max() for scores in self.row_scores.values()), default=0.0)
        return self.score > 1 or bool(worst_row * self.headroom > 1)

    @property
    def lacks_margin(self) -> bool:
        """Whether the error is beyond the tolerance, or so near to it that on other inputs it may be."""
        tolerances = {name: each for name, each in self.evidence.tolerances.items() if isinstance(each, float)}
        return self.is_unsafe or any(
            self.differences[name].relative_l2 > AIM * each for name, each in tolerances.items()
        )

    @cached_property
    def missed(self) -> dict[Sample, Measurement]:
        """Each rollout or probe that is beyond the tolerance, even if it passes, with its worst figure."""
        found: dict[Sample, Measurement] = {}
        for each in sorted(self.measurements, key=lambda each: -each.score):
            if each.tolerances > 1 and each.sample.is_derived:
                found.setdefault(each.sample, each)
        return found


class Tally:
    def __init__(self, evidence: Evidence, config: OptimizationConfig) -> None:
        self._evidence, self._config = evidence, config
        self._measurements: list[Measurement] = []
        self._by_sample: dict[Sample, dict[str, Difference]] = {}
        self._near_ties: Counter[str] = Counter()
        self._choices: Counter[str] = Counter()
        """These two are by the node that selects."""
        self._stepwise: list[Stepwise] = []
        self.score_so_far = 0.0

    def add(self, sample: Sample, expected: Outputs, actual: Outputs) -> None:
        differences = self._by_sample[sample] = {}
        for name in self._evidence.tolerances:
            if name not in actual:  # A rollout watches only some outputs.
                continue
            overflow = next(_overflows(expected[name], actual[name]), None)
            if overflow:
                differences[name] = broken(overflow)
            else:
                pair = (_as_stored(sample, name, values[name]) for values in (expected, actual))
                differences[name] = self._difference(sample, name, *pair)
            if name in self._evidence.limits:
                found, limit = differences[name], self._evidence.limits[name]
                self._note(Measurement(name, sample, found.by_row, limit, found.cause, not overflow))
        if isinstance(sample.scenario, Recurrence | Decoding):
            errors = [found.relative_l2 for name, found in differences.items() if name in self._evidence.limits]
            self._stepwise.append(stepwise.describe(sample.scenario, max(errors, default=0.0), expected, actual))

    def add_selections(self, excused: Mapping[Step, Excused], outputs: Mapping[Step, str], sample: Sample) -> None:
        """`outputs` names a judged output after each step."""
        for step, found in excused.items():
            label = walk.label(step.node)
            if not sample.is_derived:
                self._near_ties[label] += found.count
                self._choices[label] += found.total
            if step in outputs:
                cause = (
                    f"near ties change {found.count:,} of the {found.total:,} choices of {label!r}, too many to excuse"
                )
                needed, limit = np.full(1, found.crowding), self._evidence.limits[outputs[step]]
                self._note(Measurement(outputs[step], sample, needed, limit, cause))

    def comparison(self, cpu_nodes: list[str] | None = None) -> Comparison:
        near_ties = [
            excuses.excuse(excuses.NEAR_TIE, label, count, self._choices[label])
            for label, count in self._near_ties.items()
            if count
        ]
        return Comparison(
            self._evidence, self._measurements, self._by_sample, None, near_ties, self._stepwise, cpu_nodes
        )

    def _note(self, measurement: Measurement) -> None:
        self._measurements.append(measurement)
        self.score_so_far = max(self.score_so_far, measurement.score)

    def _difference(self, sample: Sample, name: str, expected: object, actual: object) -> Difference:
        setting, atol = self._evidence.tolerances[name], self._config.atol
        tolerance = setting if isinstance(setting, float) else None
        if isinstance(sample.scenario, Recurrence):  # Its windows have no lines or channels for the gates.
            tolerance, atol = None, max(atol, stepwise.loudest_level(expected))
        axis, counted = sample.rows.output_axes.get(name), sample.counted.get(name)
        is_strict = self._config.strict and not sample.is_derived
        found = difference(expected, actual, Terms(atol, sample.profiles[name], axis, counted, tolerance, is_strict))
        if callable(setting):
            # The user's function was written for the user's samples.
            return Difference() if sample.is_derived else _ask(setting, expected, actual, found)
        return found


def _as_stored(sample: Sample, name: str, value: object) -> object:
    """The output, thinned if that is how the probe's reference is stored."""
    if sample.change and isinstance(value, np.ndarray) and value.size > math.prod(sample.expected.shapes.get(name, ())):
        return thinned(value) if value.ndim else value
    return value


def _overflows(expected: object, actual: object) -> Iterator[str]:
    """Where an output is not finite, and the reference's is. Without a reference of its shape, anywhere."""
    references = list(arrays(expected))
    for at, array in enumerate(arrays(actual)):
        if array.dtype.kind != "f":
            continue
        has_reference = (
            at < len(references) and references[at].shape == array.shape and references[at].dtype.kind == "f"
        )
        if cause := new_non_finite(references[at] if has_reference else np.zeros(()), array):
            yield cause


def _ask(function: Callable[..., object], expected: object, actual: object, found: Difference) -> Difference:
    """The user's function returns whether the output passes, or an error to hold to the tolerance."""
    answer = function(expected, actual)
    if answer is None or isinstance(answer, bool | np.bool_):
        needed, cause = 0.0 if answer else math.inf, "its function in output_tolerances refuses it"
    else:
        error = float(answer)  # type: ignore[arg-type]
        needed, cause = math.inf if math.isnan(error) else error, f"its function gives an error of {error:.2e}"
    return replace(found, by_row=np.full(1, needed), cause=cause, shown=True)
