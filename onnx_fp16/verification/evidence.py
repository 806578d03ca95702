"""What candidates are judged on: samples, rollouts and probes, each with what the fp32 model gives for it.

All that a verdict may excuse, and every scale that it measures by, is settled here, before any candidate exists.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial

from onnx_fp16.config import OptimizationConfig, OutputTolerance, by_glob, tolerance_of
from onnx_fp16.errors import CannotBeRun, GpuError, InputError, OutOfMemory, RunError, Stalled, warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.interface.padding import Padding
from onnx_fp16.interface.rows import RowFinder
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.masks import masks_by_value
from onnx_fp16.progress import advance
from onnx_fp16.report import Dropped
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.feeds import Feed, Outputs, Steps, arrays
from onnx_fp16.runtime.reference import ReferenceRunner
from onnx_fp16.samples.lazy_feeds import Origin
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.probes import make_probes
from onnx_fp16.samples.synthetic.search import Synthesiser
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.verification.compare.error import relative_error
from onnx_fp16.verification.compare.profile import Masks
from onnx_fp16.verification.holdout import Holdout, all_unseen, hold_out
from onnx_fp16.verification.other_masks import OtherMasks
from onnx_fp16.verification.sample import Sample
from onnx_fp16.verification.sample_maker import Run, SampleMaker, refuse_nan
from onnx_fp16.verification.saturation import saturated_outputs
from onnx_fp16.verification.stepwise import UNSTEADY, Stepped, find_rollouts, nudged
from onnx_fp16.verification.workload import measure_cost

NOISE_WARNING = "Noise stands in for the model's input, and often understates the error on real data. Give --samples."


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
    dropped: list[Dropped]
    """The probes and rollouts that could not be made."""
    holdout: Holdout
    maker: SampleMaker
    saturated: list[str]
    """The outputs on which synthetic samples show nothing."""

    @property
    def everything(self) -> list[Sample]:
        return [*self.samples, *self.rollouts, *self.probes]

    def for_search(self) -> Evidence:
        """Without the rows that are held out."""
        return replace(self, samples=self.holdout.tuned_on, holdout=Holdout(self.holdout.tuned_on))


def gather(
    reference: Flow,
    given: Sequence[tuple[Origin, OnDisk]],
    config: OptimizationConfig,
    backend: Backend,
    is_searched: bool,
    half_inputs: Collection[str],
) -> Evidence:
    """Run the reference. If the candidate `is_searched` for, some rows are held out, and the others get probes.

    Synthetic samples always get probes, unless those are off, and never count as unseen. The candidate takes the
    `half_inputs` in the half type.
    """
    names = [value.name for value in reference.model.graph.output]
    tolerances = {name: by_glob(config.output_tolerances, name, tolerance_of(config)) for name in names}
    limits = {
        name: tolerance_of(config) if callable(setting) else setting
        for name, setting in tolerances.items()
        if not isinstance(setting, str)
    }
    interface, half = Interface(reference, config.input_roles), backend.target.half

    masked = cache(
        lambda: masks_by_value(Facts(reference, backend.target))
    )  # It reads every weight, and is seldom needed.

    def masks_in(value: str) -> Masks:
        return masked().get(value, ())

    with _open_reference(reference, backend) as runner, closing(OtherMasks(reference, backend)) as other_masks:
        model = _Reference(runner, Synthesiser(reference, interface, config.shapes), limits, backend.scratch)
        by_scale = [model.run_given(given)] if given else model.run_synthetic()
        runs = [run for some in by_scale for run in some]
        examples = [(run.feed.load, run.outputs.load) for run in runs]
        padding = Padding(interface.inputs, model.try_guess, [] if config.strict else examples, other_masks.run)
        finder = RowFinder(
            interface, model.try_guess, list(zip((run.feed.shapes for run in runs), examples, strict=True))
        )
        maker = SampleMaker(padding, other_masks, finder, masks_in, limits, backend.scratch)
        samples = [sample for some in by_scale for sample in maker.samples(some)]
        holdout = Holdout(samples)
        if given and is_searched:
            holdout = hold_out(samples, config.holdout, partial(maker.of_rows, run=model.try_guess))
        elif given:
            holdout = all_unseen(samples)
        pairs = [(sample.feed, sample.expected) for sample in holdout.tuned_on or samples]

        advance("run the fp32 model step by step")
        # No stream changes its scale as it goes, so the steps are all on the first.
        together = runner.in_segments.run_together if runner.in_segments else None
        stepped = Stepped(model.try_guess, model.try_steps, together, partial(measure_cost, backend, reference))
        found, dropped = find_rollouts(reference, interface, stepped, pairs[: len(by_scale[0])])
        rollouts = [maker.derived(each.name, each.feed, each.expected, each.scenario) for each in found]

        probes = []
        if config.probes and ((is_searched and config.fp16) or not given):
            advance("run the fp32 model on probes")
            states = {name for rollout in found for name in rollout.scenario.states}
            feeds = [feed for feed, _ in pairs]
            for probe in make_probes(reference, half, interface, model.try_guess, feeds, states, half_inputs):
                if isinstance(probe, Dropped):
                    dropped.append(probe)
                else:
                    probes.append(maker.probe(probe, samples[0].profiles))
    origin = "given" if given else "synthetic"
    return Evidence(
        interface,
        samples,
        rollouts,
        probes,
        origin,
        tolerances,
        limits,
        model.slowest,
        runner.notes,
        list(dict.fromkeys([*model.dropped, *dropped])),
        holdout,
        maker,
        [] if given else list(saturated_outputs(reference, limits, [sample.expected for sample in samples])),
    )


class _Reference:
    """The fp32 model while the evidence is gathered."""

    def __init__(
        self, runner: ReferenceRunner, synthesiser: Synthesiser, limits: Mapping[str, float], scratch: Scratch
    ) -> None:
        self._runner, self._synthesiser, self._limits, self._scratch = runner, synthesiser, limits, scratch
        self.slowest = 0.0
        self.dropped: list[Dropped] = []

    def run(self, feed: Feed) -> Outputs:
        return self._timed(partial(self._runner.run, feed))

    def _timed(self, run: Callable[[], Outputs]) -> Outputs:
        start = time.perf_counter()
        outputs = run()
        self.slowest = max(self.slowest, time.perf_counter() - start)
        return outputs

    def try_guess(self, feed: Feed) -> Outputs:
        """Run a feed that was made up, and that can be done without if it is too much for this machine."""
        try:
            return self.run(feed)
        except (OutOfMemory, GpuError) as error:
            raise RunError(str(error)) from None

    def try_steps(self, feed: Feed, steps: Steps) -> tuple[Feed, list[Outputs]]:
        try:
            return self._runner.run_steps(feed, steps)
        except (OutOfMemory, GpuError) as error:
            raise RunError(str(error)) from None

    def run_given(self, given: Sequence[tuple[Origin, OnDisk]]) -> list[Run]:
        runs: list[Run] = []
        answers = self._runner.run_each(feed.load() for _, feed in given)
        for origin, feed in given:
            advance("run the fp32 model", len(runs), len(given))
            try:
                runs.append(Run(origin.name, feed, OnDisk(self._timed(answers.__next__), self._scratch), origin.file))
            except RunError as error:
                raise InputError(f"{origin.name}: the fp32 model fails on it: {error}.") from None
        return runs

    def run_synthetic(self) -> list[list[Run]]:
        """The runs on each scale of images and sound."""

        def run_without_nan(feed: Feed) -> Outputs:
            advance("run the fp32 model")
            try:
                outputs = self.run(feed)
            except Stalled as error:  # Other sizes would only stall again.
                advice = "It may hold a Loop that never ends. Give real inputs with --samples"
                raise CannotBeRun(f"The fp32 model was stopped on a synthetic sample: {error}. {advice}.") from None
            try:
                refuse_nan(outputs, self._limits, {})
            except RunError:  # Unless it is only in the padding, other values may do better.
                padding = Padding(self._synthesiser.inputs, self.run, [(feed.copy, outputs.copy)])
                refuse_nan(outputs, self._limits, padding.counted(feed, outputs))
            return outputs

        first, numbers, by_scale = self._synthesiser.first(run_without_nan), itertools.count(1), []
        scales = self._synthesiser.scale_names(first)
        for scale, named in enumerate(scales):
            runs, is_steady = [], True
            for _, feed, outputs in self._synthesiser.on_scale(run_without_nan, first, scale):
                is_steady = is_steady and (len(scales) == 1 or self._is_steady(feed, outputs))
                name = f"synthetic sample {next(numbers)}" + (f", with {named}" if named else "")
                runs.append(Run(name, OnDisk(feed, self._scratch), OnDisk(outputs, self._scratch)))
            if runs and is_steady:
                by_scale.append(runs)
            else:
                self.dropped.append(Dropped(f"samples with {named}", "the fp32 model is unsteady or not finite there"))
        if self._synthesiser.has_noise_for_signals:
            warn(NOISE_WARNING)
        if by_scale:
            return by_scale
        return [[Run("synthetic sample 1", OnDisk(first.feed, self._scratch), OnDisk(first.outputs, self._scratch))]]

    def _is_steady(self, feed: Feed, outputs: Outputs) -> bool:
        try:
            others = self.run(nudged(feed))
        except RunError:
            return False
        pairs = (
            pair for name in self._limits for pair in zip(arrays(outputs[name]), arrays(others[name]), strict=False)
        )
        return all(relative_error(ours, theirs, OptimizationConfig.atol) <= UNSTEADY for ours, theirs in pairs)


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
        raise CannotBeRun(
            f"onnxruntime cannot run the fp32 model, so nothing can be verified: {cause}. "
            "--no-verify converts without running it."
        ) from None
