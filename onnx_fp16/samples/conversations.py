"""Samples for a vision-language model: a prompt in which marked tokens stand for the features of a picture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.samples.builtin import photographs
from onnx_fp16.samples.file_batches import SUFFIXES
from onnx_fp16.samples.lazy_feeds import LazyFeeds, Origin, TracedFeed
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.samples.readers import tables
from onnx_fp16.storage.folder import ModelFolder

PARTS = ("vision_encoder", "embed_tokens", "decoder_model_merged")
"""The stems of its graphs, as transformers.js names them."""

PROMPTS = ("Describe this picture.", "What colours do you see, and where? Answer in one short sentence.")
EMBEDDINGS, FEATURES = "inputs_embeds", "image_features"


def conversations(preprocessor: Preprocessor, paths: Sequence[Path] = ()) -> LazyFeeds:
    """Images and prompts are paired in turn. Built-in ones stand in for a kind that no file is of."""
    for path in paths:
        if path.suffix.lower() not in (*SUFFIXES["image"], *SUFFIXES["text"]):
            raise InputError(f"{path} is no sample for a model that takes images and prompts.")
    files = [path for path in paths if path.suffix.lower() in SUFFIXES["image"]]
    texts = [text for path in paths if path not in files for text in tables.read_texts(path)]
    prompts = [text if isinstance(text, str) else " ".join(text) for text in texts] or PROMPTS
    (temple, *_), flower = photographs()
    images: Sequence[Any] = files or [temple, flower]

    def batch(at: int) -> Feed:
        image = images[at % len(images)]
        origin = (
            Origin(f"{image} with prompt {at % len(prompts) + 1}", str(image)) if files else Origin(f"prompt {at + 1}")
        )
        return TracedFeed(preprocessor.conversation(image, prompts[at % len(prompts)]), origin)

    return LazyFeeds(partial(batch, at) for at in range(max(len(files), len(texts)) or len(images)))


def image_token(folder: ModelFolder) -> int:
    token = folder.config.get("image_token_id", folder.config.get("image_token_index"))
    if not isinstance(token, int):
        raise InputError(f"The config.json of {folder.name} does not say which token stands for an image.")
    return token


def embedded(batch: Feed, token: int, see: Callable[[Feed], Outputs], embed: Callable[[Feed], Outputs]) -> np.ndarray:
    """The prompt's embeddings, with the picture's features in the places of its tokens."""
    embeddings, is_image = np.array(embed(batch)[EMBEDDINGS], np.float32), batch["input_ids"] == token
    if is_image.any():
        features = see(batch)[FEATURES].reshape(-1, embeddings.shape[-1])
        if len(features) != is_image.sum():
            raise InputError(f"The prompt has {is_image.sum()} tokens for its picture, which gives {len(features)}.")
        embeddings[is_image] = features
    return embeddings
