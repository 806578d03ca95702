"""Runs the plans that repair wants to try, within its budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from onnx import ModelProto

from onnx_fp16.precision.plan import Findings, Keep, Plan
from onnx_fp16.precision.planner import Planner
from onnx_fp16.progress import advance
from onnx_fp16.runtime.evidence import Sample
from onnx_fp16.runtime.judge import Judge, Outcome
from onnx_fp16.runtime.workload import measure_work
from onnx_fp16.tuning.pieces import Piece, Unit, find_units

Realise = Callable[[Plan], ModelProto]


class OutOfRuns(Exception):
    pass


class Trials:
    def __init__(self, planner: Planner, findings: Findings, judge: Judge, realise: Realise, first: Outcome) -> None:
        self.planner, self.findings, self.judge, self.realise = planner, findings, judge, realise
        self.units = find_units(planner, planner.plan(findings), measure_work(judge, planner.flow))
        self.budget, self.runs = planner.config.repair_runs, 0
        self.least_stake = min(sum(stored.size for stored in planner.flow.stored.values()) / 1e10, 0.05)
        """The cost below which a piece is not worth more runs. Those of a large model are slow."""
        # Probes are long, and fp32 does not spoil one that was finite. The final check runs them all.
        self._samples = [sample for sample, score in first.scores().items() if score > 1 or not sample.is_probe]
        informative = [sample for sample, score in first.scores().items() if score > 0]
        self._extremes = list(dict.fromkeys(informative[:1] + informative[-1:]))
        if first.fault:
            self._samples = self._extremes = [*judge.evidence.samples, *judge.evidence.probes]

    def alone(self, units: Sequence[Unit], weights_only: bool = False) -> Piece:
        """Measure the units in fp16 with all else in fp32, on the worst sample and the best."""
        inside = set(units)
        rest = Piece(tuple(unit for unit in self.units if unit not in inside), 0.0)
        findings = self.keeping([rest], [Piece(tuple(units), 0.0)] * weights_only)
        outcome = self._run(self.planner.plan(findings, join=False), self._extremes)
        return Piece(tuple(units), outcome.score, min(outcome.scores().values(), default=outcome.score))

    def score(self, findings: Findings, give_up_above: float = math.inf) -> float:
        """On every sample."""
        return self._run(self.planner.plan(findings), self._samples, give_up_above).score

    def keeping(self, exact: Iterable[Piece], widened: Iterable[Piece] = ()) -> Findings:
        """The findings with these pieces in fp32. The weights of `widened` ones stay stored in fp16."""
        kept: dict[str, Keep] = {}
        for pieces, is_exact in ((widened, False), (exact, True)):
            for piece in pieces:
                error = piece.score * self.judge.config.tolerance
                harm = f"an error of {error:.1e}" if math.isfinite(error) else "NaN, infinity or another shape"
                what = "this node" if len(piece.keys) == 1 else f"its group of {len(piece.keys)} nodes"
                kept |= dict.fromkeys(piece.keys, Keep("repair", f"in fp16, {what} alone gives {harm}", is_exact))
        return self.findings.keeping(kept)

    def _run(self, plan: Plan, samples: Sequence[Sample], give_up_above: float = math.inf) -> Outcome:
        if self.runs >= self.budget:
            raise OutOfRuns
        advance("repair", self.runs, self.budget)
        self.runs += 1
        return self.judge.compare(self.realise(plan), samples, give_up_above)
