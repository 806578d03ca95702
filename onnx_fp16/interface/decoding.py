"""Steps a decoder. This module alone knows how one step's feed and outputs become the next step's feed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from onnx_fp16.graph.io import SWITCH, has_word, words
from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel

Cache = Mapping[str, str]
"""For each input, the output that is fed back to it. Without any, the decoder reads all tokens again in each step."""


def decode(
    interface: Interface, cache: Cache, run: RunModel, feed: Feed, choose: Callable[[Outputs], np.ndarray | None]
) -> Iterator[tuple[Feed, Outputs]]:
    """Each step's feed and outputs, for as long as the caller asks. `choose` gives the `tokens` of `next_feed`."""
    while True:
        outputs = run(feed)
        yield feed, outputs
        feed = next_feed(interface, cache, feed, outputs, choose(outputs))


def first_feed(interface: Interface, batch: Feed) -> Feed:
    """A tokenizer's batch with all else that a model may need to read it: a mask, positions and an empty cache."""
    ids = batch.get("input_ids")
    if ids is None or ids.ndim != 2:
        return batch
    mask = batch.get("attention_mask", np.ones_like(ids))
    feed = {"attention_mask": mask, "token_type_ids": np.zeros_like(ids), "position_ids": positions(mask)}
    feed |= {"cache_position": np.arange(ids.shape[1]), SWITCH: np.array([False])}
    for spec in interface.past_inputs:
        feed[spec.name] = np.zeros([len(ids), *(n if isinstance(n, int) else 0 for n in spec.shape[1:])], np.float32)
    return feed | batch


def next_feed(
    interface: Interface, cache: Cache, feed: Feed, outputs: Outputs, tokens: np.ndarray | None = None
) -> Feed:
    """`tokens` has a row of new ids for each sequence. By default it holds the one that the model finds likeliest."""
    stepped, ids = _stepped_inputs(interface, cache, feed)
    past, total = _cache_lengths(cache, feed, outputs)
    new = feed[ids.name].shape[1] if ids else total - past
    if ids and tokens is None:
        logits = logits_of(interface, cache, feed, outputs)
        tokens = newest(outputs[logits]).argmax(-1)[:, None] if logits else feed[ids.name][:, -1:]
    count = 1 if tokens is None else tokens.shape[1]

    following = dict(feed)
    for spec in stepped:
        values = feed[spec.name]
        is_flags = values.ndim == 2 and values.shape[1] == total and not spec.rows and np.isin(values, (0, 1)).all()
        counts_on = values.dtype.kind == "i" and values.shape[-1] == new and values.max(initial=-1) == total - 1
        role = spec.role
        if not spec.is_declared and role is not Role.POSITIONS:  # Where the role is in doubt, the values tell it.
            role = Role.MASK if is_flags else Role.POSITIONS if counts_on else role
        if spec is ids and tokens is not None:
            added, axis = tokens, 1
        elif role is Role.POSITIONS:
            added, axis = values[..., -1:] + np.arange(1, count + 1), -1
        elif role is Role.MASK and values.ndim == 2:
            added, axis = np.ones((len(values), count)), 1
        elif values.ndim > 1 and values.shape[1] == new and spec.is_dynamic(1):
            added, axis = values[:, -1:].repeat(count, 1), 1
        else:
            continue
        covers_the_past = not cache or (role is Role.MASK and values.ndim == 2 and spec is not ids)
        following[spec.name] = (np.concatenate([values, added], axis) if covers_the_past else added).astype(
            values.dtype
        )
    # A merged decoder returns the encoder's cache only once.
    following |= {given: outputs[returned] for given, returned in cache.items() if outputs[returned].size}
    if SWITCH in feed and cache:
        following[SWITCH] = np.ones_like(feed[SWITCH])
    return following


def logits_of(interface: Interface, cache: Cache, feed: Feed, outputs: Outputs) -> str | None:
    """The output that scores the next token. Embedding tables are often padded a little beyond the vocabulary."""
    _, ids = _stepped_inputs(interface, cache, feed)
    for name, value in outputs.items():
        is_scores = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim in (2, 3)
        if not ids or not is_scores or name in cache.values():
            continue
        if name == "logits" or 0.9 * ids.rows <= value.shape[-1] <= ids.rows:
            return name
    return None


def newest(values: np.ndarray) -> np.ndarray:
    """What an output of [batch, tokens, width] holds for the last token. Any other is taken whole."""
    return values[:, -1] if values.ndim == 3 else values


def positions(mask: np.ndarray) -> np.ndarray:
    """Each token's position in its row, where padding takes up none."""
    return np.maximum(mask.cumsum(axis=1) - 1, 0)


def _stepped_inputs(interface: Interface, cache: Cache, feed: Feed) -> tuple[list[Input], Input | None]:
    """The inputs that may change from step to step, the cache apart, and the one of them that takes the tokens."""
    constant = {*cache, SWITCH, *(spec.name for spec in interface.past_inputs)}
    specs = [spec for spec in interface.inputs if spec.name not in constant and np.ndim(feed.get(spec.name, 0))]
    if "decoder_input_ids" in feed:  # The encoder is in the same graph, and its inputs stay as they are.
        specs = [spec for spec in specs if words(spec.name)[:1] in (["decoder"], ["cache"])]
    specs = [spec for spec in specs if not has_word(spec.name, "encoder")]
    token_inputs = [spec for spec in specs if spec.role is Role.IDS and len(spec.shape) == 2]
    return specs, max(token_inputs, key=lambda spec: spec.rows, default=None)


def _cache_lengths(cache: Cache, feed: Feed, outputs: Outputs) -> tuple[int, int]:
    """How many positions the cache has before and after the step."""
    for given, returned in cache.items():
        for before, after in zip(np.shape(feed.get(given, 0)), outputs[returned].shape, strict=False):
            if before < after:
                return before, after
    return 0, 0
