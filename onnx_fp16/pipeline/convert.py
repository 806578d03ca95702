"""A conversion: load, run the reference, make an attempt or a few, report."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.graph.fusion import FUSIONS
from onnx_fp16.graph.mend import mend
from onnx_fp16.pipeline import reporting
from onnx_fp16.pipeline.attempt import Attempt
from onnx_fp16.pipeline.run import Run, start_run
from onnx_fp16.pipeline.verdict import start_judge
from onnx_fp16.report import Report
from onnx_fp16.runtime.samples import SampleSource
from onnx_fp16.storage.reader import Loaded, ModelSource, load


def convert(source: ModelSource, target: Path, config: OptimizationConfig, samples: SampleSource | None) -> Report:
    """Write `target`, in a folder that is the caller's to publish, whatever the verdict."""
    with start_run(config) as run:
        with run.stage("load"):
            loaded = load(source, run.scratch)
        return convert_loaded(run, loaded, target, samples)


def convert_loaded(run: Run, source: Loaded, target: Path, samples: SampleSource | None) -> Report:
    with run.stage("load"):
        original = mend(source, run.config)
    judge = start_judge(run, original.model, samples, probe=run.config.fp16) if run.config.verify else None
    attempt = partial(Attempt, run, original, judge, target)
    first = attempt(())
    final = _with_fewer_fusions(first, attempt) if first.fails and first.fusions else first.repaired()
    for kind in sorted(first.fusions.keys() - final.fusions.keys()):
        run.note(f"The fusion {kind} was left out: with it the model fails verification.")
    with run.stage("report"):
        return reporting.of_conversion(run, source, final)


def _with_fewer_fusions(first: Attempt, attempt: Callable[[Collection[str]], Attempt]) -> Attempt:
    """Each attempt overwrites the file, so the one returned is always the last to have written."""
    every = [fusion.kind for fusion in FUSIONS]
    if attempt(every).fails:  # Then the fusions are not the only cause, and may be none at all.
        first.write_and_verify()
        return first if not first.repaired().fails or not first.run.config.repair else attempt(every).repaired()
    skipped: list[str] = []
    while first.fails and first.fusions:
        # The later a fusion comes, the more it holds inside.
        skipped.append(max(first.fusions, key=every.index))
        first = attempt(skipped)
    return first.repaired()
