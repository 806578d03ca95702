"""Why a conversion failed. Each cause is tried: a setting is undone, or a node is returned to fp32."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.pipeline.candidate import Candidate, apply
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.plan import Findings, Keep
from onnx_fp16.precision.planner import Planner
from onnx_fp16.tuning.bisection import NO_WORSE, is_clear_gain
from onnx_fp16.verification.comparison import Comparison
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.sample import Sample

_FORCING = {
    "keep_io_types": "--no-keep-io-types",
    "half_io": "--half-io",
    "output_dtype": "--output-dtype",
    "weights_precision": "--weights-precision",
    "op_allow_list": "--allow-op",
    "node_allow_list": "--allow-node",
}
"""The settings that put values into the half type whatever the search finds, with their flags."""

_IN_FP32 = Keep("trial", "trial", exact=True, all_digits=True)


class Causes:
    def __init__(self, workspace: Workspace, judge: Judge, candidate: Candidate, failed: Comparison) -> None:
        self._workspace, self._judge, self._candidate = workspace, judge, candidate
        self._planner, self._failed = candidate.graph.planner, failed
        self._worst = [next(iter(failed.scores()))]

    def settings(self) -> Iterator[str]:
        """A sentence for each setting that keeps the search from mending the failure."""
        config, planner = self._workspace.config, self._planner
        given = [name for name in _FORCING if getattr(config, name) != getattr(OptimizationConfig(), name)]
        given = [name for name in given if name != "weights_precision" or config.float_weights]
        failing = [sample for sample, score in self._failed.scores().items() if score > 1]
        if self._score(planner, self._keeping(planner.steps), failing) <= 1:
            if config.plan:
                yield "With more nodes in fp32 it passes, and --plan allows no search. Save a new plan."
            elif not config.repair:
                yield "With more nodes in fp32 it passes, and --no-repair allows no search. Leave that flag out."
            return
        for names in [[name] for name in given] + [given] * (len(given) > 1):
            free = self._planner_without(names)
            if self._score(free, self._keeping(free.steps), failing) <= 1:
                flags = " and ".join(_FORCING[name] for name in names)
                yield f"The failure is forced by {flags}: only without that can nodes in fp32 mend it."
                return

    def node(self, suspect: str | None) -> Step | None:
        """The first node whose return to fp32 alone helps, if one is found. `suspect` is the trace's, by its name."""
        kept = self._candidate.plan.kept
        steps = [step for step in self._planner.steps if not (step.key in kept and kept[step.key].exact)]
        score = self._failed.scores()[self._worst[0]]
        named = [step for step in steps if walk.label(step.node) == suspect][:1]
        if not math.isfinite(score):  # An overflow starts at one node, though the nodes after it may need fp32 too.
            return next((step for step in named if step.key not in kept), None)

        def score_with(some: Sequence[Step]) -> float:
            return self._score(self._planner, self._keeping(some), self._worst)

        if named and score_with(named) * NO_WORSE < score:
            return named[0]
        last = bisect.bisect_left(
            range(len(steps)), True, key=lambda at: is_clear_gain(score, score_with(steps[: at + 1]))
        )
        found = steps[last : last + 1]
        return found[0] if found and score_with(found) * NO_WORSE < score else None

    def _keeping(self, steps: Sequence[Step]) -> Findings:
        return self._candidate.findings.keeping({step.key: _IN_FP32 for step in steps})

    def _planner_without(self, names: Sequence[str]) -> Planner:
        old, defaults = self._planner, OptimizationConfig()
        undone: dict[str, Any] = {name: getattr(defaults, name) for name in names}
        selection = (
            replace(old.selection, allowed=frozenset()) if any("allow" in name for name in names) else old.selection
        )
        return Planner(old.flow.model, replace(old.config, **undone), selection, old.facts.target)

    def _score(self, planner: Planner, findings: Findings, samples: Sequence[Sample]) -> float:
        model = apply(self._workspace, planner.flow.model, planner.plan(findings))
        return self._judge.compare(model, samples).score
