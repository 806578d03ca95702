"""What candidates are judged on: samples, rollouts and probes, each with what the fp32 model gives for it.

All that a verdict may excuse, and every scale that it measures by, is settled here, before any candidate exists.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from onnx_fp16.config import OptimizationConfig, OutputTolerance, by_glob, tolerance_of, unmatched
from onnx_fp16.errors import GpuError, InputError, OutOfMemory, RunError, Stalled, warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.interface.padding import Counted, Padding
from onnx_fp16.progress import advance
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.feeds import Feed, Outputs, floats
from onnx_fp16.runtime.reference import ReferenceRunner
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.probes import Change, Probe, make_probes
from onnx_fp16.samples.scenario import ONCE, Scenario
from onnx_fp16.samples.synthetic.search import Synthesiser
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.verification.compare.profile import Profile, profile_of
from onnx_fp16.verification.stepwise import find_rollouts
from onnx_fp16.verification.thinning import is_thinned, thinned


class Demand(Enum):
    """What a candidate must do on a sample to pass."""

    CLOSE = auto()
    FINITE = auto()
    """A larger error than the tolerance only causes a warning."""
    NOTHING = auto()
    """Even a NaN only causes a warning."""


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    feed: OnDisk
    expected: OnDisk
    profiles: Mapping[str, Profile]
    """By output. The samples proper share theirs."""
    counted: Counted = field(default_factory=dict)
    scenario: Scenario = ONCE
    demand: Demand = Demand.CLOSE
    is_derived: bool = False
    """Whether it is a rollout or a probe, which is judged alone, and not one of the samples that the verdict names."""
    change: Change | None = None
    """Set for a probe."""
    seconds: float = 0.0
    """What a run on a probe nominally takes."""

    @property
    def elements(self) -> int:
        """Of its inputs and outputs. The more there are, the longer a run takes."""
        return self.feed.elements + self.expected.elements


@dataclass(frozen=True)
class Evidence:
    interface: Interface
    samples: list[Sample]
    rollouts: list[Sample]
    """Runs of many steps, for a model whose outputs come back as inputs."""
    probes: list[Sample]
    origin: str
    """Of the samples: `given` or `synthetic`."""
    tolerances: dict[str, OutputTolerance]
    """The setting for each output."""
    limits: dict[str, float]
    """The number that each output's error is held to. An output that is ignored has none."""
    slowest: float
    """Seconds that the reference took on one feed, at most."""
    notes: list[str]

    @property
    def everything(self) -> list[Sample]:
        return [*self.samples, *self.rollouts, *self.probes]


def gather(
    reference: Flow,
    given: Sequence[tuple[str, OnDisk]],
    config: OptimizationConfig,
    backend: Backend,
    with_probes: bool,
) -> Evidence:
    """Run the reference. Unless probes are off, synthetic samples get them, and the user's own do `with_probes`."""
    names = [value.name for value in reference.model.graph.output]
    warn(*unmatched("output_tolerances", config.output_tolerances, "output", names))
    tolerances = {name: by_glob(config.output_tolerances, name, tolerance_of(config)) for name in names}
    limits = {
        name: tolerance_of(config) if callable(setting) else setting
        for name, setting in tolerances.items()
        if not isinstance(setting, str)
    }
    interface, half = Interface(reference, config.input_roles), backend.target.half

    with _open_reference(reference, backend) as runner:
        model = _Reference(runner, Synthesiser(reference, interface, config.shapes), limits, backend.scratch)
        runs = model.run_given(given) if given else model.run_synthetic()
        pairs = [(run.feed, run.outputs) for run in runs]
        padding = Padding(interface.inputs, model.try_guess, [(feed.load, outputs.load) for feed, outputs in pairs])
        samples = model.as_samples(runs, padding)

        advance("run the fp32 model step by step")
        found, notes = find_rollouts(reference, half, interface, model.try_guess, pairs)
        rollouts = []
        for rollout in found:
            demand = Demand.CLOSE if rollout.is_certain else Demand.NOTHING
            rollouts.append(model.derived(rollout.name, rollout.feed, rollout.expected, demand, rollout.scenario))

        probes = []
        if config.probes and (with_probes or not given):
            advance("run the fp32 model on probes")
            states = {name for rollout in found if rollout.is_certain for name in rollout.scenario.states}
            feeds = [run.feed for run in runs]
            for probe in make_probes(reference, half, interface, model.try_guess, feeds, states):
                probes.append(model.probe(probe, padding, samples[0].profiles))
    origin = "given" if given else "synthetic"
    notes = [*runner.notes, *notes]
    return Evidence(interface, samples, rollouts, probes, origin, tolerances, limits, model.slowest, notes)


class _Run(NamedTuple):
    name: str
    feed: OnDisk
    outputs: OnDisk


class _Reference:
    """The fp32 model while the evidence is gathered."""

    def __init__(
        self, runner: ReferenceRunner, synthesiser: Synthesiser, limits: Mapping[str, float], scratch: Scratch
    ) -> None:
        self._runner, self._synthesiser, self._limits, self._scratch = runner, synthesiser, limits, scratch
        self.slowest = 0.0

    def run(self, feed: Feed) -> Outputs:
        start = time.perf_counter()
        outputs = self._runner.run(feed)
        self.slowest = max(self.slowest, time.perf_counter() - start)
        return outputs

    def try_guess(self, feed: Feed) -> Outputs:
        """Run a feed that was made up, and that can be done without if it is too much for this machine."""
        try:
            return self.run(feed)
        except (OutOfMemory, GpuError) as error:
            raise RunError(str(error)) from None

    def run_given(self, given: Sequence[tuple[str, OnDisk]]) -> list[_Run]:
        runs: list[_Run] = []
        for name, feed in given:
            advance("run the fp32 model", len(runs), len(given))
            try:
                runs.append(_Run(name, feed, OnDisk(self.run(feed.load()), self._scratch)))
            except RunError as error:
                raise InputError(f"{name}: the fp32 model fails on it: {error}.") from None
        return runs

    def run_synthetic(self) -> list[_Run]:
        def run_without_nan(feed: Feed) -> Outputs:
            advance("run the fp32 model")
            try:
                outputs = self.run(feed)
            except Stalled as error:  # Other sizes would only stall again.
                advice = "It may hold a Loop that never ends. Give real inputs with --samples"
                raise InputError(f"The fp32 model was stopped on a synthetic sample: {error}. {advice}.") from None
            try:
                self._refuse_nan(outputs, {})
            except RunError:  # Unless it is only in the padding, other values may do better.
                padding = Padding(self._synthesiser.inputs, self.run, [(feed.copy, outputs.copy)])
                self._refuse_nan(outputs, padding.counted(feed, outputs))
            return outputs

        runs = []
        for number, (feed, outputs) in enumerate(self._synthesiser.samples(run_without_nan), 1):
            runs.append(_Run(f"synthetic sample {number}", OnDisk(feed, self._scratch), OnDisk(outputs, self._scratch)))
        if self._synthesiser.has_noise_for_signals:
            warn("Synthetic input often understates the error on real images and audio. Give --samples.")
        return runs

    def as_samples(self, runs: list[_Run], padding: Padding) -> list[Sample]:
        profiles: dict[str, Profile] = {}
        samples = []
        for name, feed, expected in runs:
            outputs = expected.load()
            counted = padding.counted(feed.load(), outputs)
            try:
                self._refuse_nan(outputs, counted)
            except RunError as error:
                raise InputError(f"{name}: the fp32 model fails on it: {error}.") from None
            samples.append(Sample(name, feed, expected, profiles, counted))
        for output in runs[0].outputs.names:
            profiles[output] = _pooled_profile(output, samples)
        return samples

    def derived(
        self,
        name: str,
        feed: Feed,
        outputs: Outputs,
        demand: Demand,
        scenario: Scenario = ONCE,
        counted: Counted | None = None,
    ) -> Sample:
        profiles: dict[str, Profile] = {}
        stored = (OnDisk(values, self._scratch) for values in (feed, outputs))
        sample = Sample(name, next(stored), next(stored), profiles, counted or {}, scenario, demand, is_derived=True)
        profiles.update({output: _pooled_profile(output, [sample]) for output in outputs})
        return sample

    def probe(self, probe: Probe, padding: Padding, usual: Mapping[str, Profile]) -> Sample:
        """`usual` has the profiles of the samples."""
        counted, outputs = padding.counted(probe.feed, probe.outputs), dict(probe.outputs)
        for name, value in probe.outputs.items():
            if not isinstance(value, np.ndarray):
                continue
            if probe.change.rows is not None:  # A row that is all padding has no right answer.
                counted[name] = counted.get(name, np.True_) & _in_rows(value, probe.change.rows)
            if is_thinned(value):
                outputs[name] = thinned(value)
                if name in counted:
                    counted[name] = thinned(np.broadcast_to(counted[name], value.shape))
        sample = self.derived(f"the probe {probe.change.name}", probe.feed, outputs, Demand.FINITE, counted=counted)
        # On a near-silent input all scores may be alike. Their order then matters no more than it does on the samples.
        profiles = {
            name: replace(own, typical_spread=max(own.typical_spread, usual[name].typical_spread))
            for name, own in sample.profiles.items()
        }
        return replace(sample, profiles=profiles, change=probe.change, seconds=probe.seconds)

    def _refuse_nan(self, outputs: Outputs, counted: Counted) -> None:
        for name in self._limits:
            if any((np.isnan(array) & counted.get(name, True)).any() for array in floats(outputs[name])):
                raise RunError(f"the reference output {name!r} already holds NaN, so there is nothing to compare with")


def _pooled_profile(output: str, samples: Sequence[Sample]) -> Profile:
    return profile_of(
        lambda: (
            (array, each.counted.get(output)) for each in samples for array in floats(each.expected.load_one(output))
        )
    )


def _in_rows(output: np.ndarray, rows: tuple[bool, ...]) -> np.ndarray:
    """True in these rows of the output. Nowhere, if its first axis is not the batch."""
    if output.shape[:1] != (len(rows),):
        return np.array(False)
    return np.reshape(rows, [len(rows)] + [1] * (output.ndim - 1))


def _open_reference(reference: Flow, backend: Backend) -> ReferenceRunner:
    try:
        return backend.open_reference(reference.model)
    except RunError as error:
        unknown = sorted({step.op for step in reference.steps if not step.signature and not walk.subgraphs(step.node)})
        cause = str(error)
        if unknown and not backend.op_libraries:
            cause = f"it does not know the operator {', '.join(unknown)}. Name its library with --op-library PATH"
        elif unknown:
            cause += ". Check that --op-library names the library of each custom operator"
        raise InputError(
            f"onnxruntime cannot run the fp32 model, so nothing can be verified: {cause}. "
            "--no-verify converts without running it."
        ) from None
