"""Random inputs of the right form, for a checkpoint that was saved without its preprocessor."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.synthetic import signals

# The parts of a nested config in which a setting for each kind of input is looked for first.
_PARTS = {
    "input_ids": ("text_config", "encoder"),
    "pixel_values": ("vision_config", "encoder", "backbone_config"),
    "input_values": ("audio_config", "encoder"),
    "input_features": ("audio_config", "encoder"),
}
_USUAL_IMAGE_SIZE = 224


def random_batches(main_input: str, config: dict[str, Any], *, generates: bool) -> list[Feed]:
    """Batches like the built-in ones, sized from the model's config."""
    parts = [config, *(config[name] for name in reversed(_PARTS[main_input]) if isinstance(config.get(name), dict))]
    # A backbone keeps the default size of its kind, where the model that it is part of states the real one.
    parts.sort(key=lambda part: part is not config.get("backbone_config"))
    settings = {key: value for part in parts for key, value in part.items() if value is not None}
    random = np.random.default_rng(0)
    if main_input == "input_ids" and "vocab_size" in settings:
        limit = (settings.get("max_position_embeddings") or settings.get("n_positions") or 512) - 2
        sizes = ((1, 96), (3, 24), (4, 13))
        return [_tokens(random, settings, rows, min(n, limit) if limit > 0 else n, generates) for rows, n in sizes]
    shapes = _picture_shapes(settings) if main_input == "pixel_values" else _sound_shapes(main_input, settings)
    if not shapes:
        raise InputError(f"The model takes {main_input}, but has no preprocessor files. Save them beside it.")
    return [{main_input: _values(main_input, shape, random).astype(np.float32)} for shape in shapes]


def _values(main_input: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """At the level that transformers' preprocessors give. No spectrogram can be made without the model's own."""
    if main_input == "pixel_values":
        return 4 * signals.pictures(shape, (len(shape) - 2, len(shape) - 1), 0, random) - 2
    return 8 * signals.voices(shape, random) if main_input == "input_values" else random.standard_normal(shape)


def _picture_shapes(settings: dict[str, Any]) -> list[tuple[int, ...]]:
    size = np.broadcast_to(settings.get("image_size", _USUAL_IMAGE_SIZE), 2).tolist()
    frames = [settings["num_frames"]] if "num_frames" in settings else []
    return [(rows, *frames, settings.get("num_channels", 3), *size) for rows in (3, 1)]


def _sound_shapes(main_input: str, settings: dict[str, Any]) -> list[tuple[int, ...]]:
    """A waveform, or a spectrogram in the layout that the names of the settings point to."""
    bins = settings.get("num_mel_bins")
    if bins and "max_source_positions" in settings:  # Bins by frames, of one length, which a stride then halves.
        return [(rows, bins, 2 * settings["max_source_positions"]) for rows in (1, 3)]
    if bins and "spec_size" in settings:  # An image of frames by bins, folded into a square.
        return [(rows, 1, settings["spec_size"] ** 2 // bins, bins) for rows in (1, 3)]
    if bins and "max_length" in settings and "time_stride" in settings:  # Frames by bins, cut into patches.
        return [(rows, settings["max_length"], bins) for rows in (1, 3)]
    if main_input == "input_values":
        return [(1, 48000), (3, 16000)]
    width = settings.get("feature_projection_input_dim") or settings.get("input_feat_per_channel") or bins
    return [(1, 150, width), (3, 50, width)] if width else []


def _tokens(random: np.random.Generator, settings: dict[str, Any], rows: int, length: int, pad_left: bool) -> Feed:
    vocabulary, end = settings["vocab_size"], settings.get("eos_token_id")
    # Log-uniform, since frequent tokens have low ids and cause the largest activations.
    ids = np.exp(random.uniform(0, np.log(vocabulary), (rows, length))).astype(np.int64) - 1
    kept = length - np.arange(rows) * length // (2 * rows)
    mask = (np.arange(length) < kept[:, None]).astype(np.int64)
    # Some models pool at the one token that ends a text.
    if isinstance(end, int) and end < vocabulary and not pad_left:
        ids[ids == end] = (end + 1) % vocabulary
        ids[np.arange(rows), kept - 1] = end
    return {
        "input_ids": ids,
        "attention_mask": mask[:, ::-1].copy() if pad_left else mask,
        "token_type_ids": np.zeros_like(ids),
    }
