"""A torch module's samples as feeds, named after the parameters of its `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.builtin import photographs
from onnx_fp16.samples.given import as_feed, listed
from onnx_fp16.samples.readers.images import read_image

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image


def module_feeds(module: torch.nn.Module, samples: Any) -> list[Feed]:
    """Each sample is a dict of arguments, a tuple of them, one array, an `.npz`, or an image for timm."""
    name = type(module).__name__
    recipe = getattr(module, "pretrained_cfg", None)  # How a timm model wants its images.
    if samples is not None:
        items = listed(samples)
    elif recipe:
        wide, tall = photographs()
        items = [_timm_pixels(wide, recipe), _timm_pixels([tall], recipe)]
    else:
        raise InputError(f"Exporting {name} needs samples: a list of dicts of its forward()'s arguments.")
    signature = inspect.signature(module.forward)
    feeds = []
    for number, item in enumerate(items, 1):
        if isinstance(item, Path):
            if not recipe:
                raise InputError(f"{name} has no preprocessor for {item}. Give arrays, or .npz files.")
            item = _timm_pixels([read_image(item)], recipe)
        try:
            feeds.append(as_feed(_arguments(signature, item)))
        except TypeError as error:
            expected = ", ".join(signature.parameters)
            raise InputError(f"Sample {number} does not fit {name}.forward({expected}): {error}.") from None
        if _outline(feeds[-1]) != _outline(feeds[0]):
            raise InputError(f"Sample {number} has {_outline(feeds[-1])}, but the first has {_outline(feeds[0])}.")
    return feeds


def call_with(module: torch.nn.Module, feed: Mapping[str, Any]) -> Any:
    """Call `module` by keyword, unless one of the feed's values has no keyword."""
    parameters = inspect.signature(module.forward).parameters.values()
    unnamed = {p.name for p in parameters if p.kind is p.POSITIONAL_ONLY}
    unnamed |= {f"{p.name}_0" for p in parameters if p.kind is p.VAR_POSITIONAL}
    return module(**feed) if unnamed.isdisjoint(feed) else module(*feed.values())


def _arguments(signature: inspect.Signature, sample: Any) -> dict[str, Any]:
    """The sample's values by name, in the order of the signature."""
    if isinstance(sample, Mapping):
        bound = signature.bind(**sample)
    else:
        bound = signature.bind(*(sample if isinstance(sample, tuple | list) else (sample,)))
    values: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is Parameter.VAR_POSITIONAL:
            values |= {f"{name}_{index}": item for index, item in enumerate(value)}
        elif kind is Parameter.VAR_KEYWORD:
            values |= dict(sorted(value.items()))
        elif value is not None:
            values[name] = value
    return values


def _outline(feed: Feed) -> str:
    return ", ".join(f"{name} ({value.dtype}, rank {value.ndim})" for name, value in feed.items())


def _timm_pixels(images: Sequence[Image], recipe: Mapping[str, Any]) -> np.ndarray:
    from PIL import ImageOps

    channels, height, width = recipe["input_size"]
    fitted = [ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height)) for image in images]
    pixels = np.stack([np.atleast_3d(np.asarray(image)) for image in fitted]) / 255
    return ((pixels - recipe["mean"]) / recipe["std"]).transpose(0, 3, 1, 2)
