"""An fp32 ONNX file: what it takes, and what it gives on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from onnx_fp16.export.libraries import explained
from onnx_fp16.export.preprocessing import Feed
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.scratch import scratch_space


class GraphFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with scratch_space() as scratch:
            graph = load(path, scratch).model.graph
        stored = {weight.name for weight in graph.initializer}
        self._types = {v.name: v.type.tensor_type for v in graph.input if v.name not in stored}
        self.inputs = list(self._types)
        self.outputs = [value.name for value in graph.output]

    def shape(self, name: str) -> list[int | str]:
        """An input's sizes, with a name, perhaps empty, for each dynamic one."""
        return [dim.dim_value or dim.dim_param for dim in self._types[name].shape.dim]

    def fitted(self, values: Mapping[str, np.ndarray]) -> Feed | None:
        """This graph's feed out of `values`, or None if they lack one of its inputs."""
        if not all(name in values for name in self.inputs):
            return None
        feed = {}
        for name, declared in self._types.items():
            value, wanted = values[name], helper.tensor_dtype_to_np_dtype(declared.elem_type)
            feed[name] = value.astype(wanted, copy=False) if value.dtype.kind == wanted.kind else value
        return feed

    def run(self, values: Mapping[str, np.ndarray]) -> Feed:
        with explained(f"{self.path.name} does not run on inputs {describe(values)}"):
            results = self._session.run(None, self.fitted(values) or dict(values))
        return dict(zip(self.outputs, results, strict=True))

    @cached_property
    def _session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # The graph itself is under test, and a few runs do not repay optimising it.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])


def describe(feed: Mapping[str, np.ndarray]) -> str:
    shapes = [f"{name} {list(value.shape)}" for name, value in feed.items()]
    return ", ".join(shapes[:4]) + (", …" if len(shapes) > 4 else "")
