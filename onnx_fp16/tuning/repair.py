"""Repairs a model that fails on its samples or passes only narrowly. `search.py` explains the method."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

from onnx_fp16.errors import warn
from onnx_fp16.precision.mixed import LEFT
from onnx_fp16.precision.plan import Findings
from onnx_fp16.precision.work import in_half, matrix_steps
from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.bench import Bench
from onnx_fp16.tuning.margin import widen_margin
from onnx_fp16.tuning.pieces import Piece
from onnx_fp16.tuning.search import AMPLIFYING, NEARLY_FREE, NO_WORSE, Search
from onnx_fp16.tuning.trials import OutOfRuns, Trials
from onnx_fp16.verification.verdict import Verdict


@dataclass(frozen=True)
class Repaired:
    findings: Findings
    """The best that was found, whether or not it passes."""
    runs: int


def repair(bench: Bench, findings: Findings, verdict: Verdict) -> Repaired:
    """`verdict` is that of the plan made from `findings`. Nothing changes unless it fails, or passes only narrowly."""
    planner = bench.planner
    flow, half, outcome = planner.flow, planner.facts.half, verdict.outcome
    if not verdict.needs_repair:
        return Repaired(findings, 0)
    if any(in_half(flow, step, half) for step in matrix_steps(flow, half)):
        # The model was converted before, and this is why its ends were left in fp32.
        return Repaired(findings.keeping({step.key: LEFT for step in planner.steps}), 0)
    search = Search(Trials(bench, findings, outcome), outcome.score)
    with suppress(OutOfRuns):
        if outcome.score > 1:
            _bring_within_tolerance(search)
        else:
            widen_margin(search)
        _round_the_last_weights(search)
    if search.has_amplifier:
        warn(
            f"The model amplifies a rounding error at least {AMPLIFYING} times more on one sample than "
            "on another. Some other input may be amplified beyond the tolerance, so convert it on many more samples."
        )
    return Repaired(search.best, search.trials.runs)


def _bring_within_tolerance(search: Search) -> None:
    all_in_fp32 = search.trials.keeping([search.whole])
    search.floor = search.trials.floor(all_in_fp32)
    if search.floor < search.whole.score:
        search.best = all_in_fp32
    if search.floor > 1:
        return  # What is still in the half type is so because the user asked for it.
    _leave_layers_out_if_possible(search)
    search.keep_the_worst()


def _leave_layers_out_if_possible(search: Search) -> None:
    """If fp32 between the layers is enough, as for attention scores in every block, search only there.

    Bisecting would not find that, since every stretch of the graph has some of the error.
    """
    whole, trials = search.whole, search.trials
    between = Piece(tuple(unit for unit in whole.units if not unit.has_layer), whole.score)
    if not 0 < len(between.units) < len(whole.units):
        return
    findings = trials.keeping([between])
    score = trials.score(findings, give_up_above=AIM)
    if score <= AIM:
        search.whole, trials.units = between, between.units
        search.best, search.floor = findings, score


def _round_the_last_weights(search: Search) -> None:
    """Users assert that no fp32 weight is left. If the search kept only a few, try whether it needs them."""
    trials, kept = search.trials, search.best.kept
    exact = [unit for unit in trials.units if unit.keys[0] in kept and kept[unit.keys[0]].exact]
    if search.best is trials.findings or not 0 < sum(unit.weights for unit in exact) <= NEARLY_FREE:
        return
    keys = (key for unit in exact if unit.weights for key in unit.keys)
    rounded = search.best.keeping({key: replace(kept[key], exact=False) for key in keys})
    score = trials.score(rounded, give_up_above=1)
    if score <= AIM or score <= min(1, NO_WORSE * trials.score(search.best)):
        search.best = rounded
