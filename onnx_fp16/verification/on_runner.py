"""Compares what an external runner gives with the reference's answers."""

from __future__ import annotations

import math
from dataclasses import replace

from onnx_fp16.errors import InputError, RunError
from onnx_fp16.graph import edit
from onnx_fp16.runtime.external import ExternalRunner
from onnx_fp16.runtime.feeds import Outputs, declared_types, retyped
from onnx_fp16.samples.readers.npz import read_npz
from onnx_fp16.samples.scenario import ONCE
from onnx_fp16.simulation.noise import fix_noise
from onnx_fp16.storage.reader import Loaded, load
from onnx_fp16.storage.writer import write
from onnx_fp16.verification.comparison import Comparison
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.sample import Sample


def compare_on_runner(judge: Judge, runner: ExternalRunner, file: Loaded, simulated: Comparison) -> Comparison:
    """One call runs all samples and probes. The step-by-step runs keep their `simulated` figures."""
    samples = [sample for sample in judge.evidence.everything if sample.scenario is ONCE]
    declared = declared_types(file.model)
    feeds = (retyped(sample.feed.load(), declared) for sample in samples)
    try:
        with runner.run(_with_fixed_noise(judge, file), feeds, judge.backend.scratch.folder) as paths:
            written = dict(zip(samples, paths, strict=True))

            def play(sample: Sample) -> Outputs:
                try:
                    outputs = read_npz(written[sample])
                except InputError as error:
                    cause = str(error).replace(str(written[sample]), written[sample].name)
                    raise InputError(f"What {runner.label} wrote cannot be used: {cause}") from None
                if missing := [name for name in judge.evidence.tolerances if name not in outputs]:
                    raise InputError(f"{runner.subject} wrote no output {missing[0]!r}, only {list(outputs)}.")
                return {
                    name: array.astype(object) if array.dtype.kind == "U" else array for name, array in outputs.items()
                }

            found = judge.without_unsteady_probes(judge.tally(play, samples, math.inf))
    except RunError as error:
        fault = f"The {judge.target.half.label} model does not load or run on {runner.label}: {error}."
        return Comparison(judge.evidence, fault=fault)
    return replace(
        found,
        measurements=[*found.measurements, *(each for each in simulated.measurements if each.sample not in written)],
        by_sample=simulated.by_sample | found.by_sample,
        stepwise=simulated.stepwise,
    )


def _with_fixed_noise(judge: Judge, file: Loaded) -> Loaded:
    """No two runtimes draw the same random numbers, so a model that draws some gets those of the reference."""
    if not judge.seeds:
        return file
    model, path = edit.copy(file.model), judge.backend.scratch.folder / "with_fixed_noise.onnx"
    fix_noise(model, judge.seeds)
    write(model, path)
    return load(path, judge.backend.scratch)
