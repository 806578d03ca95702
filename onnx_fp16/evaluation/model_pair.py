"""The fp32 and fp16 models of an evaluation, ready to run."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_fp16.errors import InputError, RunError, warn
from onnx_fp16.evaluation.padding.fill import cut
from onnx_fp16.evaluation.padding.padder import Padder
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.pipeline.stages import convert_graph
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.progress import Stopwatch
from onnx_fp16.report import Report
from onnx_fp16.runtime.backends import choose_backend
from onnx_fp16.runtime.feeds import Feed, Outputs, floats
from onnx_fp16.runtime.reference import ReferenceRunner
from onnx_fp16.runtime.runner import Runner
from onnx_fp16.simulation.noise import noise_seeds
from onnx_fp16.storage.reader import load

_FEEDS_KEPT_OF_A_CASE = 3


class ModelPair(ExitStack):
    def __init__(self, workspace: Workspace, subject: Subject, baseline: bool) -> None:
        super().__init__()
        reference = subject.reference
        if reference and not subject.is_half:
            raise InputError(
                f"--reference takes the model to hold an fp16 one against, but {subject.name} is not fp16."
            )
        self._workspace, self._subject = workspace, subject
        self._full = reference if subject.is_half else subject
        has_half = subject.is_half or workspace.config.fp16
        has_full = self._full is not None and (baseline or not has_half)
        self.precisions = [name for name, is_run in (("fp32", has_full), ("fp16", has_half)) if is_run]
        self.backend = choose_backend(workspace.config, workspace.target, workspace.scratch)
        if self.backend.fault and has_half:
            raise InputError(f"Nothing can be measured here: {self.backend.fault} See `onnx-fp16 doctor`.")
        self.conversion: Report | None = None
        self.padded_batches = 0
        self._half = subject.flow.model
        self._runners: dict[str, Runner | ReferenceRunner] = {}
        # Padding is checked on the fp32 model if there is one, where any change stands out from rounding.
        self._original, self.given = (self._full, "fp32") if self._full else (subject, "fp16")
        self._slowest = 0.0
        self._padder = Padder(self._original.flow, workspace.target.half, workspace.config.input_roles)

    @property
    def needs_converting(self) -> bool:
        return not self._subject.is_half and "fp16" in self.precisions

    def convert(self, feeds: Sequence[Feed]) -> None:
        """If there is anything to convert. A conversion that fails its check is evaluated all the same."""
        if not self.needs_converting:
            return
        workspace = replace(self._workspace, config=self._subject.config, stage=Stopwatch())
        path = Path(tempfile.mkdtemp(dir=workspace.scratch.folder), "converted.onnx")
        report = convert_graph(workspace, self._subject.loaded, list(feeds), path).report
        self.conversion = replace(report, source=self._subject.name)
        if report.verdict == "failed":
            warn(f"The conversion failed its check, and `optimize` would not write it. {report.failures[0]}")
        self._half = canonicalise(load(path, workspace.scratch)).model

    def run_padded(self, precision: str, place: str, feed: Feed, name: str) -> Outputs:
        """The output `name`. fp32 gets the batch as it is, and fp16 gets it padded."""
        if precision != "fp16" or not self._workspace.config.fp16:
            return self.run(precision, place, feed, [name])
        plan = self._padder.plan(feed, lambda values: self._runner(self.given).run(values))
        self.padded_batches += bool(plan.extensions)
        return cut(self.run(precision, place, self._padder.apply(plan.extensions, feed), [name]), plan.cuts)

    def _runner(self, precision: str) -> Runner | ReferenceRunner:
        if precision not in self._runners:
            original, backend = self._original.flow.model, self.backend
            try:
                runner: Runner | ReferenceRunner
                if precision == "fp16" or self._original.is_half:
                    runner = backend.open(self._half if precision == "fp16" else original, noise_seeds(original))
                else:
                    runner = backend.open_reference(original)
            except RunError as error:
                raise InputError(f"onnxruntime cannot load the {precision} model: {error}.") from None
            self.callback(runner.close)
            self._runners[precision] = runner
        return self._runners[precision]

    def run(self, precision: str, place: str, feed: Feed, names: list[str] | None = None) -> Outputs:
        """`place` is where the user finds the rows of `feed`."""
        try:
            runner, start = self._runner(precision), time.perf_counter()
            # An fp16 counter can stall, and its loop never end.
            outputs = runner.run(feed, names, time_limit=600 + 200 * self._slowest if precision == "fp16" else None)
            self._slowest = max(self._slowest, time.perf_counter() - start)
            return outputs
        except RunError as error:
            raise InputError(f"The {precision} model fails on the batch from {place}: {error}.") from None


class Graph:
    """Runs one graph in one precision. For the latest case, it notes what it was fed and whether it stayed finite."""

    def __init__(self, pair: ModelPair, precision: str) -> None:
        self._pair, self.precision = pair, precision
        self.start("")

    def start(self, place: str) -> None:
        self._place, self.is_broken = place, False
        self.feeds: list[Feed] = []
        """The first few of this case, and its last."""

    def __call__(self, feed: Feed) -> Outputs:
        self.feeds[_FEEDS_KEPT_OF_A_CASE - 1 :] = [feed]
        outputs = self._pair.run(self.precision, self._place, feed)
        self.is_broken |= not all(array.max(initial=0) < np.inf for array in floats(*outputs.values()))
        return outputs

    def on_padded(self, feed: Feed, name: str) -> Outputs:
        self.feeds = [feed]
        return self._pair.run_padded(self.precision, self._place, feed, name)


class Graphs(NamedTuple):
    """The model in one precision."""

    model: Graph
    encoder: Graph | None = None

    @property
    def are_broken(self) -> bool:
        return any(graph.is_broken for graph in self if graph)
