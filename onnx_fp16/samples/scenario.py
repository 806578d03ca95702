"""How a model is driven on a sample: once, or step by step with its own state.

This module alone knows how one step's outputs become the next step's feed. A scenario is played in the same way on
the reference and on a candidate. Each runs on its own state, so that rounding builds up as it will in use, and
all else that they are fed is the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel
from onnx_fp16.samples.synthetic.roles import Input, Role

# optimum's names, which every exporter of decoders has taken over.
PAST, PRESENT = "past_key_values", "present"
SWITCH = "use_cache_branch"
"""The input that chooses a branch of a merged decoder."""

_RECORDED_IN_A_WINDOW = 32


@dataclass(frozen=True)
class Scenario:
    """The plain one: the model runs once."""

    def play(self, run: RunModel, feed: Feed) -> Outputs:
        """What two models are compared on."""
        return run(feed)


ONCE = Scenario()


@dataclass(frozen=True)
class Stream(Scenario):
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

    def play(self, run: RunModel, feed: Feed) -> Outputs:
        """For each watched output, a list with a flat array for each window, of steps from all over it."""
        windows: Outputs = defaultdict(list)
        start = 0
        for end in self.window_ends:
            stride = max((end - start) // _RECORDED_IN_A_WINDOW, 1) | 1  # Odd, so that it meets all of a short cycle.
            recorded: list[Outputs] = []
            for step in range(start, end):
                if self.other_feeds and step >= self.steps * 3 // 4:
                    feed = feed | self.other_feeds[step % len(self.other_feeds)]
                outputs = run(feed)
                feed = feed | {given: outputs[returned] for given, returned in self.states.items()}
                if (end - 1 - step) % stride == 0:
                    recorded.append(outputs)
            for name in self.watched:
                windows[name].append(np.concatenate([np.ravel(outputs[name]) for outputs in recorded]))
            start = end
        return dict(windows)


@dataclass(frozen=True)
class Decoding(Scenario):
    """A decoder, which reads a prompt, and then one token at a time with the cache that its last step returned."""

    states: Mapping[str, str]
    watched: Sequence[str]
    ids: str | None
    """The input that takes the tokens. Without one, the last position of the prompt is read again."""
    logits: str | None
    masks: Sequence[str]
    """Inputs that cover the past too, and so grow."""
    positions: Sequence[str]
    """Inputs that count on."""
    per_token: Sequence[str]
    """Other inputs with a value for each new token."""
    steps: int = 2
    tokens: Sequence[np.ndarray] = ()
    """Those to feed after each step. Where there are none, the model's likeliest are taken."""

    def play(self, run: RunModel, feed: Feed) -> Outputs:
        """Each watched output, with its value for the newest token of each step along axis 1."""
        return self.joined(list(self.each_step(run, feed)))

    def each_step(self, run: RunModel, feed: Feed) -> Iterator[Outputs]:
        for step in range(self.steps):
            outputs = run(feed)
            # A copy, so that the rest of a prompt's logits is freed.
            yield {name: np.array(_newest(outputs[name])) for name in self.watched}
            feed = self.next_feed(feed, outputs, self.tokens[step] if step < len(self.tokens) else None)

    def joined(self, steps: list[Outputs]) -> Outputs:
        result: Outputs = {}
        for name in self.watched:
            parts = [outputs[name] for outputs in steps]
            have_one_shape = len({part.shape for part in parts}) == 1 and parts[0].ndim > 0
            result[name] = np.stack(parts, axis=1) if have_one_shape else parts
        return result

    def next_feed(self, feed: Feed, outputs: Outputs, tokens: np.ndarray | None = None) -> Feed:
        following = dict(feed)
        for past, present in self.states.items():
            if outputs[present].size:  # A merged decoder returns the encoder's cache only once.
                following[past] = outputs[present]
        for name in self.per_token:
            following[name] = feed[name][:, -1:]
        if self.ids:
            if tokens is None:
                tokens = _newest(outputs[self.logits]).argmax(-1) if self.logits else feed[self.ids][:, -1]
            following[self.ids] = tokens.reshape(-1, 1).astype(feed[self.ids].dtype)
        for name in self.masks:
            following[name] = np.concatenate([feed[name], np.ones_like(feed[name][:, :1])], axis=1)
        for name in self.positions:
            following[name] = feed[name][..., -1:] + 1
        if SWITCH in feed:
            following[SWITCH] = np.ones_like(feed[SWITCH])
        return following


def decoding_of(inputs: Sequence[Input], states: Mapping[str, str], feed: Feed, outputs: Outputs) -> Decoding:
    """Work out what each input of a decoder is for, from one step's feed and outputs."""
    others = [spec for spec in inputs if spec.name not in states and np.ndim(feed.get(spec.name, 0)) > 0]
    if "decoder_input_ids" in feed:  # The encoder is in the same graph, and its inputs stay as they are.
        others = [spec for spec in others if spec.name.startswith(("decoder_", "cache_"))]
    others = [spec for spec in others if "encoder" not in spec.name and spec.name != SWITCH]
    token_inputs = [spec for spec in others if spec.role is Role.IDS and len(spec.shape) == 2]
    ids = max(token_inputs, key=lambda spec: spec.rows, default=None)

    watched = [name for name, value in outputs.items() if isinstance(value, np.ndarray) and name not in states.values()]
    scores = [name for name in watched if outputs[name].dtype.kind == "f" and outputs[name].ndim in (2, 3)]
    logits = next((name for name in scores if ids and _spans_vocabulary(outputs[name], ids, name)), None)

    past, total = _cache_lengths(states, feed, outputs)
    new = feed[ids.name].shape[1] if ids else total - past
    masks, counters, per_token = [], [], []
    for spec in others:
        values = feed[spec.name]
        is_flags = values.ndim == 2 and values.shape[1] == total and not spec.rows and np.isin(values, (0, 1)).all()
        counts_on = values.dtype.kind == "i" and values.shape[-1] == new and values.max(initial=-1) == total - 1
        if spec is ids:
            continue
        if spec.role is Role.POSITIONS or (counts_on and not is_flags):
            counters.append(spec.name)
        elif (spec.role is Role.MASK and values.ndim == 2) or is_flags:
            masks.append(spec.name)
        elif values.ndim > 1 and values.shape[1] == new and not isinstance(spec.shape[1], int):
            per_token.append(spec.name)
    return Decoding(states, watched, ids.name if ids else None, logits, masks, counters, per_token)


def _spans_vocabulary(scores: np.ndarray, ids: Input, name: str) -> bool:
    """Embedding tables are often padded a little beyond the vocabulary."""
    return name == "logits" or 0.9 * ids.rows <= scores.shape[-1] <= ids.rows


def _cache_lengths(states: Mapping[str, str], feed: Feed, outputs: Outputs) -> tuple[int, int]:
    """How many positions the cache has before and after the step."""
    for past, present in states.items():
        for before, after in zip(feed[past].shape, outputs[present].shape, strict=False):
            if before < after:
                return before, after
    return 0, 0


def _newest(values: np.ndarray) -> np.ndarray:
    """What an output of [batch, tokens, width] holds for the last token. Any other is taken whole."""
    return values[:, -1] if values.ndim == 3 else values


def positions(mask: np.ndarray) -> np.ndarray:
    """Each token's position in its row, where padding takes up none."""
    return np.maximum(mask.cumsum(axis=1) - 1, 0)


def as_past(outputs: Outputs) -> Feed:
    """The cache that a step returned, under the names that the next step takes it by."""
    return {PAST + name.removeprefix(PRESENT): value for name, value in outputs.items() if name.startswith(PRESENT)}


@dataclass(frozen=True)
class Prompter:
    """Makes the feeds that a decoder starts from, out of tokens.

    They hold all that any form of decoder takes, so pick from them.
    """

    run: RunModel
    cache_shapes: Mapping[str, Sequence[int | str]]
    """As the graph declares its `past` inputs."""
    context: Feed = field(default_factory=dict)
    """What comes from an encoder."""

    def first_feed(self, ids: np.ndarray, mask: np.ndarray) -> Feed:
        """All the tokens at once, on an empty cache."""
        feed = {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask), **self.context}
        for name, (_, *sizes) in self.cache_shapes.items():
            feed[name] = np.zeros([len(ids), *(size if isinstance(size, int) else 0 for size in sizes)], np.float32)
        return feed | {"cache_position": np.arange(ids.shape[1]), SWITCH: np.array([False])}

    def last_token_feed(self, ids: np.ndarray, mask: np.ndarray) -> Feed:
        """The last token alone, on the cache of the others.

        Stepping to the last token, and not past it, stays within the model's positions whatever the length.
        """
        feed = self.first_feed(ids, mask) | as_past(self.run(self.first_feed(ids[:, :-1], mask[:, :-1])))
        for name in ("input_ids", "position_ids", "cache_position"):
            feed[name] = feed[name][..., -1:]
        return feed | {SWITCH: np.array([True])}

    def generate(self, ids: np.ndarray, count: int) -> np.ndarray:
        """The tokens, and `count` more that are chosen greedily. It needs no cache, which not every graph takes."""
        for _ in range(count):
            outputs = self.run(self.first_feed(ids, np.ones_like(ids)))
            ids = np.concatenate([ids, outputs["logits"][:, -1:].argmax(-1)], axis=1)
        return ids
