"""Deals batches out to a folder's graphs. A decoder gets what the graphs before it compute."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.progress import advance
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples import decoders
from onnx_fp16.samples.builtin import MAIN_INPUTS
from onnx_fp16.samples.graph_file import GraphFile, describe
from onnx_fp16.samples.scenario import PAST, positions
from onnx_fp16.storage.folder import ModelFolder


def main_inputs(graphs: Sequence[GraphFile]) -> list[str]:
    """The inputs that the model's preprocessors fill, with text first. A decoder's tokens count only if it is alone."""
    encoders = [graph for graph in graphs if not decoders.is_decoder(graph)]
    for some in (encoders, graphs):
        found = [[name for name in MAIN_INPUTS if name in graph.inputs] for graph in some]
        if any(found):
            return sorted(dict.fromkeys(name for names in found for name in names), key=lambda n: n != "input_ids")
    return []


def continues_text(graphs: Sequence[GraphFile]) -> bool:
    """Whether the model is a decoder alone, whose prompts are padded on the left."""
    return any(map(decoders.is_decoder, graphs)) and not any(map(decoders.reads_encoder, graphs))


def deal(
    batches: Sequence[Feed], graphs: Sequence[GraphFile], folder: ModelFolder, *, strict: bool = False
) -> dict[Path, list[Feed]]:
    """Each graph's feeds. If `strict`, a batch that fits no graph is an error."""
    dealt: dict[Path, list[Feed]] = {graph.path: [] for graph in graphs}
    with ExitStack() as sessions:
        for graph in graphs:
            sessions.callback(graph.close)
        for done, batch in enumerate(batches):
            advance("prepare samples", done, len(batches))
            feeds = _feeds_from(batch, graphs, folder)
            if strict and not any(feeds.values()):
                taken = "; ".join(f"{g.path.name} takes {', '.join(g.inputs[:4])}" for g in graphs)
                raise InputError(f"A sample with {describe(batch)} fits no graph: {taken}.")
            for path, some in feeds.items():
                dealt[path] += some
    return dealt


def whole_feed(graph: GraphFile, batch: Feed) -> Feed:
    """A preprocessor's batch as the feed of one graph, with an empty cache if it is a decoder. Runs nothing."""
    values = with_defaults(batch)
    if decoders.is_decoder(graph) and "input_ids" in values:
        values = decoders.prompter_of(graph).first_feed(values["input_ids"], values["attention_mask"]) | values
    return graph.feed(values)


def _feeds_from(batch: Feed, graphs: Sequence[GraphFile], folder: ModelFolder) -> dict[Path, list[Feed]]:
    """Each graph's feeds for one batch of a preprocessor's, or for one whole feed of some graph."""
    is_decoder_feed = any(name.startswith((PAST, "encoder_")) for name in batch)
    decoded = None
    if not is_decoder_feed:
        batch = with_defaults(batch)
        decoded = _decode(batch, graphs, folder)

    def values_for(graph: GraphFile) -> list[Feed]:
        if not decoders.is_decoder(graph):
            return [] if is_decoder_feed else [batch]
        if decoded is None:
            has_empty_cache = any(name.startswith(PAST) and not value.size for name, value in batch.items())
            return [] if has_empty_cache and decoders.needs_filled_cache(graph) else [batch]
        values = []
        if not decoders.needs_filled_cache(graph):
            values += decoded.first
        if decoders.has_past(graph):
            values += decoded.later
        return values

    return {graph.path: [graph.feed(values) for values in values_for(graph) if graph.takes(values)] for graph in graphs}


def with_defaults(batch: Feed) -> Feed:
    if "input_ids" not in batch or batch["input_ids"].ndim != 2:
        return batch
    ids = batch["input_ids"]
    mask = batch.get("attention_mask", np.ones_like(ids))
    return {
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(ids),
        "position_ids": positions(mask),
        **batch,
    }


def _decode(batch: Feed, graphs: Sequence[GraphFile], folder: ModelFolder) -> decoders.DecoderFeeds | None:
    starters = [g for g in graphs if decoders.is_decoder(g) and not decoders.needs_filled_cache(g)]
    # A merged decoder's feeds hold all that a plain one takes, but not the other way round.
    decoder = max(starters, key=decoders.has_past, default=None)
    if decoder is None or "input_ids" not in decoder.inputs:
        return None
    if not decoders.reads_encoder(decoder):
        is_prompt = "input_ids" in batch and batch["input_ids"].ndim == 2
        return decoders.continue_prompt(decoder, batch) if is_prompt else None
    encoders = (g for g in graphs if not decoders.is_decoder(g) and "last_hidden_state" in g.outputs)
    encoder = next((graph for graph in encoders if graph.takes(batch)), None)
    return decoders.answer(encoder, decoder, batch, start_token(folder)) if encoder else None


def start_token(folder: ModelFolder) -> int:
    configs = (folder.read_json("generation_config.json"), folder.config, folder.config.get("decoder") or {})
    stated = (config.get(key) for key in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((token for token in stated if isinstance(token, int)), 0)
