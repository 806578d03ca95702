"""Runs a candidate on the evidence, and measures how far it is from the reference's answers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256

from cachetools import LRUCache
from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig, tolerance_of
from onnx_fp16.errors import RunError
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.progress import advance
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.feeds import Outputs, floats, spread
from onnx_fp16.runtime.runner import Instrument, Runner
from onnx_fp16.samples.scenario import ONCE, Decoding, Recurrence
from onnx_fp16.simulation.noise import noise_seeds
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.verification import selections, stepwise
from onnx_fp16.verification.compare.choices import Scale
from onnx_fp16.verification.comparison import Comparison, Tally
from onnx_fp16.verification.evidence import Evidence
from onnx_fp16.verification.sample import Sample

_POOLED = 64  # The scores of so many samples show their scale, and are in memory together.
_REMEMBERED_ROLLOUTS = 4  # A search measures the plan that it has just tried once more, on everything.


class Judge:
    def __init__(
        self,
        reference: Flow,
        evidence: Evidence,
        config: OptimizationConfig,
        backend: Backend,
        source_file: Loaded | None,
    ) -> None:
        """`source_file` is None if the reference was made from that file by widening or quantising it."""
        self.source_file = source_file
        self.reference, self.evidence, self.config, self.target = reference, evidence, config, backend.target
        self.backend = replace(backend, slowest_reference=evidence.slowest)
        self.seeds = noise_seeds(reference.model)
        self._steady: dict[Sample, bool] = {}
        self._played: LRUCache[Hashable, Outputs] = LRUCache(_REMEMBERED_ROLLOUTS)
        self.selecting = selections.selecting_steps(reference, self.target.half)

    def on(self, backend: Backend) -> Judge:
        """A judge with the same evidence."""
        return (
            self
            if backend is self.backend
            else Judge(self.reference, self.evidence, self.config, backend, self.source_file)
        )

    def with_evidence(self, evidence: Evidence) -> Judge:
        return Judge(self.reference, evidence, self.config, self.backend, self.source_file)

    def open_for_measuring(self, model: ModelProto, instrument: Instrument) -> Runner:
        return self.backend.open_for_measuring(model, self.seeds, instrument)

    def compare_on_everything(self, candidate: ModelProto, but: Collection[Sample] = ()) -> Comparison:
        """On the samples, the rollouts and the probes."""
        samples = [sample for sample in self.evidence.everything if sample not in but]
        return self.without_unsteady_probes(self.compare(candidate, samples, shows_progress=True))

    def without_unsteady_probes(self, found: Comparison) -> Comparison:
        missed = (probe for probe in self.evidence.probes if probe in found.missed)
        return found.without_unsteady(frozenset(probe for probe in missed if not self._is_steady(probe)))

    def compare(
        self,
        candidate: ModelProto,
        samples: Sequence[Sample],
        give_up_above: float = math.inf,
        shows_progress: bool = False,
    ) -> Comparison:
        """It may stop at the first sample that scores above `give_up_above`."""
        try:
            runner = self.backend.open(candidate, self.seeds)
        except RunError as error:
            return Comparison(self.evidence, fault=f"The {self.target.half.label} model does not load: {error}.")

        done = itertools.count()
        feeds = (sample.feed.load() for sample in samples if sample.scenario is ONCE)
        may_run_ahead = give_up_above == math.inf or runner.is_in_segments
        answers = runner.run_each(feeds) if may_run_ahead else map(runner.run, feeds)

        def play(sample: Sample) -> Outputs:
            if shows_progress:
                advance("verify", next(done), len(samples))
            if sample.scenario is ONCE:
                return next(answers)
            if isinstance(sample.scenario, Decoding) and sample.scenario.first_states and runner.is_in_segments:
                return sample.scenario.play_together(runner.run_together, sample.feed.load())
            if not isinstance(sample.scenario, Recurrence):
                return sample.scenario.play(runner.run, sample.feed.load())
            key = (sha256(candidate.SerializeToString()).digest(), sample.feed, sample.scenario.steps)
            if key not in self._played:
                self._played[key] = sample.scenario.play(runner.run, sample.feed.load(), runner.run_steps)
            return self._played[key]

        with runner:
            found = replace(self.tally(play, samples, give_up_above), cpu_nodes=runner.cpu_nodes)
        if self.selecting and not self.config.strict and any(each.score > 1 for each in found.measurements):
            with suppress(RunError):  # The choices do not even fit the reference, so the failure stands.
                return self._with_rows_matched(candidate, samples, found, give_up_above) or found
        return found

    def tally(self, play: Callable[[Sample], Outputs], samples: Sequence[Sample], give_up_above: float) -> Comparison:
        """The comparison of whatever `play` runs. Nothing that a selection changed is excused."""
        tally = Tally(self.evidence, self.config)
        for sample in samples:
            try:
                tally.add(sample, sample.expected.load(), play(sample))
            except RunError as error:
                fault = f"The {self.target.half.label} model does not run on {sample.name}: {error}."
                return Comparison(self.evidence, fault=fault)
            if tally.score_so_far > give_up_above:
                break
        return tally.comparison()

    def _is_steady(self, probe: Sample) -> bool:
        """Whether the fp32 model gives nearly the same for nearly the same input. If not, no answer is right."""
        if probe not in self._steady:
            feed = probe.feed.load()
            self._steady[probe] = True
            if any(value.size for value in floats(*feed.values())):
                with suppress(RunError), self.backend.open_reference(self.reference.model) as runner:
                    self._steady[probe] = all(
                        self._change(probe, runner.run(stepwise.nudged(feed, size))) <= stepwise.UNSTEADY_GAIN * size
                        for size in stepwise.NUDGES
                    )
        return self._steady[probe]

    def _change(self, probe: Sample, outputs: Outputs) -> float:
        tally = Tally(self.evidence, self.config)
        tally.add(probe, probe.expected.load(), outputs)
        return max((found.relative_l2 for found in tally.comparison().by_sample[probe].values()), default=0.0)

    def _with_rows_matched(
        self, candidate: ModelProto, samples: Sequence[Sample], plain: Comparison, give_up_above: float
    ) -> Comparison | None:
        """The comparison with near ties in selections excused. None if the `plain` one stands.

        It does if the two models do not select alike, or if the worst sample fails without any near tie.
        """
        worst = next((each.sample for each in plain.exceeded()), None)
        flow, half = Flow(candidate), self.target.half
        counterparts = selections.counterparts(self.selecting, flow, half)
        theirs = [step.outputs[-1] for step in counterparts]
        if not theirs or (self.backend.is_simulated and selections.rounds_only_later(flow, counterparts, half)):
            return None
        tally, reached = Tally(self.evidence, self.config), self._outputs_after_selections
        tolerances = dict.fromkeys(self.selecting, tolerance_of(self.config))
        tolerances |= {step: self.evidence.limits[name] for step, name in reached.items()}
        force = partial(selections.take_choices_from_inputs, steps=self.selecting)
        with (
            self.backend.open(candidate, self.seeds, partial(selections.return_also, names=theirs)) as free,
            self.open_for_measuring(self.reference.model, force) as forced,
        ):

            def matcher(sample: Sample) -> selections.Matcher:
                """A near tie is measured by what the sample may be off."""
                own = {step: tolerance * sample.leeway for step, tolerance in tolerances.items()}
                return selections.Matcher(
                    free.run, theirs, forced.run, self.selecting, own, self.evidence.maker.masks_in
                )

            if worst and worst.scenario is ONCE and matcher(worst).selects_alike(worst.feed.load()):
                return None
            scales = self._selection_scales
            for sample in samples:
                excused = selections.nothing_excused()
                is_probe = sample.is_derived and sample.scenario is ONCE  # Its scores may be of quite another size.
                expected, actual = matcher(sample).play(
                    sample.scenario, sample.feed.load(), None if is_probe else scales, excused
                )
                tally.add(sample, {name: expected[name] for name in sample.expected.names}, actual)
                tally.add_selections(excused, reached, sample)
                if tally.score_so_far > give_up_above:
                    break
        return tally.comparison(free.cpu_nodes)

    @cached_property
    def _selection_scales(self) -> dict[Step, Scale]:
        """From the reference, on the samples proper, whichever of them a candidate is run on."""
        names = list(dict.fromkeys(filter(None, selections.operand_names(self.selecting))))
        with self.open_for_measuring(self.reference.model, partial(selections.return_also, names=names)) as runner:
            runs = [runner.run(sample.feed.load(), names) for sample in spread(self.evidence.samples, _POOLED)]
        return selections.pooled_scales(self.selecting, runs, self.evidence.maker.masks_in)

    @cached_property
    def _outputs_after_selections(self) -> dict[Step, str]:
        """For each selecting step, the output with the tightest tolerance that its choice reaches."""
        found = {}
        for step in self.selecting:
            later = self.reference.downstream([step.outputs[-1]], lambda *_: True)
            reached = {step.outputs[-1], *(name for each in later for name in each.outputs)}
            judged = [name for name, setting in self.evidence.tolerances.items() if isinstance(setting, float)]
            if outputs := [name for name in judged if name in reached]:
                found[step] = min(outputs, key=self.evidence.limits.__getitem__)
        return found
