"""A torch module's samples as feeds, named after the parameters of its `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnx_fp16.config import NAMED_RECIPES, OptimizationConfig
from onnx_fp16.errors import InputError, warn
from onnx_fp16.interface.roles import Input
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.builtin import photographs
from onnx_fp16.samples.given import as_feed, is_label, is_one_example, one_by_one
from onnx_fp16.samples.lazy_feeds import LazyFeeds, Origin, TracedFeed
from onnx_fp16.samples.readers.images import read_image
from onnx_fp16.samples.recipes import pictures, users_function
from onnx_fp16.storage.scratch import Scratch

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image


class Call(NamedTuple):
    """How a feed becomes the arguments of `forward`."""

    order: tuple[str, ...]
    constants: dict[str, Any]
    """The flags among them, which are no inputs of the graph."""

    def on(self, module: torch.nn.Module, feed: Mapping[str, Any]) -> Any:
        """Call by keyword, unless one of the values has no keyword."""
        values = {name: self.constants[name] if name in self.constants else feed[name] for name in self.order}
        parameters = inspect.signature(module.forward).parameters.values()
        unnamed = {p.name for p in parameters if p.kind is p.POSITIONAL_ONLY}
        unnamed |= {f"{p.name}_0" for p in parameters if p.kind is p.VAR_POSITIONAL}
        return module(**values) if unnamed.isdisjoint(values) else module(*values.values())


def module_feeds(
    module: torch.nn.Module, samples: Any, scratch: Scratch, config: OptimizationConfig, input_names: Sequence[str]
) -> tuple[LazyFeeds, Call]:
    """Each sample is a dict of arguments, a tuple of them, one array, an `.npz`, or an image."""
    name = type(module).__name__
    timm_recipe = getattr(module, "pretrained_cfg", None)  # How a timm model wants its images.
    if samples is not None:
        items: Iterable[Any] = one_by_one(samples, users_function(config))
    elif timm_recipe:
        wide, tall = photographs()
        items = [_timm_pixels(wide, timm_recipe), _timm_pixels([tall], timm_recipe)]
    else:
        raise InputError(f"Exporting {name} needs samples: a list of dicts of its forward()'s arguments.")
    signature = inspect.signature(module.forward)
    feeds, first, call = LazyFeeds(), None, None
    for number, item in enumerate(items, 1):
        origin = item.origin if isinstance(item, TracedFeed) else Origin(f"sample {number}")
        if isinstance(item, Path):
            origin, item = Origin(str(item), str(item)), _pixels(item, config, timm_recipe, name)
        if isinstance(item, Mapping) and input_names and all(each in item for each in input_names):
            item = (
                item
                if signature.parameters.keys() >= set(input_names) or _takes_any(signature)
                else _ByPosition(map(item.get, input_names))
            )
        try:
            arguments = _arguments(signature, _without_labels(signature, item, _is_labelled(samples)))
        except TypeError as error:
            expected = ", ".join(signature.parameters)
            raise InputError(f"Sample {number} does not fit {name}.forward({expected}): {error}.") from None
        constants = {key: value for key, value in arguments.items() if _is_flag(signature, key, value)}
        feed = as_feed({key: value for key, value in arguments.items() if key not in constants})
        outline = ", ".join([_outline(feed), *(f"{key}={value!r}" for key, value in constants.items())])
        first, call = first or outline, call or Call(tuple(arguments), constants)
        if outline != first:
            raise InputError(f"Sample {number} has {outline}, but the first has {first}.")
        feeds.store(TracedFeed(feed, origin), scratch)
    assert call
    return feeds, call


class LabelledBatches(list[Any]):
    """Samples in which the last of several arrays is as a rule the labels, as in those of a DataLoader."""


def _is_labelled(samples: Any) -> bool:
    return isinstance(samples, LabelledBatches) or any(kind.__name__ == "DataLoader" for kind in type(samples).__mro__)


class _ByPosition(tuple[Any, ...]):
    """Arguments among which there are no labels."""


def _takes_any(signature: inspect.Signature) -> bool:
    return any(each.kind is Parameter.VAR_KEYWORD for each in signature.parameters.values())


def _without_labels(signature: inspect.Signature, sample: Any, is_from_loader: bool) -> Any:
    """Labels that `forward` does not need are left out, since with them many a module returns its loss."""
    required = [name for name, each in signature.parameters.items() if each.default is each.empty]
    if is_one_example(sample) and isinstance(sample[0], Mapping):
        sample = sample[0]
    if isinstance(sample, Mapping):
        return {name: value for name, value in sample.items() if name in required or not is_label(name)}
    if not isinstance(sample, tuple | list) or len(sample) < 2 or isinstance(sample, _ByPosition):
        return sample
    positional = [each for each in signature.parameters.values() if each.kind <= Parameter.VAR_POSITIONAL]
    takes_many = bool(positional) and positional[-1].kind is Parameter.VAR_POSITIONAL
    if len(sample) > len(positional) and not takes_many:
        return sample[:-1]
    last = positional[min(len(sample), len(positional)) - 1]
    is_optional = last.default is not last.empty or last.kind is Parameter.VAR_POSITIONAL
    if is_optional and is_label(last.name) and last.name != "y":
        return sample[:-1]
    if is_optional and is_from_loader:
        warn(
            f"The last of each batch was taken for its labels, and not passed as {last.name!r}. To pass it, give dicts."
        )
        return sample[:-1]
    if is_from_loader or (is_optional and getattr(sample[-1], "ndim", None) == 1):
        warn(f"The last of each batch became the input {last.name!r}. If it holds labels, export a module without it.")
    return sample


def _is_flag(signature: inspect.Signature, name: str, value: Any) -> bool:
    """A whole number is one if `forward` says that it takes a Python number there."""
    parameter = signature.parameters.get(name)
    takes_int = parameter is not None and (type(parameter.default) is int or parameter.annotation in (int, "int"))
    return isinstance(value, bool | str) or (type(value) is int and takes_int)


def _pixels(path: Path, config: OptimizationConfig, timm_recipe: Any, module_name: str) -> np.ndarray:
    if timm_recipe and not config.preprocess:
        return _timm_pixels([read_image(path)], timm_recipe)
    if config.preprocess not in NAMED_RECIPES:
        raise InputError(f"{module_name} has no preprocessor for {path}. Give arrays, .npz files or `preprocess`.")
    spec = Input("image", np.dtype(np.float32), (None, 3, None, None))
    return pictures.prepared(read_image(path), str(config.preprocess), spec, None)[0]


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
