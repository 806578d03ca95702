"""Verifies a written file, and puts the outcome into words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

from onnx_fp16.errors import InputError
from onnx_fp16.graph import walk
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.report import Excuse, OutputError, ProbeResult
from onnx_fp16.report.data import AIM
from onnx_fp16.runtime.providers import Backend
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.verification import spans
from onnx_fp16.verification.compare import excuses
from onnx_fp16.verification.compare.error import Difference
from onnx_fp16.verification.evidence import Evidence, Sample
from onnx_fp16.verification.interface import interface_fault
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.loading import load_as_written
from onnx_fp16.verification.outcome import Check, Outcome

_LISTED_OUTPUTS = 3
_NOTHING_SHOWN = (
    "Nothing was shown: on every sample the reference is empty, ignored, or below the floor that atol sets. "
    "Give samples that make the model respond, or lower atol."
)


def verify_file(judge: Judge, file: Loaded, will_be_repaired: bool = False) -> Verdict:
    """Show that the file loads as it was written, and compare it with the reference.

    A file that `will_be_repaired` is compared first. If it then needs repair, it will probably be replaced, so loading
    it is left to `finish_verifying`.
    """
    if fault := interface_fault(judge.reference.model, file.model):
        return _unusable(judge, fault)
    try:
        flow = Flow(canonicalise(file).model)
    except InputError as error:
        cause = str(error).replace(str(file.path), Path(file.name).name).rstrip(".")
        return _unusable(judge, f"The {judge.target.half.label} model does not load: {cause}.")
    compared = _compared(judge, file, flow) if will_be_repaired else None
    if compared and compared.needs_repair and not compared.outcome.fault:
        return compared
    return _loaded(judge, file, flow, compared)


def finish_verifying(judge: Judge, file: Loaded, compared: Verdict) -> Verdict:
    """The verdict on a file that `awaits_loading`, and that repair has not replaced."""
    assert compared.flow
    return _loaded(judge, file, compared.flow, compared)


def _loaded(judge: Judge, file: Loaded, flow: Flow, compared: Verdict | None) -> Verdict:
    loading = load_as_written(judge, file, flow)
    if loading.fault:
        return _unusable(judge, loading.fault)
    notes = [loading.note] if loading.note else []
    return replace(compared or _compared(judge, file, flow), notes=notes, awaits_loading=False)


def _compared(judge: Judge, file: Loaded, flow: Flow) -> Verdict:
    outcome = judge.compare(flow.model)
    missed = {check.sample for check in outcome.exceeded(binding=False)}
    unsteady = frozenset(probe for probe in judge.evidence.probes if probe in missed and not judge.is_steady(probe))
    return Verdict(judge.evidence, judge.backend, flow, outcome, unsteady, file=file.path, awaits_loading=True)


def _unusable(judge: Judge, fault: str) -> Verdict:
    return Verdict(judge.evidence, judge.backend, None, Outcome(fault=fault))


@dataclass(frozen=True)
class Verdict:
    """What came of verifying one file. Nothing here runs a model."""

    evidence: Evidence
    backend: Backend
    flow: Flow | None
    """The model as it was read back from the file. None if it does not load or run."""
    outcome: Outcome
    unsteady: frozenset[Sample] = frozenset()
    """The probes that are left out, because they make the fp32 model itself unstable."""
    notes: Sequence[str] = ()
    file: Path | None = None
    awaits_loading: bool = False
    """Whether the file has only been compared so far. Such a verdict must not be reported as a pass."""

    @property
    def is_models_failure(self) -> bool:
        """Whether it fails for a cause that another conversion might avoid."""
        return self.outcome.score > 1 and not self.backend.fault

    @property
    def needs_repair(self) -> bool:
        """Whether it fails, or passes so narrowly that other inputs may."""
        if self.backend.fault:
            return False
        for name, found in self.differences.items():
            tolerance = self.evidence.tolerances[name]
            if isinstance(tolerance, float) and found.relative_l2 > AIM * tolerance:
                return True
        return self.is_models_failure

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """The worst for each output, over the samples proper."""
        if self.outcome.fault:
            return {}
        by_sample = [self.outcome.by_sample[sample] for sample in self.evidence.samples]
        return {name: reduce(Difference.worst, (each[name] for each in by_sample)) for name in self.evidence.tolerances}

    @property
    def excused(self) -> list[Excuse]:
        """All that was left out of the comparison on the samples proper."""
        found = []
        for name, difference in self.differences.items():
            if name in self.evidence.limits:
                for kind, count in difference.excused.items():
                    found.append(excuses.excuse(kind, name, count, difference.elements))
        return found + self.outcome.near_ties

    @cached_property
    def missed(self) -> dict[Sample, Check]:
        """Each rollout or probe on which the error is too high, whether or not that fails, with its worst check."""
        found: dict[Sample, Check] = {}
        for check in sorted(self.outcome.checks, key=lambda check: -check.score):
            if check.score > 1 and check.sample and check.sample.is_derived and check.sample not in self.unsteady:
                found.setdefault(check.sample, check)
        return found

    @property
    def warnings(self) -> list[str]:
        """Where the model stops being right, beyond the samples."""
        lines: list[str] = []
        if self.is_models_failure:
            return lines
        for sample, check in self.missed.items():
            if sample.change:
                lines.append(f"Output {check.output!r} stops being right on {sample.name}: {check.cause}.")
            else:
                lines.append(
                    f"The model may drift. After {sample.name}, output {check.output!r} is wrong: {check.cause}."
                )
        return lines

    @property
    def probes(self) -> list[ProbeResult]:
        results = []
        for probe in self._judged_probes:
            assert probe.change
            judged = [found for name, found in self.outcome.by_sample[probe].items() if name in self.evidence.limits]
            error = max((found.relative_l2 for found in judged), default=0.0)
            results.append(ProbeResult(probe.change.input, probe.name, error, probe not in self.missed))
        return results

    @property
    def spans(self) -> dict[str, str]:
        return spans.describe(
            [(probe.change, probe not in self.missed) for probe in self._judged_probes if probe.change]
        )

    @property
    def _judged_probes(self) -> list[Sample]:
        return [
            probe for probe in self.evidence.probes if probe in self.outcome.by_sample and probe not in self.unsteady
        ]

    @property
    def outputs(self) -> dict[str, OutputError]:
        return {name: self._output_error(name, found) for name, found in self.differences.items()}

    @property
    def error(self) -> float:
        """The largest relative error of an output that is not ignored."""
        return max((found.relative_l2 for found in self._judged), default=math.nan)

    def failures(self, first_bad_step: Step | None) -> list[str]:
        """Why the model does not pass, in sentences. Empty if it does."""
        lines = []
        if self.backend.fault:
            lines.append(f"Nothing can pass here: {self.backend.fault}")
        if self.outcome.fault:
            return [*lines, self.outcome.fault]

        failed = self._failed_outputs
        for name, check in list(failed.items())[:_LISTED_OUTPUTS]:
            lines.append(f"Output {name!r} fails on {_place(check)}: {check.cause} (tolerance {check.limit:.1e}).")
        if len(failed) > _LISTED_OUTPUTS:
            lines.append(f"{len(failed) - _LISTED_OUTPUTS} more outputs fail.")
        if first_bad_step:
            node = first_bad_step.node
            lines.append(f"The first node that goes wrong is {walk.label(node)!r} ({node.op_type}).")
        if failed:
            lines.append(_tolerance_advice(max(check.needed for check in self.outcome.exceeded(binding=True))))
        elif not any(found.shown for found in self._judged):
            lines.append(_NOTHING_SHOWN)
        assert lines or not self.awaits_loading
        return lines

    @property
    def _judged(self) -> list[Difference]:
        return [found for name, found in self.differences.items() if name in self.evidence.limits]

    @cached_property
    def _failed_outputs(self) -> dict[str, Check]:
        """Each output that fails, with its worst check. The worst output comes first."""
        failed: dict[str, Check] = {}
        # A gate's figure says little once the error itself is too high.
        for check in sorted(self.outcome.exceeded(binding=True), key=lambda check: check.sample is None):
            failed.setdefault(check.output, check)
        return failed

    def _output_error(self, name: str, found: Difference) -> OutputError:
        limit, setting = self.evidence.limits.get(name), self.evidence.tolerances[name]
        passed = name not in self._failed_outputs
        reason = None
        if not passed:
            reason = self._failed_outputs[name].cause
        elif not math.isfinite(found.relative_l2):
            reason = found.cause
        elif limit is None:
            reason = "ignored"
        elif not found.shown:
            reason = "its reference is empty or near zero"
        tolerance = setting if isinstance(setting, float) else None
        return OutputError(found.relative_l2, found.max_abs, found.cosine, tolerance, passed, reason)


def _place(check: Check) -> str:
    return check.sample.name if check.sample else "the samples taken together"


def _tolerance_advice(needed: float) -> str:
    if not math.isfinite(needed):
        return "No tolerance would pass."
    second_digit = 10.0 ** (math.floor(math.log10(needed)) - 1)
    return f"A tolerance of {math.ceil(needed / second_digit) * second_digit:.1e} would pass."
