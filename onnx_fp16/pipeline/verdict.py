"""Verifies a written file, and puts the outcome into words."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce

from onnx import ModelProto

from onnx_fp16.errors import InputError
from onnx_fp16.graph import walk
from onnx_fp16.graph.mend import mend
from onnx_fp16.pipeline.run import Run
from onnx_fp16.precision.flow import Flow
from onnx_fp16.report import OutputError
from onnx_fp16.runtime.compare.error import Difference
from onnx_fp16.runtime.evidence import Sample, gather
from onnx_fp16.runtime.judge import Judge, Outcome
from onnx_fp16.runtime.providers import choose_backend
from onnx_fp16.runtime.runner import declared_types, retyped
from onnx_fp16.runtime.samples import SampleSource
from onnx_fp16.runtime.session import RunError, Session
from onnx_fp16.runtime.tables import in_first_rows
from onnx_fp16.runtime.trace import first_bad_step, trace_errors
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.tuning.repair import AIM

_LISTED_OUTPUTS = 3
_NOTHING_SHOWN = (
    "Nothing was shown: on every sample the reference is empty, ignored, or below the floor that atol sets. "
    "Give samples that make the model respond, or lower atol."
)


def start_judge(run: Run, reference: ModelProto, samples: SampleSource | None, probe: bool) -> Judge:
    with run.stage("reference"):
        backend, flow = choose_backend(run.config.provider), Flow(reference)
        return Judge(
            flow, gather(flow, samples, run.config, backend, run.scratch, probe), run.config, backend, run.scratch
        )


def check_file(run: Run, judge: Judge, candidate: Loaded) -> Checked:
    """First as it is, with onnxruntime's defaults, since a simulation would hide a file that does not load."""
    assert candidate.path
    missing = judge.reference.outputs.difference(value.name for value in candidate.model.graph.output)
    if missing:
        return Checked(judge, None, Outcome(fault=f"The fp16 model lacks the output {min(missing)!r}."))
    provider, doing = "cuda" if judge.backend.method == "cuda" else "cpu", "load"
    with run.stage("verify"):
        try:
            model = mend(candidate).model
            with Session(candidate.path, provider, as_deployed=True) as session:
                doing = "run"
                feed = retyped(judge.evidence.samples[0].feed.load(), declared_types(model))
                session.run(in_first_rows(model, feed), timeout=judge.timeout)
        except (InputError, RunError) as error:
            cause = str(error).replace(str(candidate.path), candidate.path.name).rstrip(".")  # It may be staged.
            return Checked(judge, None, Outcome(fault=f"The fp16 model does not {doing}: {cause}."))
        return Checked(judge, Flow(model), judge.compare(model))


@dataclass(frozen=True)
class Checked:
    judge: Judge
    candidate: Flow | None
    """None if it does not load or run."""
    outcome: Outcome

    @property
    def needs_repair(self) -> bool:
        """It fails, or passes so narrowly that other inputs may."""
        errors = ((found.relative_l2, self.judge.evidence.tolerances[name]) for name, found in self.differences.items())
        narrowly = any(isinstance(limit, float) and error > AIM * limit for error, limit in errors)
        return (narrowly or self.outcome.score > 1) and not self.judge.backend.fault

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """The worst for each output."""
        found = [self.outcome.by_sample[sample] for sample in self.outcome.scores() if not self.outcome.fault]
        names = self.judge.evidence.tolerances if found else ()
        return {name: reduce(Difference.worst, (each[name] for each in found if name in each)) for name in names}

    @property
    def outputs(self) -> dict[str, OutputError]:
        results = {}
        for name, found in self.differences.items():
            limit, setting = self.judge.limit(name), self.judge.evidence.tolerances[name]
            passed = limit is None or found.needed <= limit
            reason = None if passed and math.isfinite(found.relative_l2) else found.cause
            if passed and not reason and (limit is None or not found.shown):
                reason = "ignored" if limit is None else "its reference is empty or near zero"
            tolerance = setting if isinstance(setting, float) else None
            results[name] = OutputError(found.relative_l2, found.max_abs, found.cosine, tolerance, passed, reason)
        return results

    @property
    def error(self) -> float:
        judged = (found.relative_l2 for name, found in self.differences.items() if self.judge.limit(name) is not None)
        return max(judged, default=math.nan)

    @cached_property
    def errors_along_graph(self) -> dict[str, float]:
        """On the worst sample."""
        with suppress(RunError):  # A diagnosis that fails must not hide the verdict.
            if self.candidate and self.outcome.by_sample:
                return trace_errors(self.judge, self.candidate, next(iter(self.outcome.scores())))
        return {}

    @cached_property
    def first_bad_node(self) -> tuple[str, str] | None:
        """Its name and operator."""
        if not self.candidate or self.outcome.fault or self.outcome.score <= 1 or self.judge.backend.fault:
            return None
        _, output = max(self.outcome.ratios, key=self.outcome.ratios.__getitem__)
        step = first_bad_step(self.candidate, self.errors_along_graph, output, self.judge.limit(output) or 0.0)
        return (walk.label(step.node), step.node.op_type) if step else None

    @property
    def failures(self) -> list[str]:
        backend, ratios = self.judge.backend, self.outcome.ratios
        lines = [f"Nothing can pass here: {backend.fault}"] if backend.fault else []
        if self.outcome.fault:
            return [*lines, self.outcome.fault]
        worst: dict[str, Sample] = {}
        for sample, name in sorted(ratios, key=lambda pair: -ratios[pair]):
            if ratios[sample, name] > 1:
                worst.setdefault(name, sample)
        failed = list(worst)
        for name in failed[:_LISTED_OUTPUTS]:
            cause = self.outcome.by_sample[worst[name]][name].cause
            lines.append(
                f"Output {name!r} fails on {worst[name].name}: {cause} (tolerance {self.judge.limit(name):.1e})."
            )
        if len(failed) > _LISTED_OUTPUTS:
            lines.append(f"{len(failed) - _LISTED_OUTPUTS} more outputs fail.")
        if self.first_bad_node:
            lines.append("The first node that goes wrong is {!r} ({}).".format(*self.first_bad_node))
        if failed:
            needed = max(self.differences[name].needed for name in failed)
            lines.append(
                f"A tolerance of {_round_up(needed):.1e} would pass."
                if math.isfinite(needed)
                else "No tolerance would pass."
            )
        elif not any(found.shown for name, found in self.differences.items() if self.judge.limit(name) is not None):
            lines.append(_NOTHING_SHOWN)
        return lines


def _round_up(figure: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(figure)) - 1)
    return math.ceil(figure / unit) * unit
