"""The third and fourth stages: a plan becomes a file, and that file is verified."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from onnx_fp16.pipeline.optimised import Optimised
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.apply import apply_plan
from onnx_fp16.precision.onnxconverter import apply_with_library
from onnx_fp16.precision.plan import Findings, Plan
from onnx_fp16.precision.split import split_tensors
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.writer import write
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.verdict import Verdict, finish_verifying, verify_file

_PREFIX = "candidate-"


@dataclass(frozen=True)
class Candidate:
    """One conversion of the source. Each has a file of its own, so none can change another."""

    graph: Optimised
    findings: Findings
    plan: Plan
    model: ModelProto
    path: Path
    """Its file. Nothing else is in that folder but the file's external data."""
    size: int
    """Bytes, external data included."""
    verdict: Verdict | None = None
    """None until it is verified."""
    repair_runs: int = 0

    @property
    def fails(self) -> bool:
        """For a cause that another candidate might avoid."""
        return self.verdict is not None and self.verdict.is_models_failure

    def discard(self) -> None:
        """Free its disk space, once it is clear that it will not be the result."""
        shutil.rmtree(self.path.parent, ignore_errors=True)


def convert(workspace: Workspace, graph: Optimised, findings: Findings, like: Path) -> Candidate:
    """Plan, apply the plan, and write the result."""
    with workspace.stage("plan"):
        plan = graph.planner.plan(findings)
    return written(workspace, graph, findings, plan, like)


def written(workspace: Workspace, graph: Optimised, findings: Findings, plan: Plan, like: Path) -> Candidate:
    """The file gets the name of `like`, in a new folder beside it."""
    with workspace.stage("convert"):
        model = apply(workspace, graph.planner.flow.model, plan)
    with workspace.stage("write"):
        path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=like.parent)) / like.name
        size = write(model, path, workspace.config.external_data)
    return Candidate(graph, findings, plan, model, path, size)


def discard_all(like: Path) -> None:
    """Remove every candidate that was written for `like`."""
    for folder in like.parent.glob(f"{_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)


def apply(workspace: Workspace, source: ModelProto, plan: Plan) -> ModelProto:
    """The converted model in memory, from the converter that the settings name."""
    arguments = (source, plan, workspace.target, workspace.scratch)
    uses_library = workspace.config.fp16 and workspace.config.converter != "native"
    model = apply_with_library(*arguments) if uses_library else apply_plan(*arguments)
    split_tensors(model, plan.split, workspace.target.half, workspace.scratch)
    return model


def verify(
    workspace: Workspace, candidate: Candidate, judge: Judge | None, will_be_repaired: bool = False
) -> Candidate:
    """The candidate with its verdict. Without a judge it gets none."""
    if judge is None:
        return candidate
    with workspace.stage("verify"):
        file = load(candidate.path, workspace.scratch)
        return replace(candidate, verdict=verify_file(judge, file, will_be_repaired))


def fully_verified(workspace: Workspace, candidate: Candidate, judge: Judge) -> Candidate:
    """Make up for the loading that was put off in the hope of a better candidate, if this one would pass."""
    if candidate.verdict is None or not candidate.verdict.awaits_loading or candidate.fails:
        return candidate
    with workspace.stage("verify"):
        file = load(candidate.path, workspace.scratch)
        return replace(candidate, verdict=finish_verifying(judge, file, candidate.verdict))
