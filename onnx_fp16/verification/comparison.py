"""Adds up what a candidate does on the evidence, sample by sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.report import Excuse, Stepwise
from onnx_fp16.report.data import AIM
from onnx_fp16.runtime.feeds import Outputs, arrays
from onnx_fp16.samples.scenario import Decoding, Recurrence
from onnx_fp16.verification import stepwise
from onnx_fp16.verification.compare import excuses
from onnx_fp16.verification.compare.error import Difference, broken, difference, new_non_finite
from onnx_fp16.verification.compare.gates import Finding, Gates
from onnx_fp16.verification.compare.near_ties import WIDEST_GAP
from onnx_fp16.verification.evidence import Demand, Evidence, Sample
from onnx_fp16.verification.selections import Excused
from onnx_fp16.verification.thinning import thinned


@dataclass(frozen=True)
class Measurement:
    """One output, held to its tolerance on one sample or on all together."""

    output: str
    sample: Sample | None
    """None for a gate, which pools the samples."""
    needed: float
    """The least tolerance that passes."""
    limit: float
    cause: str
    is_binding: bool = True
    """If not, exceeding the limit only causes a warning."""

    @property
    def score(self) -> float:
        """At most 1 if the output is within its tolerance."""
        if self.limit:
            return self.needed / self.limit
        return math.inf if self.needed else 0.0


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
        """The worst binding error as a share of its tolerance."""
        if self.fault:
            return math.inf
        return max((each.score for each in self.measurements if each.is_binding), default=0.0)

    @property
    def pooled_score(self) -> float:
        """The part of the score that no one sample has."""
        return max((each.score for each in self.measurements if each.sample is None), default=0.0)

    def scores(self) -> dict[Sample, float]:
        """By sample, the worst first."""
        worst = dict.fromkeys(self.by_sample, 0.0)
        for each in self.measurements:
            if each.sample and each.is_binding:
                worst[each.sample] = max(worst[each.sample], each.score)
        return dict(sorted(worst.items(), key=lambda item: -item[1]))

    def as_if_binding(self, samples: Collection[Sample]) -> Comparison:
        """The comparison on these samples alone, had they demanded the tolerance. It holds copies of them that do."""
        strict = {sample: replace(sample, demand=Demand.CLOSE) for sample in samples}
        measurements = [
            replace(each, sample=strict[each.sample], is_binding=True)
            for each in self.measurements
            if each.sample in strict
        ]
        return Comparison(
            self.evidence, measurements, {copy: self.by_sample[sample] for sample, copy in strict.items()}
        )

    def exceeded(self, binding: bool) -> list[Measurement]:
        """The measurements of one kind that are above their limit, the worst first."""
        found = [each for each in self.measurements if each.is_binding == binding and each.score > 1]
        return sorted(found, key=lambda each: -each.score)

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """The worst for each output, over the samples proper."""
        proper = [found for sample, found in self.by_sample.items() if not sample.is_derived]
        return {
            name: reduce(Difference.worst, (each[name] for each in proper))
            for name in self.evidence.tolerances
            if proper
        }

    @property
    def lacks_margin(self) -> bool:
        """Whether the error is beyond the tolerance, or so near to it that on other inputs it may be."""
        tolerances = {name: each for name, each in self.evidence.tolerances.items() if isinstance(each, float)}
        return self.score > 1 or any(
            self.differences[name].relative_l2 > AIM * each for name, each in tolerances.items()
        )

    @cached_property
    def missed(self) -> dict[Sample, Measurement]:
        """Each rollout or probe on which the error is too high, whether or not that binds, with its worst figure."""
        found: dict[Sample, Measurement] = {}
        for each in sorted(self.measurements, key=lambda each: -each.score):
            if each.score > 1 and each.sample and each.sample.is_derived and each.sample not in self.unsteady:
                found.setdefault(each.sample, each)
        return found


class Tally:
    def __init__(self, evidence: Evidence, atol: float) -> None:
        self._evidence, self._atol = evidence, atol
        self._measurements: list[Measurement] = []
        self._by_sample: dict[Sample, dict[str, Difference]] = {}
        self._pooled_gates: dict[str, Gates] = {}
        self._near_ties: list[Excuse] = []
        self._stepwise: list[Stepwise] = []

    @property
    def score_so_far(self) -> float:
        """Without the gates, which decide only at the end."""
        return Comparison(self._evidence, self._measurements).score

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
                is_binding = sample.demand is Demand.CLOSE or (sample.demand is Demand.FINITE and bool(overflow))
                found, limit = differences[name], self._evidence.limits[name]
                self._measurements.append(Measurement(name, sample, found.needed, limit, found.cause, is_binding))
        if isinstance(sample.scenario, Recurrence | Decoding):
            errors = [found.relative_l2 for name, found in differences.items() if name in self._evidence.limits]
            self._stepwise.append(stepwise.describe(sample.scenario, max(errors, default=0.0), expected, actual))

    def add_selections(
        self, excused: Mapping[Step, Excused], outputs: Mapping[Step, str], sample: Sample | None
    ) -> None:
        """The near ties of one derived sample, or of all others. `outputs` names a judged output after each step."""
        for step, found in excused.items():
            label, total = walk.label(step.node), found.other_items.total
            if sample is None and found.count:
                self._near_ties.append(excuses.excuse(excuses.NEAR_TIE, label, found.count, total))
            if step in outputs:
                changed = len(found.other_items.gaps)
                cause = f"near ties change {changed:,} of the {total:,} choices of {label!r}, too many to excuse"
                needed, limit = found.other_items.tolerance_for_their_number(), self._evidence.limits[outputs[step]]
                is_binding = sample is None or sample.demand is Demand.CLOSE
                self._measurements.append(Measurement(outputs[step], sample, needed, limit, cause, is_binding))

    def comparison(self, cpu_nodes: list[str] | None = None) -> Comparison:
        measurements, near_ties = list(self._measurements), list(self._near_ties)
        for name, gates in self._pooled_gates.items():
            finding, limit = gates.worst(), self._evidence.limits[name]
            measurements.append(Measurement(name, None, finding.needed, limit, finding.cause))
            gaps = gates.top_choices.gaps
            if count := int(((gaps > 0) & (gaps <= WIDEST_GAP * limit)).sum()):
                near_ties.append(excuses.excuse(excuses.NEAR_TIE, name, count, gates.top_choices.total))
        return Comparison(self._evidence, measurements, self._by_sample, None, near_ties, self._stepwise, cpu_nodes)

    def _difference(self, sample: Sample, name: str, expected: object, actual: object) -> Difference:
        setting, profile = self._evidence.tolerances[name], sample.profiles[name]
        gates = None
        if isinstance(setting, float) and not isinstance(sample.scenario, Recurrence):  # Its windows have no rows.
            gates = Gates(profile, self._atol)
            if not sample.is_derived:
                gates = self._pooled_gates.setdefault(name, gates)
        atol = self._atol
        if isinstance(sample.scenario, Recurrence):
            atol = max(atol, stepwise.loudest_level(expected))
        found = difference(expected, actual, atol, profile=profile, counted=sample.counted.get(name), gates=gates)
        if callable(setting):
            # The user's function was written for the user's samples.
            return Difference() if sample.is_derived else _ask(setting, expected, actual, found)
        if gates and sample.is_derived:
            needed, cause = max(Finding(found.needed, found.cause), gates.worst())
            return replace(found, needed=needed, cause=cause)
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
    return replace(found, needed=needed, cause=cause, shown=True)
