"""Adds up what a candidate does on the evidence, sample by sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.report import Excuse, Stepwise
from onnx_fp16.runtime.feeds import Outputs, arrays
from onnx_fp16.samples.scenario import Decoding, Stream
from onnx_fp16.verification import stepwise
from onnx_fp16.verification.compare import excuses
from onnx_fp16.verification.compare.error import Difference, broken, difference, new_non_finite
from onnx_fp16.verification.compare.gates import Finding, Gates
from onnx_fp16.verification.compare.near_ties import WIDEST_GAP
from onnx_fp16.verification.evidence import Demand, Evidence, Sample
from onnx_fp16.verification.selections import Excused
from onnx_fp16.verification.thinning import thinned


@dataclass(frozen=True)
class Check:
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
class Outcome:
    """What a candidate did on some samples."""

    checks: list[Check] = field(default_factory=list)
    by_sample: dict[Sample, dict[str, Difference]] = field(default_factory=dict)
    fault: str | None = None
    """Why the candidate could not be judged."""
    near_ties: list[Excuse] = field(default_factory=list)
    stepwise: list[Stepwise] = field(default_factory=list)
    cpu_nodes: list[str] | None = None

    @property
    def score(self) -> float:
        """At most 1 if the candidate passes."""
        if self.fault:
            return math.inf
        return max((check.score for check in self.checks if check.is_binding), default=0.0)

    @property
    def pooled_score(self) -> float:
        """The part of the score that no one sample has."""
        return max((check.score for check in self.checks if check.sample is None), default=0.0)

    def scores(self) -> dict[Sample, float]:
        """By sample, the worst first."""
        worst = dict.fromkeys(self.by_sample, 0.0)
        for check in self.checks:
            if check.sample and check.is_binding:
                worst[check.sample] = max(worst[check.sample], check.score)
        return dict(sorted(worst.items(), key=lambda item: -item[1]))

    def as_if_binding(self, samples: Collection[Sample]) -> Outcome:
        """The outcome on these samples alone, had they demanded the tolerance. It holds copies of them that do."""
        strict = {sample: replace(sample, demand=Demand.CLOSE) for sample in samples}
        checks = [
            replace(each, sample=strict[each.sample], is_binding=True) for each in self.checks if each.sample in strict
        ]
        return Outcome(checks, {copy: self.by_sample[sample] for sample, copy in strict.items()})

    def exceeded(self, binding: bool) -> list[Check]:
        """The checks of one kind that are above their limit, the worst first."""
        found = [check for check in self.checks if check.is_binding == binding and check.score > 1]
        return sorted(found, key=lambda check: -check.score)


class Tally:
    def __init__(self, evidence: Evidence, atol: float) -> None:
        self._evidence, self._atol = evidence, atol
        self._checks: list[Check] = []
        self._by_sample: dict[Sample, dict[str, Difference]] = {}
        self._pooled_gates: dict[str, Gates] = {}
        self._near_ties: list[Excuse] = []
        self._stepwise: list[Stepwise] = []

    @property
    def score_so_far(self) -> float:
        """Without the gates, which decide only at the end."""
        return Outcome(self._checks).score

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
                self._checks.append(Check(name, sample, found.needed, limit, found.cause, is_binding))
        if isinstance(sample.scenario, Stream | Decoding):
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
                self._checks.append(Check(outputs[step], sample, needed, limit, cause, is_binding))

    def outcome(self, cpu_nodes: list[str] | None) -> Outcome:
        checks, near_ties = list(self._checks), list(self._near_ties)
        for name, gates in self._pooled_gates.items():
            finding, limit = gates.worst(), self._evidence.limits[name]
            checks.append(Check(name, None, finding.needed, limit, finding.cause))
            gaps = gates.top_choices.gaps
            if count := int(((gaps > 0) & (gaps <= WIDEST_GAP * limit)).sum()):
                near_ties.append(excuses.excuse(excuses.NEAR_TIE, name, count, gates.top_choices.total))
        return Outcome(checks, self._by_sample, None, near_ties, self._stepwise, cpu_nodes)

    def _difference(self, sample: Sample, name: str, expected: object, actual: object) -> Difference:
        setting, profile = self._evidence.tolerances[name], sample.profiles[name]
        gates = None
        if isinstance(setting, float) and not isinstance(sample.scenario, Stream):  # Its windows have no rows.
            gates = Gates(profile, self._atol)
            if not sample.is_derived:
                gates = self._pooled_gates.setdefault(name, gates)
        atol = self._atol
        if isinstance(sample.scenario, Stream):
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
