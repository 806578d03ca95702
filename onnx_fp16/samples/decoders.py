"""Which of a folder's graphs are decoders, and their feeds, taken from a few steps of greedy decoding in fp32."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.samples.scenario import PAST, PRESENT, Prompter

_GENERATED_TOKENS = 8


@dataclass(frozen=True)
class DecoderFeeds:
    """Values for any of a model's decoder graphs, each of which takes the ones that it needs."""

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


def prompter_of(graph: GraphFile, context: Feed | None = None) -> Prompter:
    cache_shapes = {name: graph.shape(name) for name in graph.inputs if name.startswith(PAST)}
    return Prompter(graph.run, cache_shapes, context or {})


def continue_prompt(graph: GraphFile, prompt: Feed) -> DecoderFeeds:
    """The prompt, and its last token alone on the cache of the others."""
    ids = prompt["input_ids"]
    return _feeds(prompter_of(graph), ids, prompt.get("attention_mask", np.ones_like(ids)))


def answer(encoder: GraphFile, graph: GraphFile, batch: Feed, start_token: int) -> DecoderFeeds:
    """The start of the model's own answer to `batch`."""
    hidden = encoder.run(batch)["last_hidden_state"]
    mask = batch.get("attention_mask", np.ones(hidden.shape[:2], np.int64))
    prompter = prompter_of(graph, {"encoder_hidden_states": hidden, "encoder_attention_mask": mask})
    start = np.full((len(hidden), 1), start_token, np.int64)
    ids = prompter.generate(start, _GENERATED_TOKENS)
    feeds = _feeds(prompter, ids, np.ones_like(ids))
    return DecoderFeeds([prompter.first_feed(start, np.ones_like(start)), *feeds.first], feeds.later)


def _feeds(prompter: Prompter, ids: np.ndarray, mask: np.ndarray) -> DecoderFeeds:
    later = [prompter.last_token_feed(ids, mask)] if ids.shape[1] > 1 else []
    return DecoderFeeds([prompter.first_feed(ids, mask)], later)
