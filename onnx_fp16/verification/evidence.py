"""The samples and probes of a run, each with what the fp32 model gives for it."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from onnx_fp16.config import OptimizationConfig, OutputTolerance, matches
from onnx_fp16.errors import InputError, RunError, suggestion, warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.progress import advance
from onnx_fp16.runtime.feeds import Feed, Outputs, arrays
from onnx_fp16.runtime.providers import Backend
from onnx_fp16.samples.given import SampleSource, read_samples
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.scenario import ONCE, Scenario
from onnx_fp16.samples.synthetic.search import Synthesiser
from onnx_fp16.simulation.runner import Runner
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import Target
from onnx_fp16.verification.compare.padding import Padding


@dataclass(frozen=True)
class Sample:
    name: str
    feed: OnDisk
    expected: OnDisk
    """The reference's outputs. For a probe, only those that are not finite throughout."""
    is_probe: bool = False
    scenario: Scenario = ONCE


@dataclass(frozen=True)
class Evidence:
    samples: list[Sample]
    probes: list[Sample]
    origin: str
    """`given` or `synthetic`."""
    tolerances: dict[str, OutputTolerance]
    """The setting for each output."""
    limits: dict[str, float]
    """The number that each output's error is held to. An output that is ignored has none."""
    slowest: float
    """Seconds that the reference took on one feed, at most."""


def gather(
    reference: Flow,
    source: SampleSource | None,
    config: OptimizationConfig,
    backend: Backend,
    target: Target,
    scratch: Scratch,
    probe: bool,
) -> Evidence:
    """Run the reference. With `probe`, token inputs get probes beside the user's samples too."""
    tolerances = _tolerances(reference, config)
    padding, slowest = Padding(reference.model), 0.0
    given = (
        [(name, OnDisk(feed, scratch)) for name, feed in read_samples(source, reference.model)]
        if source is not None
        else []
    )
    synthesiser = Synthesiser(reference, config.shapes)

    def run(feed: Feed) -> Outputs:
        nonlocal slowest
        advance("run the fp32 model", len(samples), len(given) or None)
        start = time.perf_counter()
        outputs = runner.run(feed)
        slowest = max(slowest, time.perf_counter() - start)
        return outputs

    def run_without_nan(feed: Feed) -> Outputs:
        outputs = run(feed)
        for name, value in outputs.items():
            counted = padding.counted(name, value, feed)
            for array in arrays(value) if tolerances[name] != "ignore" else ():
                if array.dtype.kind == "f" and (np.isnan(array) & (True if counted is None else counted)).any():
                    raise RunError(
                        f"the reference output {name!r} already holds NaN, so there is nothing to compare with"
                    )
        return outputs

    samples: list[Sample] = []
    with _open_reference(reference, backend, target, scratch) as runner:
        for name, feed in given:
            try:
                samples.append(Sample(name, feed, OnDisk(run_without_nan(feed.load()), scratch)))
            except RunError as error:
                raise InputError(f"{name}: the fp32 model fails on it: {error}.") from None
        if not given:
            for values, outputs in synthesiser.samples(run_without_nan):
                samples.append(
                    Sample(f"synthetic sample {len(samples) + 1}", OnDisk(values, scratch), OnDisk(outputs, scratch))
                )
            if synthesiser.has_noise_for_signals:
                warn("Synthetic noise understates the error on real images and audio, by about 3×. Give --samples.")
        found = synthesiser.probes(run, samples[0].feed.load()) if probe or not given else ()
        probes = [
            Sample(name, OnDisk(values, scratch), OnDisk(_not_finite(outputs), scratch), True)
            for name, values, outputs in found
        ]
    limits = {
        name: config.tolerance if callable(setting) else setting
        for name, setting in tolerances.items()
        if not isinstance(setting, str)
    }
    return Evidence(samples, probes, "given" if given else "synthetic", tolerances, limits, slowest)


def _not_finite(outputs: Outputs) -> Outputs:
    return {
        name: value
        for name, value in outputs.items()
        if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays(value))
    }


def _open_reference(reference: Flow, backend: Backend, target: Target, scratch: Scratch) -> Runner:
    try:
        return Runner(reference.model, backend.for_references, target, scratch)
    except RunError as error:
        unknown = sorted({step.op for step in reference.steps if not step.signature and not walk.subgraphs(step.node)})
        cause = f"it does not know the operator {', '.join(unknown)}" if unknown else str(error)
        raise InputError(
            f"onnxruntime cannot run the fp32 model, so nothing can be verified: {cause}. "
            "--no-verify converts without running it."
        ) from None


def _tolerances(reference: Flow, config: OptimizationConfig) -> dict[str, OutputTolerance]:
    """An output's own name beats a glob, and an earlier glob a later one."""
    names = [value.name for value in reference.model.graph.output]
    table = config.output_tolerances
    for glob in table:
        if not any(matches(name, [glob]) for name in names):
            warn(f"output_tolerances: no output matches {glob!r}.{suggestion(glob, names)}")
    return {
        name: table.get(name, next((table[glob] for glob in table if matches(name, [glob])), config.tolerance))
        for name in names
    }
