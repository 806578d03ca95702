"""The `genai_config.json` with which onnxruntime-genai loads a decoder's folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from onnx_fp16.graph.io import PAST, PRESENT
from onnx_fp16.report.data import Serving
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.storage.folder import ModelFolder

_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
_USUAL_CONTEXT = 2048
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def write_genai_config(folder: ModelFolder, staging: Path, name: str, serving: Serving | None) -> None:
    """Nothing is written unless the graph `name` is a decoder of text alone, whose layers have caches of one shape."""
    graph = GraphFile(staging / name)
    cache = [each for each in graph.inputs if each not in _TOKEN_INPUTS]
    layers = len(cache) // 2
    expected = {f"{PAST}.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")}
    shapes = {(*graph.shape(each)[1:2], *graph.shape(each)[3:]) for each in cache}
    if "input_ids" not in graph.inputs or "logits" not in graph.outputs or set(cache) != expected or len(shapes) != 1:
        return
    ((key_heads, head_size),) = shapes
    settings, generation = folder.config.get("text_config") or folder.config, folder.read_json("generation_config.json")

    def stated(*keys: str) -> Any:
        return next((each[key] for each in (generation, settings) for key in keys if each.get(key) is not None), None)

    ends = stated("eos_token_id")
    context = stated("max_position_embeddings", "n_positions", "max_seq_len") or _USUAL_CONTEXT
    padding = stated("pad_token_id")
    options = [{"cuda": serving.provider_options}] if serving and serving.provider_options else []
    decoder = {
        "filename": name,
        "session_options": {"provider_options": options},
        "head_size": head_size,
        "hidden_size": stated("hidden_size", "n_embd", "d_model"),
        "num_attention_heads": stated("num_attention_heads", "n_head", "num_heads"),
        "num_key_value_heads": key_heads,
        "num_hidden_layers": layers,
        "inputs": {each: each for each in _TOKEN_INPUTS if each in graph.inputs}
        | {"past_key_names": f"{PAST}.%d.key", "past_value_names": f"{PAST}.%d.value"},
        "outputs": {
            "logits": "logits",
            "present_key_names": f"{PRESENT}.%d.key",
            "present_value_names": f"{PRESENT}.%d.value",
        },
    }
    model = {
        "type": "decoder",
        "vocab_size": stated("vocab_size"),
        "context_length": context,
        "bos_token_id": stated("bos_token_id"),
        "eos_token_id": ends,
        "pad_token_id": padding if padding is not None else ends[0] if isinstance(ends, list) else ends,
        "decoder": _without_nulls(decoder),
    }
    search = {key: generation.get(key) for key in _SEARCH} | {"max_length": context, "past_present_share_buffer": False}
    content = {"model": _without_nulls(model), "search": _without_nulls(search)}
    (staging / "genai_config.json").write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}
