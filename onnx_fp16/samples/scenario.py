"""How a model is driven on a sample: once, or step by step with its own state.

A scenario is played in the same way on the reference and on a candidate. Each runs on its own state, so that rounding
builds up as it will in use, and all else that they are fed is the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice, pairwise

import numpy as np

from onnx_fp16.interface import Interface
from onnx_fp16.interface.decoding import decode, newest
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel, RunSteps, RunTogether, Steps, one_at_a_time

_RECORDED_IN_A_WINDOW = 32


@dataclass(frozen=True)
class Scenario:
    """The plain one: the model runs once."""

    def play(self, run: RunModel, feed: Feed, run_steps: RunSteps | None = None) -> Outputs:
        """What two models are compared on. `run_steps` is a quicker way to run the same model many times."""
        return run(feed)


ONCE = Scenario()


@dataclass(frozen=True)
class Recurrence(Scenario):
    """A model with states of a fixed size, such as a recurrent network or a running average.

    Its other inputs are held still for most of the steps, since a slow state stalls soonest on a steady input.
    In the last quarter they change with every step.
    """

    states: Mapping[str, str]
    """For each input, the output that is fed back to it."""
    watched: Sequence[str]
    """The outputs to compare."""
    window_ends: Sequence[int]
    """The steps are compared in windows, so that a late error is not averaged away. The last end is their number."""
    other_feeds: Sequence[Feed] = ()
    """The inputs for the last quarter, without the states."""

    @property
    def steps(self) -> int:
        return self.window_ends[-1]

    def play(self, run: RunModel, feed: Feed, run_steps: RunSteps | None = None) -> Outputs:
        """For each watched output, a list with a flat array for each window, of steps from all over it."""
        return self.joined(list(self.each_window(run_steps or partial(one_at_a_time, run), feed)))

    def each_window(self, run_steps: RunSteps, feed: Feed) -> Iterator[Outputs]:
        for start, end in pairwise([0, *self.window_ends]):
            stride = max((end - start) // _RECORDED_IN_A_WINDOW, 1) | 1  # Odd, so that it meets all of a short cycle.
            changes = [self._change_at(step) for step in range(start, end)]
            wanted = [(end - 1 - step) % stride == 0 for step in range(start, end)]
            feed, recorded = run_steps(feed, Steps(dict(self.states), changes, wanted))
            yield {name: np.concatenate([np.ravel(outputs[name]) for outputs in recorded]) for name in self.watched}

    def joined(self, windows: list[Outputs]) -> Outputs:
        return {name: [window[name] for window in windows] for name in self.watched}

    def first_windows(self, count: int) -> Recurrence:
        """The inputs change only in the last window, so fewer windows give just what they give in the whole run."""
        return (
            self if count == len(self.window_ends) else Recurrence(self.states, self.watched, self.window_ends[:count])
        )

    def _change_at(self, step: int) -> Feed | None:
        is_late = step >= self.steps * 3 // 4
        return self.other_feeds[step % len(self.other_feeds)] if is_late and self.other_feeds else None


@dataclass(frozen=True)
class Decoding(Scenario):
    """A decoder, which reads a prompt, and then one token at a time with the cache that its last step returned."""

    states: Mapping[str, str]
    watched: Sequence[str]
    interface: Interface
    logits: str | None
    steps: int
    tokens: Sequence[np.ndarray] = ()
    """Those to feed after each step. Where there are none, the model's likeliest are taken."""
    first_states: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the states that the first step returns. With these, the feeds of all steps are known beforehand."""

    def play(self, run: RunModel, feed: Feed, run_steps: RunSteps | None = None) -> Outputs:
        """Each watched output, with its value for the newest token of each step along axis 1."""
        return self.joined(list(self.each_step(run, feed)))

    def forced(self, first: Outputs) -> Decoding:
        """With tokens that are known beforehand: the first step's choice at each place of its prompt, in turn."""
        assert self.logits
        choices = first[self.logits].argmax(-1).reshape(len(first[self.logits]), -1)
        if choices.shape[1] == 1:
            choices = np.sort(first[self.logits].reshape(len(choices), -1).argsort(-1)[:, -self.steps :])
        tokens = [choices[:, [step % choices.shape[1]]] for step in range(self.steps)]
        return replace(self, tokens=tokens, first_states={name: first[name].shape for name in self.states.values()})

    def play_together(self, run_together: RunTogether, feed: Feed) -> Outputs:
        """What `play` gives."""
        results = run_together(self.feeds(feed), self.states, list(self.watched))
        return self.joined([{name: np.array(newest(each[name])) for name in self.watched} for each in results])

    def feeds(self, feed: Feed) -> list[Feed]:
        """Those of all steps, found without running the model. After the first, their states are zeros."""
        growing = {
            returned: [axis for axis, size in enumerate(self.first_states[returned]) if size > feed[given].shape[axis]]
            for given, returned in self.states.items()
        }

        numbers, tokens = count(), iter(self.tokens)

        def shapes_alone(_: Feed) -> Outputs:
            step = next(numbers)
            shapes = {
                name: [size + step * (axis in growing[name]) for axis, size in enumerate(shape)]
                for name, shape in self.first_states.items()
            }
            return {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}

        steps = decode(self.interface, self.states, shapes_alone, feed, lambda _: next(tokens))
        return [own for own, _ in islice(steps, self.steps)]

    def each_step(self, run: RunModel, feed: Feed) -> Iterator[Outputs]:
        tokens = iter(self.tokens)
        for _, outputs in islice(
            decode(self.interface, self.states, run, feed, lambda _: next(tokens, None)), self.steps
        ):
            # A copy, so that the rest of a prompt's logits is freed.
            yield {name: np.array(newest(outputs[name])) for name in self.watched}

    def joined(self, steps: list[Outputs]) -> Outputs:
        result: Outputs = {}
        for name in self.watched:
            parts = [outputs[name] for outputs in steps]
            have_one_shape = len({part.shape for part in parts}) == 1 and parts[0].ndim > 0
            result[name] = np.stack(parts, axis=1) if have_one_shape else parts
        return result
