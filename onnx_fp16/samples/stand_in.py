"""Random inputs of the right form, for a checkpoint that was saved without its preprocessor."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.runtime.feeds import Feed


def stand_in_batches(main_input: str, config: dict[str, Any], *, generates: bool) -> list[Feed]:
    """Batches like the built-in ones, sized from the model's `config.json`."""
    random = np.random.default_rng(0)
    if main_input == "input_ids" and "vocab_size" in config:
        limit = (config.get("max_position_embeddings") or config.get("n_positions") or 512) - 2
        sizes = ((1, 96), (3, 24), (4, 13))
        return [_tokens(random, config["vocab_size"], rows, min(n, limit), generates) for rows, n in sizes]
    shapes: list[tuple[int, ...]]
    if main_input == "pixel_values":
        size = np.broadcast_to(config.get("image_size", 224), 2).tolist()
        shapes = [(rows, config.get("num_channels", 3), *size) for rows in (3, 1)]
    elif main_input == "input_values":
        shapes = [(1, 48000), (3, 16000)]
    else:
        raise InputError(f"The model takes {main_input}, but has no preprocessor files. Save them beside it.")
    return [{main_input: random.standard_normal(shape, dtype=np.float32)} for shape in shapes]


def _tokens(random: np.random.Generator, vocabulary: int, rows: int, length: int, pad_left: bool) -> Feed:
    # Log-uniform, since frequent tokens have low ids and cause the largest activations.
    ids = np.exp(random.uniform(0, np.log(vocabulary), (rows, length))).astype(np.int64) - 1
    kept = length - np.arange(rows) * length // (2 * rows)
    mask = (np.arange(length) < kept[:, None]).astype(np.int64)
    return {
        "input_ids": ids,
        "attention_mask": mask[:, ::-1].copy() if pad_left else mask,
        "token_type_ids": np.zeros_like(ids),
    }
