"""The search for a plan: rules, ranges, rewrites and repair. It works in memory, and never makes a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from onnx_fp16.graph.operators import MATRIX
from onnx_fp16.pipeline.candidate import Candidate, apply
from onnx_fp16.pipeline.optimised import STREAM_SCALING, optimise
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.plan import Keep
from onnx_fp16.report.data import AIM
from onnx_fp16.report.text import rounded_up, share_text
from onnx_fp16.tuning.bisection import BARELY, NO_WORSE
from onnx_fp16.tuning.deadline import Deadline
from onnx_fp16.tuning.plan_runner import ENOUGH_ROWS, Measured, PlanRunner
from onnx_fp16.tuning.ranges import Readings
from onnx_fp16.tuning.repair import first_aid, repair
from onnx_fp16.verification.comparison import Comparison
from onnx_fp16.verification.holdout import count_rows
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.rows import rows_like_the_samples
from onnx_fp16.verification.sample import Sample
from onnx_fp16.verification.wording import LOOSEST_TOLERANCE


class Search:
    """`first` gives a candidate, and `improve` a better one from what the check found. Only a judge runs models."""

    def __init__(self, workspace: Workspace, source: Source, judge: Judge | None) -> None:
        self._workspace, self._source = workspace, source
        self._judge = judge and judge.with_evidence(judge.evidence.for_search())
        self._made_rows: list[Sample] | None = None
        self._unrepaired: Candidate | None = None
        self._deadline = Deadline(workspace.config.time_limit)
        self._first_rewrites: list[str] = []
        self._readings: dict[frozenset[str], Readings] = {}
        self.runs = 0
        """How many plans repair has tried."""

    def first(self) -> Candidate:
        """The plan that follows from the rules and the ranges. Most models need no more, so the check measures it.

        Only where the check steps its sums, which is too slow for a search, is the whole search made here.
        """
        judge = self._judge and self._judge.on(self._judge.backend.for_search)
        candidate = self._planned(judge, without=())
        self._first_rewrites = self._rewrites(candidate)
        if judge is None or judge is self._judge:
            return candidate
        return self._best_from(judge, self._measured(judge, candidate), wants_margin=True)

    def improve(self, candidate: Candidate, checked: Comparison) -> Candidate | None:
        """A better candidate than the one that gave `checked`. None if there is none, or no need for one."""
        judge, wants_margin = self._judge, candidate.comparison is None
        if judge is None or judge.backend.fault:
            return None
        own = None if checked.fault else checked.within(judge.evidence)
        if own and candidate.comparison:
            # The search only estimated the sums. A margin that the check does not confirm is none.
            wants_margin = own.score > max(BARELY, NO_WORSE * candidate.comparison.score)
        if not wants_margin and checked.is_right_where_seen:
            return None
        if _is_wrong(candidate):
            return None  # The check found only what the search has failed to mend already.
        start = replace(candidate, comparison=own) if own else self._measured(judge, candidate)
        if checked.fault and not _is_wrong(start) and self._rewrites(start):
            # Only the file shows the fault, so no trial can tell which rewrite causes it.
            start = self._measured(judge, self._planned(judge, without=self._all_rewrites))
        best = self._best_from(judge, start, wants_margin)
        return None if best.plan is candidate.plan else best

    def with_more_rows(self, judge: Judge, candidate: Candidate, checked: Comparison) -> Candidate:
        """Go on from a candidate that has missed on rows which the judge now no longer holds out."""
        self._judge = judge.with_evidence(judge.evidence.for_search())
        judge = self._judge.on(self._judge.backend.for_search)
        start = candidate
        if not self.runs or not all(each.is_finite for each in checked.measurements):  # The ranges may now say more.
            start = self._planned(
                judge, [kind for kind in self._first_rewrites if kind not in self._rewrites(candidate)]
            )
        is_as_checked = judge is self._judge and start.converts_like(candidate)
        known = checked.within(judge.evidence) if is_as_checked else None
        start = replace(start, comparison=known) if known else self._measured(judge, start)
        return self._best_from(judge, start, wants_margin=True)

    def safer(self, candidate: Candidate) -> Iterator[Candidate]:
        """For a runtime that is worse than its simulation, where no trial can find the cause. The safest comes last."""
        planner, config = candidate.graph.planner, self._workspace.config
        if not (config.repair and config.fp16):
            return
        keep = Keep("worse than simulated", f"in {planner.facts.half.label}, the real runtime failed the check")
        products = [step for step in planner.steps if step.op in MATRIX or step in planner.facts.terms]
        others = [step for step in planner.steps if step.op not in MATRIX]
        tried = {candidate.plan.decisions()}
        for steps in (others, products, planner.steps):
            findings = candidate.findings.keeping(
                {step.key: keep for step in steps if step.key not in candidate.plan.kept}
            )
            if (plan := planner.plan(findings)).decisions() not in tried:
                tried.add(plan.decisions())
                yield Candidate(candidate.graph, findings, plan)

    def notes(self, result: Candidate) -> list[str]:
        left_out = [kind for kind in self._first_rewrites if kind not in self._rewrites(result)]
        names = ("The scaling of streams" if kind == STREAM_SCALING else f"The fusion {kind}" for kind in left_out)
        notes = [f"{name} was left out: with it the model fails verification." for name in names]
        if self._made_rows:
            notes.append(
                f"The samples are few, so the search also tuned on {len(self._made_rows)} rows made from them."
            )
        if self._unrepaired and result.findings is not result.graph.findings:
            notes += self._what_repair_cost(self._unrepaired)
        if self._deadline.was_reached:
            notes.append("The search reached --time-limit. This is the best candidate that it had found by then.")
        return notes

    def _what_repair_cost(self, unrepaired: Candidate) -> Iterator[str]:
        comparison, label = unrepaired.comparison, self._workspace.target.half.label
        if comparison is None or comparison.fault or not comparison.is_unsafe:
            return
        if comparison.headroom > 1 / AIM:
            yield (
                "The model amplifies rounding errors far more on some rows than on others. So repair left room for "
                f"rows that are {comparison.headroom:.0f} times worse than any that it saw."
            )
        worst = max(each.needed for each in comparison.measurements)
        needed = worst * max(comparison.headroom, 1 / AIM)
        if 0 < needed <= LOOSEST_TOLERANCE:
            sizes = {name: stored.size for name, stored in unrepaired.graph.planner.flow.stored.items()}
            share = sum(sizes.get(name, 0) for name in unrepaired.plan.half_tensors) / max(sum(sizes.values()), 1)
            yield (
                f"With --tolerance {rounded_up(needed):.2g}, no repair would be needed, "
                f"and {share_text(share)} of the weights would be in {label}."
            )

    def _best_from(self, judge: Judge, candidate: Candidate, wants_margin: bool) -> Candidate:
        repaired = partial(self._repaired, judge, wants_margin)
        fusions = [kind for kind in self._all_rewrites if kind != STREAM_SCALING]
        if _is_wrong(candidate) and candidate.graph.fusions:  # To do without a fusion costs less than any repair.
            candidate = self._with_fewer(judge, candidate, fusions, _as_it_is)
        candidate = repaired(candidate)
        if _is_wrong(candidate) and self._rewrites(candidate):
            candidate = self._with_fewer(judge, candidate, self._all_rewrites, repaired)
        return candidate

    def _with_fewer(
        self, judge: Judge, wrong: Candidate, kinds: Sequence[str], finish: Callable[[Candidate], Candidate]
    ) -> Candidate:
        """A candidate that does without as few of these rewrites as will make it right. Otherwise the `wrong` one."""

        def without(left_out: Sequence[str]) -> Candidate:
            return finish(self._measured(judge, self._planned(judge, left_out)))

        bare = without(kinds)
        if _is_wrong(bare) or (finish is _as_it_is and _differs_by_chance(wrong, bare)):
            return wrong
        # The later a rewrite comes, the more it holds inside, and so the likelier it is to be the cause.
        left_out: list[str] = []
        best = wrong
        while _is_wrong(best):
            applied = [kind for kind in self._rewrites(best) if kind in kinds]
            if not applied:
                return bare
            left_out.append(applied[-1])
            best = without(left_out)
        if len(left_out) > 1 and not _is_wrong(only_the_last := without(left_out[-1:])):
            return only_the_last
        return best

    def _repaired(self, judge: Judge, wants_margin: bool, candidate: Candidate) -> Candidate:
        config = self._workspace.config
        if not (config.repair and config.fp16) or candidate.graph.planner.facts.has_nothing_to_gain:
            return candidate
        assert candidate.comparison
        if not candidate.comparison.lacks_margin and not candidate.comparison.missed:
            return candidate
        candidate = self._mended(judge, candidate, first_aid)
        assert candidate.comparison
        is_doubtful = candidate.comparison.is_unsafe or candidate.comparison.score > BARELY
        is_second_look = judge.backend.for_search is not judge.backend  # The first has had its chance to make rows.
        if (
            is_doubtful
            and (candidate.comparison.is_unsafe or not is_second_look)
            and (more := self._with_made_rows(judge)) is not judge
        ):
            judge, candidate = more, self._measured_on_made_rows(more, candidate)
        if candidate.findings is candidate.graph.findings:
            self._unrepaired = candidate
        return self._mended(judge, candidate, partial(repair, wants_margin=wants_margin))

    def _mended(
        self, judge: Judge, candidate: Candidate, mend: Callable[[PlanRunner, Measured], Measured]
    ) -> Candidate:
        assert candidate.comparison
        workspace, planner = self._workspace, candidate.graph.planner
        start = Measured(candidate.findings, candidate.comparison)
        for_trials = partial(apply, workspace, only_marks_splits=judge.backend.is_simulated)
        runner = PlanRunner(planner, judge, for_trials, self._deadline, frozenset(candidate.graph.idle_steps))
        with workspace.stage("repair"), closing(runner):
            best = mend(runner, start)
        self.runs += runner.trials
        if best is start:
            return candidate
        return Candidate(candidate.graph, best.findings, planner.plan(best.findings), best.comparison)

    def _with_made_rows(self, judge: Judge) -> Judge:
        missing = ENOUGH_ROWS - count_rows(judge.evidence.samples)
        if missing <= 0:
            return judge
        if self._made_rows is None:
            self._made_rows = rows_like_the_samples(judge, missing)
        samples = [*judge.evidence.samples, *self._made_rows]
        return judge.with_evidence(replace(judge.evidence, samples=samples)) if self._made_rows else judge

    def _planned(self, judge: Judge | None, without: Sequence[str]) -> Candidate:
        graph = optimise(self._workspace, self._source, judge, without, self._readings)
        with self._workspace.stage("plan"):
            return Candidate(graph, graph.findings, graph.planner.plan(graph.findings))

    def _measured(self, judge: Judge, candidate: Candidate) -> Candidate:
        with self._workspace.stage("verify"):
            model = apply(self._workspace, candidate.graph.planner.flow.model, candidate.plan)
            return replace(candidate, comparison=judge.compare_on_everything(model))

    def _measured_on_made_rows(self, judge: Judge, candidate: Candidate) -> Candidate:
        assert candidate.comparison
        if candidate.comparison.fault:
            return self._measured(judge, candidate)
        new = [sample for sample in judge.evidence.samples if sample not in candidate.comparison.by_sample]
        with self._workspace.stage("verify"):
            model = apply(self._workspace, candidate.graph.planner.flow.model, candidate.plan)
            return replace(candidate, comparison=candidate.comparison.with_more(judge.compare(model, new)))

    @property
    def _all_rewrites(self) -> list[str]:
        """In the order in which they are applied."""
        return [*(fusion.kind for fusion in self._workspace.target.fusions), STREAM_SCALING]

    def _rewrites(self, candidate: Candidate) -> list[str]:
        applied = {*candidate.graph.fusions, *candidate.graph.changes_by_pass}
        return [kind for kind in self._all_rewrites if kind in applied]


def _is_wrong(candidate: Candidate) -> bool:
    """Whether the search has measured an error beyond the tolerance."""
    return candidate.comparison is not None and candidate.comparison.score > 1


def _as_it_is(candidate: Candidate) -> Candidate:
    return candidate


def _differs_by_chance(wrong: Candidate, bare: Candidate) -> bool:
    """A model that passes only narrowly without its fusions needs repair in any case, and may then keep them."""
    assert wrong.comparison and bare.comparison
    return bare.comparison.score > BARELY and wrong.comparison.score < 2 * bare.comparison.score
