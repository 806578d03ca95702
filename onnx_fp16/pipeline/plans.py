"""The plan files of one call: the one that it applies, and the one that it saves."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.plans.file import ONLY_GRAPH, GraphPlan, PlanFile
from onnx_fp16.storage.staging import check_targets, write_text


class Plans:
    def __init__(self, config: OptimizationConfig) -> None:
        self._given = PlanFile.read(config.plan) if config.plan else None
        self.config = self._given.applied_to(config) if self._given else config
        """With the settings of the plan, if there is one."""

    @property
    def files_read(self) -> list[Path]:
        """The files that the settings name, which no output may replace."""
        return [Path(name) for name in (self.config.plan, *self.config.op_libraries) if name]

    def saved(self, graph: str = ONLY_GRAPH) -> GraphPlan | None:
        return self._given.graph(graph) if self._given else None

    def check_target(self, sources: Collection[Path], outputs: Collection[Path]) -> None:
        """A new plan replaces an old one, as a report does, but nothing that this call reads or writes."""
        if not self.config.save_plan:
            return
        path = Path(self.config.save_plan)
        check_targets([path], sources, force=True)
        if path.resolve() in {output.resolve() for output in outputs}:
            raise InputError(f"--save-plan {path} is also where the model is written. Choose another.")

    def save(self, graphs: Mapping[str, GraphPlan | None]) -> None:
        if self.config.save_plan:
            recorded = {name: plan for name, plan in graphs.items() if plan}
            write_text(Path(self.config.save_plan), PlanFile.of(self.config, recorded).to_json())
