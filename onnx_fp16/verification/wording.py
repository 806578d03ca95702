"""Puts a comparison on all the evidence into the sentences and the entries of a report. It runs no model."""

from __future__ import annotations

import math

import numpy as np

from onnx_fp16.report import Dropped, Excuse, OutputError, ProbeResult, RowBin, RowError
from onnx_fp16.report.text import rounded_up
from onnx_fp16.samples.scenario import Recurrence
from onnx_fp16.verification import spans
from onnx_fp16.verification.compare import excuses
from onnx_fp16.verification.compare.error import Difference
from onnx_fp16.verification.comparison import Comparison, Measurement
from onnx_fp16.verification.sample import Sample

LOOSEST_TOLERANCE = 0.2
"""No higher one is ever suggested."""

_LISTED_OUTPUTS, _LISTED_ROWS = 3, 10
_BIN_EDGES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, math.inf)


def beyond_tolerance(comparison: Comparison) -> list[str]:
    """A sentence for each output whose error is too high, and one that says which tolerance they would need."""
    failed, lines = _failed_outputs(comparison), []
    for name, worst in list(failed.items())[:_LISTED_OUTPUTS]:
        place = worst.sample.row_name(int(worst.by_row.argmax()) if len(worst.by_row) > 1 else None)
        leeway = f", of which a probe may use {worst.sample.leeway:g} times" if worst.sample.leeway > 1 else ""
        line = f"Output {name!r} fails on {place}: {worst.cause} (tolerance {worst.limit:.1e}{leeway})."
        if isinstance(worst.sample.scenario, Recurrence):
            line += f" If nothing is ever fed back, give --input-role {next(iter(worst.sample.scenario.states))}=data."
        lines.append(line)
    if len(failed) > _LISTED_OUTPUTS:
        lines.append(f"{len(failed) - _LISTED_OUTPUTS} more outputs fail.")
    if failed:
        lines.append(_tolerance_advice(max(each.needed for each in comparison.exceeded())))
    return lines


def beyond_the_samples(comparison: Comparison) -> list[str]:
    """A sentence for each probe that passes, but not within the tolerance."""
    return [
        f"Output {worst.output!r} stops being within tolerance on {sample.name}: {worst.cause}."
        for sample, worst in comparison.missed.items()
    ]


def judged(comparison: Comparison) -> list[Difference]:
    """The worst difference of each output that is not ignored."""
    return [found for name, found in comparison.differences.items() if name in comparison.evidence.limits]


def outputs(comparison: Comparison, allows_misses: bool) -> dict[str, OutputError]:
    evidence, entries = comparison.evidence, {}
    failed = {} if allows_misses else _failed_outputs(comparison)
    for name, found in comparison.differences.items():
        reason, setting = None, evidence.tolerances[name]
        if name in failed:
            reason = failed[name].cause
        elif not math.isfinite(found.relative_l2):
            reason = found.cause
        elif name not in evidence.limits:
            reason = "ignored"
        elif not found.shown:
            reason = "its reference is empty or near zero"
        tolerance = setting if isinstance(setting, float) else None
        entries[name] = OutputError(
            found.relative_l2, found.max_abs, found.cosine, tolerance, name not in failed, reason
        )
    return entries


def excused(comparison: Comparison) -> list[Excuse]:
    """All that was left out of the comparison on the samples proper."""
    found = []
    for name, difference in comparison.differences.items():
        if name in comparison.evidence.limits:
            for kind, count in difference.excused.items():
                if kind == excuses.NEAR_TIE and name in comparison.evidence.interface.cache.values():
                    continue  # Keys and values are no scores, so nobody chooses among them.
                total = difference.choices if kind == excuses.NEAR_TIE else difference.elements
                found.append(excuses.excuse(kind, name, count, total))
    return found + comparison.near_ties


def probes(comparison: Comparison) -> list[ProbeResult]:
    results = []
    for probe in _judged_probes(comparison):
        assert probe.change
        errors = [
            found.relative_l2
            for name, found in comparison.by_sample[probe].items()
            if name in comparison.evidence.limits
        ]
        results.append(
            ProbeResult(probe.change.input, probe.name, max(errors, default=0.0), probe not in comparison.missed)
        )
    return results


def dropped(comparison: Comparison) -> list[Dropped]:
    reason = "the fp32 model itself changes much when it changes a little"
    unsteady = [Dropped(probe.name, reason) for probe in comparison.evidence.probes if probe in comparison.unsteady]
    return [*comparison.evidence.dropped, *unsteady]


def rows(comparison: Comparison) -> tuple[list[RowBin], list[RowError]]:
    """How the rows' scores are spread, and the worst rows."""
    unseen = {sample: np.zeros(len(scores), bool) for sample, scores in comparison.row_scores.items()}
    for stage in comparison.evidence.holdout.stages if unseen else ():
        for sample, indices in stage.new_rows.items():
            unseen[sample][indices] = True
    counts, worst = np.zeros((len(_BIN_EDGES), 2), int), []
    for sample, scores in comparison.row_scores.items():
        np.add.at(counts, (np.searchsorted(_BIN_EDGES, scores), unseen[sample].astype(int)), 1)
        for row in np.argsort(-scores, kind="stable")[:_LISTED_ROWS].tolist():
            worst.append(RowError(sample.name, row, float(scores[row]), bool(unseen[sample][row])))
    bins = [RowBin(edge, *pair) for edge, pair in zip(_BIN_EDGES, counts.tolist(), strict=True)]
    return bins if worst else [], sorted(worst, key=lambda row: -row.score)[:_LISTED_ROWS]


def checked_spans(comparison: Comparison, allows_misses: bool) -> dict[str, str]:
    """A span starts from the samples, so there is none if those fail."""
    if not allows_misses and any(not each.sample.is_derived for each in comparison.exceeded()):
        return {}
    return spans.describe([(p.change, p not in comparison.missed) for p in _judged_probes(comparison) if p.change])


def _judged_probes(comparison: Comparison) -> list[Sample]:
    return [p for p in comparison.evidence.probes if p in comparison.by_sample and p not in comparison.unsteady]


def _failed_outputs(comparison: Comparison) -> dict[str, Measurement]:
    """Each output whose error is too high, with its worst figure. The worst output comes first."""
    failed: dict[str, Measurement] = {}
    for each in comparison.exceeded():
        failed.setdefault(each.output, each)
    return failed


def _tolerance_advice(needed: float) -> str:
    if not math.isfinite(needed):
        return "No tolerance would pass."
    if rounded_up(needed) > LOOSEST_TOLERANCE:
        return "No tolerance that still means anything would pass."
    return f"A tolerance of {rounded_up(needed):.1e} would pass."
