"""Feeds for decoders, taken from a few steps of greedy decoding in fp32."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_fp16.export.graph_file import GraphFile
from onnx_fp16.export.preprocessing import Feed

PAST, PRESENT, SWITCH = "past_key_values", "present", "use_cache_branch"
_GENERATED_TOKENS = 8


@dataclass(frozen=True)
class Steps:
    """Values for any of a model's decoder graphs, each of which takes the ones it needs."""

    first: list[Feed]
    """With an empty cache."""
    later: list[Feed]
    """With the cache of an earlier step."""


def is_decoder(graph: GraphFile) -> bool:
    return has_past(graph) or any(name.startswith(PRESENT) for name in graph.outputs) or reads_encoder(graph)


def has_past(graph: GraphFile) -> bool:
    return any(name.startswith(PAST) for name in graph.inputs)


def reads_encoder(graph: GraphFile) -> bool:
    return {"input_ids", "encoder_hidden_states"} <= set(graph.inputs)


def needs_filled_cache(graph: GraphFile) -> bool:
    """Whether it is the second of a pair of decoders, which cannot take the first step."""
    return "with_past" in graph.path.stem


def positions(mask: np.ndarray) -> np.ndarray:
    return np.maximum(mask.cumsum(axis=1) - 1, 0)


def as_past(outputs: Feed) -> Feed:
    return {PAST + name.removeprefix(PRESENT): v for name, v in outputs.items() if name.startswith(PRESENT)}


def continue_prompt(decoder: GraphFile, prompt: Feed) -> Steps:
    """The prompt, and its last token alone on the cache of the others."""
    ids = prompt["input_ids"]
    mask = prompt.get("attention_mask", np.ones_like(ids))
    return _steps(decoder, {}, ids, mask)


def answer(encoder: GraphFile, decoder: GraphFile, batch: Feed, start_token: int) -> Steps:
    """The start of the model's own answer to `batch`."""
    hidden = encoder.run(batch)["last_hidden_state"]
    mask = batch.get("attention_mask", np.ones(hidden.shape[:2], np.int64))
    context = {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
    ids = np.full((len(hidden), 1), start_token, np.int64)
    opening = first_step(decoder, context, ids, np.ones_like(ids))
    for _ in range(_GENERATED_TOKENS):
        logits = decoder.run(first_step(decoder, context, ids, np.ones_like(ids)))["logits"]
        ids = np.concatenate([ids, logits[:, -1:].argmax(axis=-1)], axis=1)
    steps = _steps(decoder, context, ids, np.ones_like(ids))
    return Steps([opening, *steps.first], steps.later)


def _steps(decoder: GraphFile, context: Feed, ids: np.ndarray, mask: np.ndarray) -> Steps:
    # Stepping to the last token, not past it, stays within the model's positions whatever the length.
    whole = first_step(decoder, context, ids, mask)
    if ids.shape[1] < 2:
        return Steps([whole], [])
    past = as_past(decoder.run(first_step(decoder, context, ids[:, :-1], mask[:, :-1])))
    last = {"input_ids": ids[:, -1:], "position_ids": whole["position_ids"][:, -1:], SWITCH: np.array([True])}
    return Steps([whole], [whole | last | past | {"cache_position": whole["cache_position"][-1:]}])


def first_step(decoder: GraphFile, context: Feed, ids: np.ndarray, mask: np.ndarray) -> Feed:
    """The values for `ids` on an empty cache. `context` is what comes from an encoder."""
    empty = {
        name: np.zeros([len(ids), *(d if isinstance(d, int) else 0 for d in decoder.shape(name)[1:])], np.float32)
        for name in decoder.inputs
        if name.startswith(PAST)
    }
    tokens = {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask)}
    return tokens | context | empty | {"cache_position": np.arange(ids.shape[1]), SWITCH: np.array([False])}
