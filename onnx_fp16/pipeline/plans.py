"""The plan files of one call: the one that it applies, and the one that it saves."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from onnx_fp16 import files
from onnx_fp16.config import OptimizationConfig
from onnx_fp16.plans.file import ONLY_GRAPH, GraphPlan, PlanFile
from onnx_fp16.storage.staging import write_text


class Plans:
    def __init__(self, config: OptimizationConfig) -> None:
        self._given = PlanFile.read(config.plan) if config.plan else None
        self.config = self._given.applied_to(config) if self._given else config
        """With the settings of the plan, if there is one."""
        if config.save_plan:
            files.reserve(Path(config.save_plan), "--save-plan", files.json_with("plan_version", "graphs"))

    def saved(self, graph: str = ONLY_GRAPH) -> GraphPlan | None:
        return self._given.graph(graph) if self._given else None

    def save(self, graphs: Mapping[str, GraphPlan | None]) -> None:
        if self.config.save_plan:
            recorded = {name: plan for name, plan in graphs.items() if plan}
            write_text(Path(self.config.save_plan), PlanFile.of(self.config, recorded).to_json(), "--save-plan")
