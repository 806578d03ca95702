"""What follows a verdict that is not good enough: repair, and leaving out fusions."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from onnx_fp16.pipeline.candidate import Candidate, apply, convert, fully_verified, verify
from onnx_fp16.pipeline.optimised import optimise
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.plan import Findings
from onnx_fp16.tuning.bench import Bench
from onnx_fp16.tuning.beyond_samples import keep_state_updates, repair_probes
from onnx_fp16.tuning.deadline import Deadline
from onnx_fp16.tuning.long_sums import widen_long_sums
from onnx_fp16.tuning.repair import Repaired, repair
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.verdict import Verdict

_Search = Callable[[Bench, Findings, Verdict], Repaired]


def improve(
    workspace: Workspace, source: Source, judge: Judge | None, first: Candidate, like: Path, deadline: Deadline
) -> Candidate:
    """The best candidate that can be had from `first`, which may be `first` itself. The others are discarded."""
    if judge is None:
        return first
    attempts = _Attempts(workspace, source, judge, like, deadline)
    improved = attempts.best_from(first)
    best = fully_verified(workspace, improved, judge)
    if best.fails and not improved.fails:  # It does not load, which calls for other remedies than a narrow pass.
        best = attempts.best_from(best)

    dropped = sorted(first.graph.fusions.keys() - best.graph.fusions.keys())
    notes = [*first.graph.notes, *best.graph.notes]
    notes += [f"The fusion {kind} was left out: with it the model fails verification." for kind in dropped]
    if deadline.was_reached:
        notes.append("The search reached --time-limit. This is the best candidate that it had found by then.")
    return replace(best, graph=replace(best.graph, notes=list(dict.fromkeys(notes))))


@dataclass(frozen=True)
class _Attempts:
    workspace: Workspace
    source: Source
    judge: Judge
    like: Path
    deadline: Deadline

    def best_from(self, first: Candidate) -> Candidate:
        return self.with_fewer_fusions(first) if first.fails and first.graph.fusions else self.repaired(first)

    def repaired(self, candidate: Candidate) -> Candidate:
        config = self.workspace.config
        if not (config.repair and config.fp16) or candidate.verdict is None or candidate.verdict.backend.fault:
            return candidate
        is_last_resort = self.workspace.target.searches_in_simulation and self.judge.backend.method != "simulated"
        for search in (keep_state_updates, widen_long_sums, repair, repair_probes):
            if candidate.fails or not is_last_resort:
                candidate = self.after(search, candidate)
        return candidate

    def after(self, search: _Search, candidate: Candidate) -> Candidate:
        workspace, graph, verdict = self.workspace, candidate.graph, candidate.verdict
        assert verdict
        if not (verdict.needs_repair or verdict.missed) or (search is repair_probes and candidate.fails):
            return candidate
        with (
            workspace.stage("repair"),
            Bench(graph.planner, self.judge, partial(apply, workspace), self.deadline) as bench,
        ):
            found = search(bench, candidate.findings, verdict)
        best = candidate
        if found.findings is not candidate.findings:
            if candidate.fails:
                candidate.discard()  # Before the next is written, so that only one takes disk space.
            best = verify(workspace, convert(workspace, graph, found.findings, self.like), self.judge)
            if best.fails and not candidate.fails:
                best.discard()
                best = candidate
            else:
                candidate.discard()
        return replace(best, repair_runs=candidate.repair_runs + found.runs)

    def with_fewer_fusions(self, fused: Candidate) -> Candidate:
        """`fused` fails. Find out whether its fusions are the cause, and keep as many as can be kept."""
        kinds = [fusion.kind for fusion in self.workspace.target.fusions]
        unfused = self.without(kinds)
        if unfused.fails:  # Then the fusions are not the only cause, and may be none at all.
            fused = self.repaired(fused)
            if not fused.fails or not self.workspace.config.repair:
                unfused.discard()
                return fused
            fused.discard()
            return self.repaired(unfused)

        unfused.discard()
        left_out: list[str] = []
        while fused.fails and fused.graph.fusions:
            # The later a fusion comes, the more it holds inside, and so the likelier it is to be the cause.
            left_out.append(max(fused.graph.fusions, key=kinds.index))
            fused.discard()
            fused = self.without(left_out)
        return self.repaired(fused)

    def without(self, kinds: Collection[str]) -> Candidate:
        graph = optimise(self.workspace, self.source, self.judge, without=kinds)
        return verify(self.workspace, convert(self.workspace, graph, graph.findings, self.like), self.judge)
