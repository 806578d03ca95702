"""One conversion of the source, in memory."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import ModelProto

from onnx_fp16.pipeline.optimised import Optimised
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.apply import apply_plan
from onnx_fp16.precision.onnxconverter import apply_with_library
from onnx_fp16.precision.plan import Findings, Plan
from onnx_fp16.precision.split import split_tensors
from onnx_fp16.verification.comparison import Comparison


@dataclass(frozen=True)
class Candidate:
    graph: Optimised
    findings: Findings
    plan: Plan
    comparison: Comparison | None = None
    """What the search measured of it, if it has."""


def apply(workspace: Workspace, source: ModelProto, plan: Plan) -> ModelProto:
    """The converted model in memory, from the converter that the settings name."""
    arguments = (source, plan, workspace.target, workspace.scratch)
    uses_library = workspace.config.fp16 and workspace.config.converter != "native"
    model = apply_with_library(*arguments) if uses_library else apply_plan(*arguments)
    split_tensors(model, plan.split, workspace.target.half, workspace.scratch)
    return model
