"""A model of LLaVA's kind, in which a picture's features take the place of marked tokens. It becomes three graphs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from onnx_fp16.errors import InputError
from onnx_fp16.export.axes import BATCH, SEQUENCE
from onnx_fp16.export.check import TOLERANCE, export_error
from onnx_fp16.export.checkpoint import Checkpoint
from onnx_fp16.export.recipes.decoder import trace_decoder
from onnx_fp16.export.recipes.one_pass import fields_of
from onnx_fp16.export.tracing import Computation, Exported, Tensors, trace, two_rows
from onnx_fp16.interface.decoding import positions
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.conversations import EMBEDDINGS, FEATURES, PARTS, conversations, embedded, image_token

_PROJECTORS = ("multi_modal_projector", "connector")
_OF_THE_PICTURE = ("pixel_values", "pixel_attention_mask")
_TRACED_TOKENS = 12


def export_vision_language(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    token, batch = image_token(checkpoint.folder), conversations(checkpoint.preprocessor)[0]
    model = checkpoint.load(auto_class)
    picture = {name: batch[name] for name in _OF_THE_PICTURE if name in batch}
    projector = next((getattr(model.base_model, name) for name in _PROJECTORS if hasattr(model.base_model, name)), None)
    if projector is None:
        raise _other_kind(checkpoint)
    has_tiles = "pixel_attention_mask" in picture and picture["pixel_values"].ndim == 5
    see = Computation(
        model, lambda feed: {FEATURES: (_of_tiles if has_tiles else _of_pictures)(model, projector, feed)}
    )
    embed = Computation(model, lambda feed: {EMBEDDINGS: model.get_input_embeddings()(feed["input_ids"])})

    try:
        embeddings = embedded(batch, token, lambda _: checkpoint.try_out(see, picture), embed.run)
    except InputError:
        raise _other_kind(checkpoint) from None
    _refuse_unless_that_is_all(checkpoint, model, batch, embeddings)

    pictures, axes = two_rows(picture), {name: {0: BATCH} for name in picture}
    if has_tiles:
        pictures = {name: values[:, [0, 0, 0]] for name, values in pictures.items()}
        axes = {name: {0: BATCH, 1: "num_images"} for name in picture}
    prompt = two_rows({EMBEDDINGS: embeddings[:, -_TRACED_TOKENS:]})
    mask = np.ones(prompt[EMBEDDINGS].shape[:2], np.int64)
    mask[1, 0] = 0  # Models skip a mask that hides nothing.
    graphs = (
        trace(see, pictures, axes | {FEATURES: {0: "image_count" if has_tiles else BATCH}}, {FEATURES: np.empty(0)}),
        trace(embed, two_rows({"input_ids": batch["input_ids"]}), {"input_ids": {0: BATCH, 1: SEQUENCE}}),
        trace_decoder(checkpoint, model, prompt | {"attention_mask": mask}),
    )
    return dict(zip(PARTS, graphs, strict=True))


def _of_pictures(model: Any, projector: torch.nn.Module, feed: Tensors) -> torch.Tensor:
    """The model goes on to make a list of the pictures, which would fix their number. So it is left only the first."""
    found = []

    def take(_module: object, _inputs: object, features: torch.Tensor) -> torch.Tensor:
        found.append(features)
        return features[:1]

    with projector.register_forward_hook(take):
        model.get_image_features(**feed)
    return found[0]


def _of_tiles(model: Any, projector: torch.nn.Module, feed: Tensors) -> torch.Tensor:
    """Idefics' form. A tile of zeros is padding, and is left out last, so that no size before depends on the pixels."""
    pixels, side = feed["pixel_values"].flatten(0, 1), model.config.vision_config.patch_size
    is_real = (
        torch.nn.functional.max_pool2d(feed["pixel_attention_mask"].flatten(0, 1)[:, None].float(), side)[:, 0] > 0
    )
    has_pixels = pixels.abs().flatten(1).amax(1) > 0
    is_real = is_real | ~has_pixels[:, None, None]  # Otherwise padding would have a size of 0, and divide by that.
    hidden = model.base_model.vision_model(pixel_values=pixels, patch_attention_mask=is_real).last_hidden_state
    return projector(hidden)[has_pixels]


def _refuse_unless_that_is_all(checkpoint: Checkpoint, model: Any, batch: Feed, embeddings: np.ndarray) -> None:
    """Some models also give a picture's tokens a mask or positions of their own."""
    logits, mask = fields_of(model, ("logits",)), batch["attention_mask"]
    plain = {EMBEDDINGS: embeddings, "attention_mask": mask, "position_ids": positions(mask)}
    whole, in_parts = (checkpoint.try_out(logits, feed)["logits"] for feed in (batch, plain))
    if not export_error(in_parts, whole) <= TOLERANCE:
        raise _other_kind(checkpoint)


def _other_kind(checkpoint: Checkpoint) -> InputError:
    return InputError(
        f"{checkpoint.folder.name} does more with a picture than to put its features in the place of marked tokens, "
        "as LLaVA and SmolVLM do. It cannot be exported."
    )
