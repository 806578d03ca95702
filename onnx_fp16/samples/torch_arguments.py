"""A torch module's samples as feeds, named after the parameters of its `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.builtin import photographs
from onnx_fp16.samples.given import as_feed, one_by_one
from onnx_fp16.samples.lazy_feeds import LazyFeeds, Origin, TracedFeed
from onnx_fp16.samples.readers.images import read_image
from onnx_fp16.storage.scratch import Scratch

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image


def module_feeds(module: torch.nn.Module, samples: Any, scratch: Scratch) -> LazyFeeds:
    """Each sample is a dict of arguments, a tuple of them, one array, an `.npz`, or an image for timm."""
    name = type(module).__name__
    recipe = getattr(module, "pretrained_cfg", None)  # How a timm model wants its images.
    if samples is not None:
        items: Iterable[Any] = one_by_one(samples)
    elif recipe:
        wide, tall = photographs()
        items = [_timm_pixels(wide, recipe), _timm_pixels([tall], recipe)]
    else:
        raise InputError(f"Exporting {name} needs samples: a list of dicts of its forward()'s arguments.")
    signature = inspect.signature(module.forward)
    feeds, first = LazyFeeds(), None
    for number, item in enumerate(items, 1):
        origin = item.origin if isinstance(item, TracedFeed) else Origin(f"sample {number}")
        if isinstance(item, Path):
            if not recipe:
                raise InputError(f"{name} has no preprocessor for {item}. Give arrays, or .npz files.")
            origin, item = Origin(str(item), str(item)), _timm_pixels([read_image(item)], recipe)
        try:
            feed = as_feed(_arguments(signature, item))
        except TypeError as error:
            expected = ", ".join(signature.parameters)
            raise InputError(f"Sample {number} does not fit {name}.forward({expected}): {error}.") from None
        first = first or _outline(feed)
        if _outline(feed) != first:
            raise InputError(f"Sample {number} has {_outline(feed)}, but the first has {first}.")
        feeds.store(TracedFeed(feed, origin), scratch)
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
