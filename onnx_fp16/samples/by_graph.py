"""Makes the feeds of each graph of a folder out of a preprocessor's batches.

A decoder gets what the graphs before it compute, and the tokens that it chooses itself in a few greedy steps in fp32.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.graph.io import PAST, cache_pairs_by_name
from onnx_fp16.interface.decoding import decode, first_feed, next_feed
from onnx_fp16.progress import advance
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.builtin import MAIN_INPUTS
from onnx_fp16.samples.conversations import EMBEDDINGS, FEATURES, embedded, image_token
from onnx_fp16.samples.graph_file import GraphFile, describe
from onnx_fp16.samples.lazy_feeds import Feeds, LazyFeeds, Origin, TracedFeed
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.scratch import Scratch

_GENERATED_TOKENS = 8


def main_inputs(graphs: Sequence[GraphFile]) -> list[str]:
    """The inputs that the model's preprocessors fill, with text first. A decoder's tokens count only if it is alone."""
    encoders = [graph for graph in graphs if not graph.interface.is_decoder]
    for some in (encoders, graphs):
        found = [[name for name in MAIN_INPUTS if name in graph.inputs] for graph in some]
        if any(found):
            return sorted(dict.fromkeys(name for names in found for name in names), key=lambda n: n != "input_ids")
    return []


def has_encoder_and_decoder(graphs: Sequence[GraphFile]) -> bool:
    return any(graph.interface.reads_encoder for graph in graphs)


def takes_conversations(graphs: Sequence[GraphFile]) -> bool:
    return {FEATURES, EMBEDDINGS} <= {name for graph in graphs for name in graph.outputs}


def continues_text(graphs: Sequence[GraphFile]) -> bool:
    """Whether the model is a decoder alone, whose prompts are padded on the left."""
    return any(graph.interface.is_decoder for graph in graphs) and not has_encoder_and_decoder(graphs)


def feeds_by_graph(
    batches: Feeds, graphs: Sequence[GraphFile], folder: ModelFolder, scratch: Scratch, *, strict: bool = False
) -> dict[Path, Feeds]:
    """A batch is a preprocessor's, or a whole feed of some graph. If `strict`, one that fits no graph is an error."""
    found = {graph.path: LazyFeeds() for graph in graphs}
    for done, batch in enumerate(batches):
        advance("prepare samples", done, len(batches))
        origin = batch.origin if isinstance(batch, TracedFeed) else Origin(f"sample {done + 1}")
        fitting = [(graph, values) for graph, values in _offers(batch, graphs, folder) if graph.takes(values)]
        if strict and not fitting:
            taken = "; ".join(f"{g.path.name} takes {', '.join(g.inputs[:4])}" for g in graphs)
            raise InputError(f"A sample with {describe(batch)} fits no graph: {taken}.")
        for graph, values in fitting:
            found[graph.path].store(TracedFeed(graph.feed(values), origin), scratch)
    return dict(found)


def _offers(batch: Feed, graphs: Sequence[GraphFile], folder: ModelFolder) -> list[tuple[GraphFile, Feed]]:
    """Each graph with the values that it could take its inputs from."""
    decoders = [graph for graph in graphs if graph.interface.is_decoder]
    starters = [graph for graph in decoders if "with_past" not in graph.path.stem]  # That kind takes no first step.
    if any(name.startswith((PAST, "encoder_")) for name in batch):
        has_empty_cache = any(name.startswith(PAST) and not value.size for name, value in batch.items())
        return [(graph, batch) for graph in (starters if has_empty_cache else decoders)]

    offers = [(graph, first_feed(graph.interface, batch)) for graph in graphs if graph not in decoders]
    starter = max(starters, key=lambda graph: bool(graph.interface.past_inputs), default=None)
    prompts = _prompts(batch, starter, offers, folder) if starter else []
    if not starter or not prompts:
        return offers + [(graph, batch) for graph in decoders]
    offers += [(graph, first_feed(graph.interface, prompt)) for graph in starters for prompt in prompts]
    return offers + _last_steps(prompts[-1], starter, [graph for graph in decoders if graph.interface.past_inputs])


def _prompts(
    batch: Feed, decoder: GraphFile, encoders: list[tuple[GraphFile, Feed]], folder: ModelFolder
) -> list[Feed]:
    """What the decoder reads on an empty cache: the batch itself, or the start of its own answer to that."""
    parts = {name: graph.run for graph, values in encoders if graph.takes(values) for name in graph.outputs}
    if EMBEDDINGS in decoder.inputs and parts.keys() >= {FEATURES, EMBEDDINGS}:
        return [batch | {EMBEDDINGS: embedded(batch, image_token(folder), parts[FEATURES], parts[EMBEDDINGS])}]
    if "input_ids" not in decoder.inputs:
        return []
    if not decoder.interface.reads_encoder:
        return [batch] if np.ndim(batch.get("input_ids", 0)) == 2 else []
    for encoder, values in encoders:
        if "last_hidden_state" in encoder.outputs and encoder.takes(values):
            hidden = encoder.run(values)["last_hidden_state"]
            mask = values.get("attention_mask", np.ones(hidden.shape[:2], np.int64))
            start = {"input_ids": np.full((len(hidden), 1), start_token(folder), np.int64)}
            start |= {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
            # Not every graph takes a cache, so none is used.
            steps = decode(decoder.interface, {}, decoder.run, first_feed(decoder.interface, start), lambda _: None)
            longest, _ = next(islice(steps, _GENERATED_TOKENS, None))
            return [start, start | {"input_ids": longest["input_ids"]}]
    return []


def _last_steps(prompt: Feed, starter: GraphFile, steppers: list[GraphFile]) -> list[tuple[GraphFile, Feed]]:
    """The prompt's last token alone, on the cache of the others.

    Stepping to the last token, and not past it, stays within the model's positions whatever the length.
    """
    ids = prompt["input_ids"]
    if ids.shape[1] < 2 or not steppers:
        return []
    along_tokens = prompt.keys() & {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
    shorter = prompt | {name: prompt[name][..., :-1] for name in along_tokens}
    last = {EMBEDDINGS: prompt[EMBEDDINGS][:, -1:]} if EMBEDDINGS in prompt else {}
    shorter |= {name: prompt[name][:, :-1] for name in last}
    outputs = starter.run(first_feed(starter.interface, shorter))
    steps = []
    for graph in steppers:
        cache = graph.interface.cache | cache_pairs_by_name(graph.inputs, outputs)
        if set(cache.values()) <= outputs.keys():
            feed = first_feed(graph.interface, shorter)
            steps.append((graph, next_feed(graph.interface, cache, feed, outputs, ids[:, -1:]) | last))
    return steps


def start_token(folder: ModelFolder) -> int:
    configs = (folder.read_json("generation_config.json"), folder.config, folder.config.get("decoder") or {})
    stated = (config.get(key) for key in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((token for token in stated if isinstance(token, int)), 0)
