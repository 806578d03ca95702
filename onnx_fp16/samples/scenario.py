"""How a model is driven on a sample: once, or step by step with its own cache.

A decoder reads a prompt with an empty key-value cache, and from then on reads one token at a time, together
with the cache that its last step returned. This module alone knows how one step's outputs become the next step's
feed. It uses optimum's names for a decoder's inputs and outputs, which every exporter has taken over.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_fp16.graph.interface import cache_pairs
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel

PAST, PRESENT = "past_key_values", "present"
SWITCH = "use_cache_branch"
"""The input that chooses a branch of a merged decoder."""


@dataclass(frozen=True)
class Scenario:
    steps: int = 1

    def play(self, run: RunModel, feed: Feed) -> Iterator[tuple[Feed, Outputs]]:
        """Each step's feed and outputs, starting from `feed`."""
        outputs = run(feed)
        yield feed, outputs
        for _ in range(self.steps - 1):
            feed = next_feed(feed, outputs)
            outputs = run(feed)
            yield feed, outputs

    def outputs(self, run: RunModel, feed: Feed) -> Outputs:
        """What two models are compared on."""
        *_, (_, outputs) = self.play(run, feed)
        return outputs


ONCE = Scenario()


def next_feed(feed: Feed, outputs: Outputs) -> Feed:
    """The feed for the next token, which is chosen greedily."""
    following = dict(feed)
    for past, present in cache_pairs(feed, outputs).items():
        if outputs[present].size:  # A merged decoder returns the encoder's cache only once.
            following[past] = outputs[present]
    prefix = "decoder_" if "decoder_input_ids" in feed else ""
    ids, mask = f"{prefix}input_ids", f"{prefix}attention_mask"
    if ids in feed:
        following[ids] = _next_tokens(feed[ids], outputs)
    if mask in feed:
        following[mask] = np.concatenate([feed[mask], np.ones_like(feed[mask][:, :1])], axis=1)
    for name in ("position_ids", "cache_position"):
        if name in feed:
            following[name] = feed[name][..., -1:] + 1
    if SWITCH in feed:
        following[SWITCH] = np.ones_like(feed[SWITCH])
    return following


def _next_tokens(ids: np.ndarray, outputs: Outputs) -> np.ndarray:
    """The likeliest token of each row. Without logits, the last token again."""
    logits = outputs.get("logits")
    if logits is None or logits.ndim != 3:
        return ids[:, -1:]
    return logits[:, -1:].argmax(-1).astype(ids.dtype)


def positions(mask: np.ndarray) -> np.ndarray:
    """Each token's position in its row, where padding takes up none."""
    return np.maximum(mask.cumsum(axis=1) - 1, 0)


def as_past(outputs: Outputs) -> Feed:
    """The cache that a step returned, under the names that the next step takes it by."""
    return {PAST + name.removeprefix(PRESENT): value for name, value in outputs.items() if name.startswith(PRESENT)}


@dataclass(frozen=True)
class Decoder:
    """Makes a decoder's feeds from tokens. They hold all that any form of decoder takes, so pick from them."""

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
            ids = np.concatenate([ids, _next_tokens(ids, outputs)], axis=1)
        return ids
