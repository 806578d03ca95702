"""The check of a written file, for `optimize` and `verify` alike. Nothing else makes a verdict on a graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, RunError
from onnx_fp16.graph import walk
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision import census, work
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.weights import is_strict
from onnx_fp16.report import Dropped, Unseen
from onnx_fp16.report.text import share_text, unseen_text
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.external import ExternalRunner
from onnx_fp16.runtime.loading import Loading
from onnx_fp16.simulation.tf32 import fp32_products
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.targets import HalfType, Target
from onnx_fp16.verification import wording
from onnx_fp16.verification.as_written import compare_as_written
from onnx_fp16.verification.comparison import Comparison
from onnx_fp16.verification.holdout import FEWEST_ROWS, USUAL_SHARE, rows_needed, what_is_shown
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.on_runner import compare_on_runner
from onnx_fp16.verification.signature import interface_fault
from onnx_fp16.verification.workload import measure_work

NOTHING_SHOWN = (
    "Nothing was shown: on every sample the reference is empty, ignored, or below the floor that atol sets. "
    "Give samples that make the model respond, or lower atol."
)


@dataclass(frozen=True)
class Contents:
    """How much of a file is in the half type."""

    weights: tuple[census.Weight, ...] = ()
    stored_share: float = 0.0
    widened_share: float = 0.0
    work_share: float = 0.0
    measured_work: Mapping[str, float] | None = None
    """Multiply-adds by step. They are measured only if some of the matrix work is in each precision."""
    split_work_share: float = 0.0
    loaded_bytes: int = 0
    """What the weights take once a runtime has widened those that fp32 nodes read."""
    quantised_work_share: float = 0.0
    is_work_estimated: bool = False

    @property
    def fp32_weights(self) -> list[str]:
        return [weight.name for weight in census.fp32_weights(list(self.weights))]


@dataclass(frozen=True)
class Verdict:
    file: Loaded
    flow: Flow | None
    """The model as it was read back from the file. None if it is not a valid one."""
    contents: Contents
    loading: Loading
    backend: Backend | None
    comparison: Comparison | None
    """Both are None if no model was run."""
    failures: list[str]
    """Why the file does not pass, in sentences. It passes if it was run and there are none."""
    tf32_warning: str | None = None
    unseen: Unseen | None = None
    allows_misses: bool = False
    """Whether any rows that are out of tolerance are as few as `max_miss_rate` allows."""
    dropped: Sequence[Dropped] = ()
    notes: Sequence[str] = ()
    method: str | None = None
    """What gave the figures of the comparison."""

    @property
    def first_stage_with_misses(self) -> int | None:
        """Among the rows that are held out, if misses there are not allowed."""
        if self.comparison is None or self.comparison.fault or self.allows_misses:
            return None
        stages, scores = self.comparison.evidence.holdout.stages, self.comparison.row_scores
        shown = (what_is_shown([stage], scores) for stage in stages)
        return next((at for at, unseen in enumerate(shown) if unseen and unseen.misses), None)

    @property
    def word(self) -> str:
        return "failed" if self.failures else "passed" if self.comparison else "unverified"


def check(file: Loaded, config: OptimizationConfig, half: HalfType, judge: Judge | None) -> Verdict:
    """Read the file, load it as it is written, and compare it with the reference. Without a judge, only read it."""
    flow, loading = _read_and_load(file, half, judge)
    comparison = None
    if judge and flow and not loading.fault:
        comparison = judge.compare_on_everything(flow.model)
    elif judge:
        comparison = Comparison(judge.evidence, fault=loading.fault)
    runs = comparison is not None and not comparison.fault
    contents = _contents(flow, half, judge if runs else None) if flow else Contents()
    backend = judge.backend if judge else None
    verdict = Verdict(file, flow, contents, loading, backend, None, [loading.fault] if loading.fault else [])
    if judge and comparison:
        verdict = _with_own_runs(_judged(replace(verdict, method=judge.backend.method), comparison, config), judge)
    return replace(
        verdict, failures=[*verdict.failures, *(_unmet_demands(config, half, flow, contents) if flow else ())]
    )


def check_again(
    simulated: Verdict, config: OptimizationConfig, judge: Judge, real: Backend | ExternalRunner
) -> Verdict:
    """The verdict of a real runtime on a file that has been through `check`. It must pass both."""
    if simulated.comparison is None or simulated.comparison.fault:
        return simulated
    if isinstance(real, Backend):
        label, verdict = f"the {real.method} provider", check(simulated.file, config, real.target.half, judge.on(real))
    else:
        comparison = compare_on_runner(judge, real, simulated.file, simulated.comparison)
        label, verdict = real.label, _judged(replace(simulated, method=real.method), comparison, config)
    if simulated.failures and not verdict.failures:
        if simulated.comparison.score <= 1 or simulated.allows_misses:  # It fails for another reason than its answers.
            return simulated
        disagreement = f"It is right on {label}, which may be kinder than other runtimes. The simulation must pass too."
        return replace(simulated, failures=[*simulated.failures, disagreement])
    if verdict.failures and not simulated.failures:
        return replace(verdict, failures=[*verdict.failures, f"The simulation passes, so {label} disagrees with it."])
    return verdict


def _judged(verdict: Verdict, comparison: Comparison, config: OptimizationConfig) -> Verdict:
    """The verdict that follows from these figures."""
    if comparison.fault:
        return replace(verdict, comparison=comparison, failures=[comparison.fault], unseen=None, allows_misses=False)
    unseen = what_is_shown(comparison.evidence.holdout.stages, comparison.row_scores)
    rate_failure = _rate_failure(config, comparison, unseen)
    allows_misses = bool(config.max_miss_rate and not rate_failure and _has_only_misses(comparison))
    failures: list[str] = []
    if comparison.score > 1 and not allows_misses:
        failures += wording.beyond_tolerance(comparison)
    elif not any(found.shown for found in wording.judged(comparison)):
        failures.append(NOTHING_SHOWN)
    elif comparison.evidence.saturated:
        failures.append(
            f"Nothing was shown of {comparison.evidence.saturated[0]!r}: every synthetic sample drives it to the same "
            "limit, where no error shows. Give real inputs with --samples."
        )
    failures += [rate_failure] if rate_failure else []
    return replace(verdict, comparison=comparison, failures=failures, unseen=unseen, allows_misses=allows_misses)


def _with_own_runs(verdict: Verdict, judge: Judge) -> Verdict:
    """Add what takes more runs on the judge's backend: the part of TF32, and the two files as they are."""
    flow, comparison = verdict.flow, verdict.comparison
    if judge.backend.fault:
        return replace(verdict, failures=[f"Nothing can pass here: {judge.backend.fault}", *verdict.failures])
    if flow is None or comparison is None or comparison.fault:
        return verdict
    if comparison.score > 1 and not verdict.allows_misses:
        return replace(verdict, failures=[*verdict.failures, *_tf32_as_the_cause(judge, flow, comparison)])
    if verdict.failures:
        return verdict
    found = compare_as_written(judge, verdict.loading.outputs, comparison)
    if isinstance(found, str):
        return replace(verdict, failures=[found])
    return replace(verdict, dropped=[found] if found else [], tf32_warning=_tf32_warning(judge, flow, comparison))


def _read_and_load(file: Loaded, half: HalfType, judge: Judge | None) -> tuple[Flow | None, Loading]:
    try:
        flow = Flow(canonicalise(file).model)
    except InputError as error:
        cause = str(error).replace(str(file.path), Path(file.name).name).rstrip(".")
        return None, Loading(fault=f"The {half.label} model does not load: {cause}.")
    if judge is None:
        return flow, Loading()
    if fault := interface_fault(judge.reference.model, file.model):
        return flow, Loading(fault=fault)
    if fault := _broken_kernel(flow, judge.target):
        return flow, Loading(fault=fault)
    feeds, probes = ([each.feed.load for each in some] for some in (judge.evidence.samples, judge.evidence.probes))
    return flow, judge.backend.load(file, flow, judge.reference, feeds, probes)


def _broken_kernel(flow: Flow, target: Target) -> str | None:
    facts = Facts(flow, target)
    for step in flow.steps:
        if step.inputs and facts.is_half(step.inputs[0]) and (fault := facts.kernel_fault(step)):
            return f"The node {walk.label(step.node)!r} ({step.op}) is in {target.half.label}, and {fault}."
    return target.fault_in_any_type(flow.model)


def _contents(flow: Flow, half: HalfType, judge: Judge | None) -> Contents:
    weights, measured, by_step = census.weights(flow.model, half), None, {}
    if work.is_mixed(flow, half):
        with suppress(RunError):  # An estimate is then all that there is.
            measured = measure_work(judge, flow) if judge else None
        by_step = work.estimate_work(flow, half) if measured is None else measured
    stored, widened = census.weight_shares(flow, weights, half)
    added = work.added_share(flow, by_step, half)
    return Contents(
        tuple(weights),
        stored,
        widened,
        work.half_share(flow, by_step, half),
        measured,
        added,
        census.loaded_bytes(flow, half),
        work.quantised_share(flow, by_step, half),
        bool(by_step) and measured is None,
    )


def _has_only_misses(comparison: Comparison) -> bool:
    """Whether all that is wrong is that some rows are out of tolerance. NaN and drift are more than that."""
    return all(each.is_finite and not each.sample.is_derived for each in comparison.exceeded())


def _rate_failure(config: OptimizationConfig, comparison: Comparison, unseen: Unseen | None) -> str | None:
    """Why the rows do not show the rate that the settings ask for. None if they do, or if none is asked for."""
    rate = config.max_miss_rate
    if rate is None:
        return None
    asked = f"--max-miss-rate asks for {rate * 100:g} %"
    scores = np.concatenate(list(comparison.row_scores.values()))
    if (misses := int((scores > 1).sum())) > rate * len(scores):
        return f"{misses:,} of {len(scores):,} rows miss, and {asked}."
    if unseen and unseen.bound <= rate:
        return None
    needed = rows_needed(unseen.misses if unseen else 0, rate)
    advice = f"That takes {needed:,} unseen rows with no further miss."
    if comparison.evidence.holdout.tuned_on and config.holdout != 0:
        total = max(math.ceil(needed / (config.holdout or USUAL_SHARE)), 0 if config.holdout else FEWEST_ROWS)
        advice += f" Give at least {total:,} rows, since only some are held out."
    return f"{unseen_text(unseen) if unseen else 'No unseen row was checked'}, but {asked}. {advice}"


def _unmet_demands(config: OptimizationConfig, half: HalfType, flow: Flow, contents: Contents) -> Iterator[str]:
    """What the settings ask of the file, apart from its answers."""
    if is_strict(config) and contents.fp32_weights:
        first, *others = contents.fp32_weights
        cause = f"{config.half_type} cannot hold it, or its operator needs fp32"
        if first in flow.inputs:
            cause = "it is also an input, whose type --half-io changes"
        more = f" Nor can {len(others)} more." if others else ""
        refusal = f"weights_precision is {config.weights_precision}, but {first!r} cannot be stored so: {cause}.{more}"
        yield " ".join(filter(None, [refusal, census.why_attributes_stay(census.fp32_weights(list(contents.weights)))]))
    if contents.work_share < config.min_fp16_share:
        yield (
            f"Only {share_text(contents.work_share)} of the matrix work is in {half.label}, and "
            f"--min-fp16-share asks for {config.min_fp16_share * 100:g} %."
        )


def _tf32_as_the_cause(judge: Judge, flow: Flow, failed: Comparison) -> list[str]:
    if not judge.backend.tf32 or not fp32_products(flow):
        return []
    wrong = [sample for sample, score in failed.scores().items() if score > 1]
    if judge.on(replace(judge.backend, tf32=False)).compare(flow.model, wrong, give_up_above=1).score > 1:
        return []
    return [
        "The cause is TF32, to which a GPU by default rounds fp32 products. If you deploy without it, give --no-tf32. "
        f"{judge.target.tf32_remedy}."
    ]


def _tf32_warning(judge: Judge, flow: Flow, plain: Comparison) -> str | None:
    """For a verdict that holds with TF32 off, whether it would hold on a GPU's defaults too."""
    if judge.backend.tf32 or not judge.target.uses_tf32 or not (products := fp32_products(flow)):
        return None
    samples = [sample for sample, score in plain.scores().items() if score <= 1 and not sample.is_derived]
    found = judge.on(replace(judge.backend, tf32=True)).compare(flow.model, samples, give_up_above=1)
    if found.score <= 1:
        return None
    cause = found.fault or "Output {0.output!r} then fails: {0.cause}.".format(found.exceeded()[0])
    return (
        f"The model is within tolerance only with TF32 off. By default a GPU gives its {len(products)} fp32 products "
        f"only 10 bits. {cause} {judge.target.tf32_remedy}."
    )
