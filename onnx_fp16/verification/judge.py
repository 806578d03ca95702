"""Runs a candidate on the evidence, and says whether it gives the reference's answers."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import RunError
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.progress import advance
from onnx_fp16.runtime.feeds import Outputs, arrays
from onnx_fp16.runtime.providers import Backend
from onnx_fp16.samples.scenario import ONCE
from onnx_fp16.simulation import tf32
from onnx_fp16.simulation.noise import noise_seeds
from onnx_fp16.simulation.runner import Instrument, Runner
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import Target
from onnx_fp16.verification import selections, stepwise
from onnx_fp16.verification.compare.choices import Scale
from onnx_fp16.verification.evidence import Evidence, Sample
from onnx_fp16.verification.outcome import Outcome, Tally
from onnx_fp16.verification.reference import ReferenceRunner

_UNSTEADY = 1e-2  # For a change of 1e-5 in the input.


class Judge:
    def __init__(
        self,
        reference: Flow,
        evidence: Evidence,
        config: OptimizationConfig,
        backend: Backend,
        target: Target,
        scratch: Scratch,
    ) -> None:
        self.reference, self.evidence, self.config = reference, evidence, config
        self.backend, self.target, self.scratch = backend, target, scratch
        self._steady: dict[Sample, bool] = {}
        self._seeds = noise_seeds(reference.model)
        self._selecting = selections.selecting_steps(reference, target.half)
        # A half-precision counter can stall, and its loop never end.
        time_limit = 60 + 200 * evidence.slowest if backend.method == "simulated" else 3600
        self.executor = replace(backend.for_candidates, time_limit=time_limit)

    def open(self, model: ModelProto, instrument: Instrument | None = None) -> Runner:
        """A candidate, on the backend."""
        if self.executor.tf32 and self.backend.method == "simulated":
            products = frozenset(step.key for step in tf32.fp32_products(Flow(model)))
            instrument = partial(_with_tf32, products, instrument)
        return Runner(model, self.executor, self.target, self.scratch, seeds=self._seeds, instrument=instrument)

    def open_beside_others(self, part: ModelProto) -> Runner:
        """A part of a candidate, of which many are loaded at once."""
        return Runner(part, replace(self.executor, shares_memory=True), self.target, self.scratch, seeds=self._seeds)

    def open_for_measuring(self, model: ModelProto, instrument: Instrument) -> Runner:
        """A model to be measured and not judged. It runs on the CPU, where any half precision in it is simulated."""
        on = partial(Runner, model, target=self.target, scratch=self.scratch, seeds=self._seeds, instrument=instrument)
        try:
            return on(self.backend.on_cpu)
        except RunError:
            if self.backend.for_references.provider == "cpu":
                raise
            return on(self.backend.for_references)  # Only the GPU has one of its operators.

    def in_simulation(self) -> Judge:
        """A judge with the same evidence, which needs no GPU."""
        return Judge(self.reference, self.evidence, self.config, self.backend.simulated, self.target, self.scratch)

    def compare(
        self, candidate: ModelProto, samples: Sequence[Sample] | None = None, give_up_above: float = math.inf
    ) -> Outcome:
        """By default on all the evidence. It may stop at the first sample that scores above `give_up_above`."""
        chosen = self.evidence.everything if samples is None else samples
        try:
            runner = self.open(candidate)
        except RunError as error:
            return Outcome(fault=f"The {self.target.half.label} model does not load: {error}.")

        done = itertools.count()

        def play(sample: Sample) -> Outputs:
            if samples is None:
                advance("verify", next(done), len(chosen))
            return sample.scenario.play(runner.run, sample.feed.load())

        with runner:
            outcome = replace(self.tally(play, chosen, give_up_above), cpu_nodes=runner.cpu_nodes)
        if self._selecting and any(check.score > 1 for check in outcome.checks):
            with suppress(RunError):  # The choices do not even fit the reference, so the failure stands.
                return self._with_rows_matched(candidate, chosen, outcome) or outcome
        return outcome

    def tally(self, play: Callable[[Sample], Outputs], samples: Sequence[Sample], give_up_above: float) -> Outcome:
        """The outcome of whatever `play` runs. Nothing that a selection changed is excused."""
        tally = Tally(self.evidence, self.config.atol)
        for sample in samples:
            try:
                tally.add(sample, sample.expected.load(), play(sample))
            except RunError as error:
                return Outcome(fault=f"The {self.target.half.label} model does not run on {sample.name}: {error}.")
            if tally.score_so_far > give_up_above:
                break
        return tally.outcome(None)

    def with_tf32(self) -> Judge:
        """A judge that gives a candidate's fp32 products only the digits that a GPU gives them by default."""
        judge = copy.copy(self)
        judge.executor = replace(self.executor, tf32=True)
        return judge

    def is_steady(self, probe: Sample) -> bool:
        """Whether the fp32 model gives nearly the same for nearly the same input. If not, no answer is right."""
        if probe not in self._steady:
            feed = probe.feed.load()
            self._steady[probe] = True
            if any(value.dtype.kind == "f" and value.size for each in feed.values() for value in arrays(each)):
                tally = Tally(self.evidence, self.config.atol)
                with (
                    suppress(RunError),
                    ReferenceRunner(self.reference.model, self.backend, self.target, self.scratch) as runner,
                ):
                    tally.add(probe, probe.expected.load(), runner.run(stepwise.nudged(feed)))
                errors = tally.outcome(None).by_sample.get(probe, {}).values()
                self._steady[probe] = all(found.relative_l2 <= _UNSTEADY for found in errors)
        return self._steady[probe]

    def _with_rows_matched(self, candidate: ModelProto, samples: Sequence[Sample], plain: Outcome) -> Outcome | None:
        """The outcome with near ties in selections excused. None if the `plain` outcome stands.

        It does if the two models do not select alike, or if the worst sample fails without any near tie.
        """
        worst = next((check.sample for check in plain.exceeded(binding=True)), None)
        flow, half = Flow(candidate), self.target.half
        counterparts = selections.counterparts(self._selecting, flow, half)
        theirs = [step.outputs[-1] for step in counterparts]
        if not theirs or (
            self.backend.method == "simulated" and selections.rounds_only_later(flow, counterparts, half)
        ):
            return None
        tally, pooled = Tally(self.evidence, self.config.atol), selections.nothing_excused()
        force = partial(selections.take_choices_from_inputs, steps=self._selecting)
        with (
            self.open(candidate, partial(selections.return_also, names=theirs)) as free,
            self.open_for_measuring(self.reference.model, force) as forced,
        ):
            matcher = selections.Matcher(free.run, theirs, forced.run, self._selecting, self.config.tolerance)
            if worst and worst.scenario is ONCE and matcher.selects_alike(worst.feed.load()):
                return None
            scales = self._selection_scales
            for sample in samples:
                excused = selections.nothing_excused() if sample.is_derived else pooled
                is_probe = sample.is_derived and sample.scenario is ONCE  # Its scores may be of quite another size.
                expected, actual = matcher.play(
                    sample.scenario, sample.feed.load(), None if is_probe else scales, excused
                )
                tally.add(sample, {name: expected[name] for name in sample.expected.names}, actual)
                if sample.is_derived:
                    tally.add_selections(excused, self._outputs_after_selections, sample)
        tally.add_selections(pooled, self._outputs_after_selections, None)
        return tally.outcome(free.cpu_nodes)

    @cached_property
    def _selection_scales(self) -> dict[Step, Scale]:
        """From the reference, on all the samples proper, whichever of them a candidate is run on."""
        names = list(dict.fromkeys(filter(None, selections.operand_names(self._selecting))))
        with self.open_for_measuring(self.reference.model, partial(selections.return_also, names=names)) as runner:
            runs = [runner.run(sample.feed.load(), names) for sample in self.evidence.samples]
        return selections.pooled_scales(self._selecting, runs)

    @cached_property
    def _outputs_after_selections(self) -> dict[Step, str]:
        """For each selecting step, the output with the tightest tolerance that its choice reaches."""
        found = {}
        for step in self._selecting:
            later = self.reference.downstream([step.outputs[-1]], lambda *_: True)
            reached = {step.outputs[-1], *(name for each in later for name in each.outputs)}
            judged = [name for name, setting in self.evidence.tolerances.items() if isinstance(setting, float)]
            if outputs := [name for name in judged if name in reached]:
                found[step] = min(outputs, key=self.evidence.limits.__getitem__)
        return found


def _with_tf32(products: frozenset[str], then: Instrument | None, model: ModelProto) -> None:
    tf32.round_factors(model, products)
    if then:
        then(model)
