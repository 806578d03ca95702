"""The stages of verifying a model that is already converted."""

from __future__ import annotations

from dataclasses import replace

from onnx_fp16.graph.mend import mend
from onnx_fp16.pipeline import reporting
from onnx_fp16.pipeline.run import Run
from onnx_fp16.pipeline.verdict import check_file, start_judge
from onnx_fp16.report import Report
from onnx_fp16.runtime.samples import SampleSource
from onnx_fp16.storage.reader import ModelSource, load
from onnx_fp16.storage.writer import write


def compare_models(run: Run, reference: ModelSource, candidate: ModelSource, samples: SampleSource | None) -> Report:
    with run.stage("load"):
        source, converted = load(reference, run.scratch), load(candidate, run.scratch)
        original = mend(source)
        if converted.path is None:  # It must be seen to load from a file.
            path = run.scratch.folder / "candidate.onnx"
            write(converted.model, path)
            converted = replace(converted, path=path)
    checked = check_file(run, start_judge(run, original.model, samples, probe=False), converted)
    with run.stage("report"):
        return reporting.of_comparison(run, source, converted, checked)
