"""Loads a pipeline, and has it draw."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import diffusers
import numpy as np
import torch

from onnx_fp16.errors import InputError
from onnx_fp16.export.diffusion.parts import Arguments, Listener, Part, parts_of
from onnx_fp16.libraries import explained, quietly
from onnx_fp16.runtime.feeds import RunModel
from onnx_fp16.samples.builtin import photographs
from onnx_fp16.samples.given import GivenForFolder
from onnx_fp16.samples.readers import tables, texts
from onnx_fp16.storage.folder import ModelFolder

STEPS = 8
_LARGEST_SIDE = 512
_MOST_PROMPTS = 4
_PROMPTS = ("A lighthouse on a rocky coast at dusk, photograph", "a red fox in deep snow, bright watercolour")


def prompts_from(given: GivenForFolder | None) -> list[str]:
    """The first texts in the user's files, or else the built-in ones."""
    paths = given.files if given else []
    if others := [path for path in paths if path.suffix.lower() not in texts.SUFFIXES]:
        raise InputError(f"{others[0]} is no sample for a pipeline. Give prompts in a .txt file, or .npz feeds.")
    found = [text if isinstance(text, str) else text[0] for path in paths for text in tables.read_texts(path)]
    return found[:_MOST_PROMPTS] or list(_PROMPTS)


class Pipeline:
    def __init__(self, folder: ModelFolder, trust_remote_code: bool) -> None:
        self._name = folder.name
        with explained(f"{folder.name} could not be loaded by diffusers"), quietly():
            self._pipeline = diffusers.DiffusionPipeline.from_pretrained(
                folder.path,
                torch_dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=trust_remote_code,
                **dict.fromkeys(folder.unused_components),
            )
        self._pipeline.set_progress_bar_config(disable=True)
        self.parts = parts_of(self._pipeline)

    def draw(self, prompt: str, seed: int, listeners: Mapping[Part, Listener]) -> np.ndarray:
        """A picture of [height, width, channels], with values from 0 to 1."""
        with ExitStack() as listening, explained(f"{self._name} does not draw from a prompt"), quietly():
            for part, listener in listeners.items():
                listening.enter_context(part.listening(listener))
            result = self._pipeline(**self._arguments(prompt, seed), output_type="np")
            return np.asarray(result.images[0], np.float32)

    def draw_with(self, prompt: str, seed: int, graphs: Mapping[str, RunModel]) -> np.ndarray:
        """The same, where what each part returns is overwritten with the outputs of its graph."""

        def overwrite(part: Part, arguments: Arguments, result: Any) -> None:
            outputs = graphs[part.name](part.feed(arguments))
            for name, tensor in part.outputs(result).items():
                if name in outputs:
                    tensor.copy_(torch.from_numpy(np.asarray(outputs[name], np.float32)))

        return self.draw(prompt, seed, {part: partial(overwrite, part) for part in self.parts if part.name in graphs})

    def _arguments(self, prompt: str, seed: int) -> dict[str, Any]:
        """Those of the usual arguments that this kind of pipeline takes."""
        taken = inspect.signature(self._pipeline.__call__).parameters
        usual = {"prompt": prompt, "num_inference_steps": STEPS, "generator": torch.Generator().manual_seed(seed)}
        side = self._own_side()
        if side > _LARGEST_SIDE:
            usual |= {"height": _LARGEST_SIDE, "width": _LARGEST_SIDE}
        if "image" in taken:
            photograph = photographs()[1].resize((min(side, _LARGEST_SIDE),) * 2)
            usual |= {"image": photograph, "mask_image": photograph.convert("1")}
        return {name: value for name, value in usual.items() if name in taken}

    def _own_side(self) -> int:
        """The side, in pixels, of the pictures that it draws unless told otherwise."""
        denoiser = getattr(self._pipeline, "unet", None) or getattr(self._pipeline, "transformer", None)
        stated = getattr(getattr(denoiser, "config", None), "sample_size", None)
        latent = getattr(self._pipeline, "default_sample_size", None) or stated or _LARGEST_SIDE
        return int(np.max(latent)) * getattr(self._pipeline, "vae_scale_factor", 1)
