"""Two short searches, which lower an error only as far as that is cheap."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.pieces import Piece, total_cost
from onnx_fp16.tuning.search import BARELY, NEARLY_FREE, NEGLIGIBLE, NO_WORSE, Search

_CHEAP = 0.2  # A cost, where all weights are 1 and all matrix work is 1.
_CLEAR_GAIN = 0.6  # What is left of a score once about two thirds of the squared error are gone.


def widen_margin(search: Search) -> None:
    """The model passes narrowly, and may not on other inputs."""
    trials, lowest = search.trials, search.whole.score
    trials.budget //= 4
    trials.measures_spread = False
    affordable = _CHEAP if lowest > BARELY else NEARLY_FREE
    if affordable == NEARLY_FREE and not _is_mostly_in_nearly_free_units(search):
        return
    ranked = search.locate(runs=trials.budget - 4, affordable=affordable)
    for pieces in _growing_by_quarters(_within([piece for piece in ranked if piece.score > NEGLIGIBLE], affordable)):
        findings = trials.keeping(pieces)
        score = trials.score(findings, give_up_above=lowest)
        if score * NO_WORSE < lowest:
            search.best, lowest = findings, score
        if lowest <= AIM:
            break


def buy_down(search: Search, affordable: float) -> None:
    """Bring probes within the tolerance, or much nearer to it."""
    trials, lowest = search.trials, search.whole.score
    search.floor = trials.score(trials.keeping([search.whole]))
    if search.floor > lowest / 2:
        return
    ranked = [piece for piece in search.locate(runs=trials.budget - 5) if piece.score > AIM]
    chosen = _within(ranked, affordable)
    # What is left in the half type would spoil the result anyway.
    if search.risk([piece for piece in ranked if piece not in chosen]) > search.risk([search.whole]) / 4:
        return
    for pieces in _growing_by_quarters(chosen):
        findings = trials.keeping(pieces)
        score = trials.score(findings)
        if score <= max(1, lowest / 2) and score < lowest:
            search.best, lowest = findings, score
        if lowest <= BARELY:
            break


def _is_mostly_in_nearly_free_units(search: Search) -> bool:
    """Try them all in fp32 at once. If even that gains little, no choice among them can gain more."""
    whole, trials = search.whole, search.trials
    free = Piece(tuple(unit for unit in whole.units if unit.cost <= NEARLY_FREE), whole.score)
    enough = _CLEAR_GAIN * whole.score
    return bool(free.units) and trials.score(trials.keeping([free]), give_up_above=enough) <= enough


def _within(ranked: Iterable[Piece], affordable: float) -> list[Piece]:
    """Each piece in turn, if there is still enough to spend on it."""
    chosen: list[Piece] = []
    for piece in ranked:
        if total_cost([*chosen, piece]) <= affordable:
            chosen.append(piece)
    return chosen


def _growing_by_quarters(pieces: list[Piece]) -> list[list[Piece]]:
    """The first quarter of the pieces, then the first half, and so on. Trying these takes the last four runs."""
    counts = {math.ceil(len(pieces) * quarters / 4) for quarters in (1, 2, 3, 4)}
    return [pieces[:count] for count in sorted(counts - {0})]
