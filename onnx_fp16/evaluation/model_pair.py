"""The fp32 and fp16 models of an evaluation, ready to run."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from onnx_fp16.errors import InputError, RunError, warn
from onnx_fp16.evaluation.data.batch import Batch
from onnx_fp16.evaluation.padding.fill import cut
from onnx_fp16.evaluation.padding.padder import Padder
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.pipeline.stages import convert_graph
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.progress import Stopwatch
from onnx_fp16.report import Report
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.runtime.providers import choose_backend
from onnx_fp16.simulation.noise import noise_seeds
from onnx_fp16.simulation.runner import Runner
from onnx_fp16.storage.reader import load
from onnx_fp16.verification.reference import ReferenceRunner


class ModelPair(ExitStack):
    def __init__(self, workspace: Workspace, subject: Subject, baseline: bool) -> None:
        super().__init__()
        reference = subject.reference
        if reference and (reference.is_half or not subject.is_half):
            wrong = f"{reference.name} is fp16" if reference.is_half else f"{subject.name} is not fp16"
            raise InputError(f"--reference takes the fp32 model that an fp16 one was made from, but {wrong}.")
        self._workspace, self._subject = workspace, subject
        self._full = reference if subject.is_half else subject
        has_half = subject.is_half or workspace.config.fp16
        has_full = self._full is not None and (baseline or not has_half)
        self.precisions = [name for name, is_run in (("fp32", has_full), ("fp16", has_half)) if is_run]
        self.backend = choose_backend(workspace.config.provider, workspace.target, workspace.config.op_libraries)
        if self.backend.fault and has_half:
            raise InputError(f"Nothing can be measured here: {self.backend.fault} See `onnx-fp16 doctor`.")
        self.conversion: Report | None = None
        self.padded_batches = 0
        self._half = subject.flow.model
        self._runners: dict[str, Runner | ReferenceRunner] = {}
        # Padding is checked on the fp32 model if there is one, where any change stands out from rounding.
        self._original, self.given = (self._full, "fp32") if self._full else (subject, "fp16")
        self._slowest = 0.0
        self._padder = Padder(self._original.flow, workspace.target.half)

    @property
    def needs_converting(self) -> bool:
        return not self._subject.is_half and "fp16" in self.precisions

    def check_comparable(self, max_drop: float | None) -> None:
        if max_drop is not None and len(self.precisions) < 2:
            raise InputError(f"--max-drop compares fp16 with fp32, but only {self.precisions[0]} would run.")

    def preview(self, batch: Batch) -> Outputs:
        """The outputs of the model as it was given, before any conversion."""
        return self.run(self.given, batch.places[0], batch.feed)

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

    def outputs(self, batch: Batch, name: str) -> dict[str, Outputs]:
        """The output `name` by precision. fp32 gets the batch as it is, and fp16 gets it padded."""
        found = {}
        for precision in self.precisions:
            feed, cuts = batch.feed, {}
            if precision == "fp16" and self._workspace.config.fp16:
                plan = self._padder.plan(feed, lambda values: self._runner(self.given).run(values))
                feed, cuts = self._padder.apply(plan.extensions, feed), plan.cuts
                self.padded_batches += bool(plan.extensions)
            found[precision] = cut(self.run(precision, batch.places[0], feed, [name]), cuts)
        return found

    def _runner(self, precision: str) -> Runner | ReferenceRunner:
        if precision not in self._runners:
            original, target, scratch = self._original.flow.model, self._workspace.target, self._workspace.scratch
            runner: Runner | ReferenceRunner
            try:
                if precision == "fp16":
                    runner = Runner(
                        self._half, self.backend.for_candidates, target, scratch, seeds=noise_seeds(original)
                    )
                else:
                    runner = ReferenceRunner(original, self.backend, target, scratch)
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
