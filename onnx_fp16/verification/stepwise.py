"""Chooses how to drive a model whose outputs come back as inputs, and runs the fp32 model in that way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from onnx_fp16.errors import RunError
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.interface.decoding import logits_of
from onnx_fp16.interface.roles import Role
from onnx_fp16.interface.states import State, find_states
from onnx_fp16.report import Dropped, Stepwise
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel, RunSteps, RunTogether, floats, has_nan
from onnx_fp16.samples.cost import Cost
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.scenario import Decoding, Recurrence
from onnx_fp16.verification.compare.error import relative_error
from onnx_fp16.verification.compare.measures import divergences, log_softmax

DECODED_TOKENS = 32

_WINDOW_ENDS = (16, 128, 1024, 2048, 3072, 4096)
_RECURRENCE_SECONDS = 12.0  # Nominal ones, for all steps together.
_FEWEST_STEPS_FOR_A_GUESS = 128
_MOST_FEEDS = 64  # That a recurrence goes through in its last steps. They are held in memory.
_SETTLED_AFTER = 1024  # If a nudge has stopped growing by this step, the model is not chaotic.
_NUDGE = 1e-5
NUDGES = (_NUDGE, 5e-4)
"""An output that consists of fp32's own rounding errors moves in steps, and may take none at the smaller nudge."""
UNSTEADY_GAIN = 1000
"""If the fp32 model amplifies a nudge to its input by more than this, no answer is right there."""
UNSTEADY = UNSTEADY_GAIN * _NUDGE
_CHAOTIC = 100  # An fp32 model that amplifies a nudge this much has no trajectory that a candidate could follow.


@dataclass(frozen=True)
class Rollout:
    """A run of many steps, with what the fp32 model gives for it."""

    scenario: Recurrence | Decoding
    feed: Feed
    expected: Outputs
    cut_short: str = ""
    """Why it has fewer steps than were planned, if it has."""

    @property
    def name(self) -> str:
        if isinstance(self.scenario, Decoding) and self.scenario.logits:
            return f"{self.scenario.steps} decoded tokens"
        (given, returned), *others = self.scenario.states.items()
        more = f" and {len(others)} more" if others else ""
        return f"{self.scenario.steps:,} steps with {returned!r} fed back to {given!r}{more}"


class Stepped(NamedTuple):
    """The fp32 model, as rollouts need it."""

    run: RunModel
    run_steps: RunSteps
    run_together: RunTogether | None
    """Only for a model that runs in segments."""
    cost: Callable[[Feed], Cost]


def find_rollouts(
    flow: Flow, interface: Interface, model: Stepped, samples: Sequence[tuple[OnDisk, OnDisk]]
) -> tuple[list[Rollout], list[Dropped]]:
    """The rollouts, and each that could not be made. Each sample is a feed and its outputs."""
    if len(interface.inputs) < 2 and not any(spec.role is Role.STATE for spec in interface.inputs):
        return [], []
    shapes = [feed.shapes | outputs.shapes for feed, outputs in samples]
    # The smallest sample is the quickest, and leaves a decoder the most positions.
    smallest = min(samples, key=lambda sample: sample[1].elements)
    feed, outputs = (stored.load() for stored in smallest)
    states = find_states(flow, interface, shapes, model.run, feed, outputs)
    certain = [state for state in states if state.is_certain]

    has_cache = any(state.grows for state in certain)
    affordable_steps = int(_RECURRENCE_SECONDS / model.cost(feed).seconds) if states and not has_cache else 0
    rollouts: list[Rollout] = []
    dropped: list[Dropped] = []

    def recurrence(chosen: list[State]) -> Rollout | None:
        alike = (stored.load() for stored, _ in samples if stored.shapes == smallest[0].shapes)
        return _recur(chosen, affordable_steps, model.run_steps, feed, outputs, list(islice(alike, _MOST_FEEDS)))

    def add(
        found: Rollout | None, state: State, why_not: str = "the fp32 model gives no steady result that way"
    ) -> None:
        if found:
            rollouts.append(found)
            dropped.extend([Dropped(f"the steps after {found.name}", found.cut_short)] if found.cut_short else [])
        else:
            dropped.append(Dropped(f"steps with {state.output!r} fed back to {state.input!r}", why_not))

    if certain:
        add(_decode(interface, certain, model, feed, outputs) if has_cache else recurrence(certain), certain[0])
    if len(states) > len(certain) and not has_cache:
        guess = next(state for state in states if not state.is_certain)
        if affordable_steps < _FEWEST_STEPS_FOR_A_GUESS:
            add(None, guess, "that pair is only a guess, and a step takes long")
        else:
            add(recurrence(states), guess)
    return rollouts, dropped


def _decode(interface: Interface, states: list[State], model: Stepped, feed: Feed, outputs: Outputs) -> Rollout | None:
    cache = {state.input: state.output for state in states}
    watched = [name for name, value in outputs.items() if isinstance(value, np.ndarray) and name not in cache.values()]
    decoding = Decoding(cache, watched, interface, logits_of(interface, cache, feed, outputs), DECODED_TOKENS)
    if model.run_together and decoding.logits and watched:
        forced = decoding.forced(outputs)
        with suppress(RunError):
            if not has_nan(expected := forced.play_together(model.run_together, feed)):
                return Rollout(forced, feed, expected)
    steps = []
    with suppress(RunError):  # The model may have fewer positions left.
        for step in decoding.each_step(model.run, feed):
            if has_nan(step):
                break
            steps.append(step)
    if len(steps) < 2 or not decoding.watched:
        return None
    tokens = [step[decoding.logits].argmax(-1)[:, None] for step in steps] if decoding.logits else []
    cut_short = "the fp32 model refuses them, or gives NaN" if len(steps) < DECODED_TOKENS else ""
    return Rollout(replace(decoding, steps=len(steps), tokens=tokens), feed, decoding.joined(steps), cut_short)


def _recur(
    states: list[State],
    steps: int,
    run_steps: RunSteps,
    feed: Feed,
    outputs: Outputs,
    alike: list[Feed],
) -> Rollout | None:
    """`alike` has the feeds of the same shapes as `feed`."""
    pairs = {state.input: state.output for state in states}
    results = [name for name, value in outputs.items() if isinstance(value, np.ndarray) and value.dtype.kind != "O"]
    internal = {state.output for state in states if state.is_internal}
    watched = [name for name in results if name not in internal] or results
    ends = [end for end in _WINDOW_ENDS if end <= steps] or [_WINDOW_ENDS[0]]
    other_feeds = [{name: value for name, value in each.items() if name not in pairs} for each in alike]
    recurrence = Recurrence(pairs, watched, ends, other_feeds)

    # A recurrence starts from zero, where a state has furthest to go. Some states, such as a variance, cannot.
    for start in (feed | {name: np.zeros_like(feed[name]) for name in pairs}, feed):
        with suppress(RunError):
            if steady := list(_steady_windows(recurrence, run_steps, start)):
                cut_short = "the fp32 model explodes or turns chaotic there" if len(steady) < len(ends) else ""
                return Rollout(recurrence.first_windows(len(steady)), start, recurrence.joined(steady), cut_short)
    return None


def nudged(feed: Feed, size: float = _NUDGE) -> Feed:
    moved = {name: value for name, value in feed.items() if isinstance(value, np.ndarray) and value.dtype.kind == "f"}
    return feed | {name: np.asarray(value * (1 + size), value.dtype) for name, value in moved.items()}


def _steady_windows(recurrence: Recurrence, run_steps: RunSteps, start: Feed) -> Iterator[Outputs]:
    """For as long as the fp32 model stays finite, does not explode, and is not chaotic."""
    first_peaks: dict[str, float] = {}

    def is_steady(name: str, window: np.ndarray, other: np.ndarray) -> bool:
        if window.dtype.kind != "f" or not window.size or window.shape != other.shape:
            return window.shape == other.shape
        peak = float(np.abs(window).max())
        first_peaks[name] = first_peaks.get(name) or peak
        has_exploded = not peak <= first_peaks[name] * _WINDOW_ENDS[-1]  # A running total grows far more slowly.
        return not has_exploded and relative_error(window, other) <= _CHAOTIC * _NUDGE

    others, last_error, has_settled = recurrence.each_window(run_steps, nudged(start)), 0.0, False
    for end, window in zip(recurrence.window_ends, recurrence.each_window(run_steps, start), strict=True):
        other = window if has_settled else next(others)
        if not all(is_steady(name, window[name], other[name]) for name in window):
            return
        error = max(
            (relative_error(window[name], other[name]) for name in window if window[name].dtype.kind == "f"), default=0
        )
        has_settled = end >= _SETTLED_AFTER and error <= max(last_error, _NUDGE)
        last_error = error
        yield window


def loudest_level(windows: object) -> float:
    """The root mean square of the largest window. Beside a signal that dies away, any error would be large."""
    finite = [window[np.isfinite(window)] for window in floats(windows)]
    return max((float(np.sqrt(np.mean(np.square(each, dtype=float)))) for each in finite if each.size), default=0.0)


def describe(scenario: Recurrence | Decoding, error: float, expected: Outputs, actual: Outputs) -> Stepwise:
    """What the report says of a rollout."""
    found = Stepwise(scenario.steps, dict(scenario.states), error)
    if not isinstance(scenario, Decoding) or not scenario.logits:
        return found
    ours, theirs = expected[scenario.logits], actual[scenario.logits]
    if np.shape(ours) != np.shape(theirs):
        return found
    with np.errstate(all="ignore"):
        ends_in_softmax = bool(ours.min() >= 0 and np.allclose(ours.sum(-1), 1, atol=1e-2))
        divergence = divergences(log_softmax(ours, ends_in_softmax), log_softmax(theirs, ends_in_softmax)).mean()
    agreement = np.mean(ours.argmax(-1) == theirs.argmax(-1))
    return replace(found, top1_agreement=float(agreement), kl_divergence=float(np.maximum(divergence, 0)))
