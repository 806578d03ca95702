"""One conversion of the source, in memory."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import ModelProto

from onnx_fp16.pipeline.optimised import Optimised
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision import partial_sums, split_products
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

    def converts_like(self, other: Candidate) -> bool:
        """Whether the two give the same model, though they may have been planned on other rows."""

        def all_that_counts(candidate: Candidate) -> tuple[object, ...]:
            graph = candidate.graph
            return graph.fusions, graph.streams.bits, graph.streams.large, candidate.plan.decisions()

        return all_that_counts(self) == all_that_counts(other)


def apply(workspace: Workspace, source: ModelProto, plan: Plan, only_marks_splits: bool = False) -> ModelProto:
    """The converted model in memory, from the converter that the settings name.

    With `only_marks_splits` it serves the simulation alone, which leaves a marked product all its digits.
    """
    if plan.split_products:
        source = split_products.marked(source, plan.split_products)
    if plan.partial_sums:
        source = partial_sums.marked(source, plan.partial_sums)
    arguments = (source, plan, workspace.target, workspace.scratch)
    uses_library = workspace.config.fp16 and workspace.config.converter != "native"
    model = apply_with_library(*arguments) if uses_library else apply_plan(*arguments)
    if plan.split_products and not only_marks_splits:
        split_products.split_marked(model)
    if plan.partial_sums:
        partial_sums.add_up_in_parts(model, workspace.target.half, workspace.scratch)
    split_tensors(model, plan.split, workspace.target.half, workspace.scratch)
    return model
