"""The usual ways in which an image becomes a model's input."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.interface.roles import Input, Role

if TYPE_CHECKING:
    from PIL.Image import Image

_CHANNELS = (1, 3)
_IMAGENET_MEAN, _IMAGENET_DEVIATION, _IMAGENET_CROP = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224 / 256
_LETTERBOX_GREY = 114
_USUAL_SIDES = {"yolo": 640, "imagenet": 224, "centre": 224}
_DESCRIPTIONS = {
    "yolo": "letterboxed{} and scaled to 0–1",
    "imagenet": "cropped{} and normalised as for ImageNet",
    "centre": "cropped{} and scaled to 0–1",
    "unit": "scaled to 0–1{}",
    "bytes": "left at 0–255{}",
}

Size = tuple[int, int]
"""Height and width."""


class Placement(NamedTuple):
    """A point of the image lies in the input at `point * scale + offset`. Each is for x and then y."""

    scale: tuple[float, float]
    offset: tuple[float, float]


def is_one_picture(spec: Input) -> bool:
    """Whether the input is an image without a batch axis."""
    return len(spec.shape) == 3 and (spec.role is Role.IMAGE or 3 in (spec.shape[0], spec.shape[2]))


def has_channels_last(spec: Input) -> bool:
    return spec.shape[-1] in _CHANNELS and spec.shape[-3] not in _CHANNELS


def laid_out(pixels: np.ndarray, spec: Input) -> np.ndarray:
    """From [1, channels, height, width] to the input's own order of axes."""
    pixels = pixels.transpose(0, 2, 3, 1) if has_channels_last(spec) else pixels
    return pixels[0] if len(spec.shape) == 3 else pixels


def description(recipe: str, spec: Input, stated: Size | None) -> str:
    height, width = _wanted_size(recipe, spec, stated)
    resized = " to" if recipe in _USUAL_SIDES else " and resized to"
    return _DESCRIPTIONS[recipe].format(f"{resized} {width}×{height}" if height and width else "")


def prepared(image: Image, recipe: str, spec: Input, stated: Size | None) -> tuple[np.ndarray, Placement]:
    """`stated` is the size for an input whose own is dynamic, if anything says it."""
    from PIL.Image import Resampling

    is_grey = spec.shape[-1 if has_channels_last(spec) else -3] == 1
    if recipe != "bytes" and spec.dtype.kind != "f":
        raise InputError(
            f"--preprocess {recipe} gives floats, and {spec.name!r} takes {spec.dtype.name}. Leave it out."
        )
    if recipe == "imagenet" and is_grey:
        raise InputError(f"--preprocess imagenet is for colour images, and {spec.name!r} has one channel.")
    image = image.convert("L") if is_grey else image
    height, width = _wanted_size(recipe, spec, stated)
    if height and width and recipe == "yolo":
        result, placement = _letterboxed(image, height, width)
    elif height and width and recipe in _USUAL_SIDES:
        result, placement = _cropped(image, height, width, _IMAGENET_CROP if recipe == "imagenet" else 1.0)
    else:  # A side that the model leaves free follows from the other, or stays as it is.
        scale = height / image.height if height else width / image.width if width else 1.0
        size = (width or max(round(image.width * scale), 1), height or max(round(image.height * scale), 1))
        result = image.resize(size, Resampling.BILINEAR)
        placement = Placement((size[0] / image.width, size[1] / image.height), (0, 0))
    pixels = np.atleast_3d(np.asarray(result, np.float32)) / np.float32(1 if recipe == "bytes" else 255)
    if recipe == "imagenet":
        pixels = ((pixels - _IMAGENET_MEAN) / _IMAGENET_DEVIATION).astype(np.float32)
    return np.ascontiguousarray(laid_out(pixels.transpose(2, 0, 1)[None], spec)), placement


def _wanted_size(recipe: str, spec: Input, stated: Size | None) -> tuple[int | None, int | None]:
    own = spec.shape[-3:-1] if has_channels_last(spec) else spec.shape[-2:]
    usual = stated or (_USUAL_SIDES.get(recipe),) * 2
    height, width = (size if isinstance(size, int) else other for size, other in zip(own, usual, strict=True))
    return height, width


def _letterboxed(image: Image, height: int, width: int) -> tuple[Image, Placement]:
    """YOLO is trained on images that OpenCV has scaled, which does not smooth them first as `resize` would."""
    from PIL import Image

    scale = min(height / image.height, width / image.width)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    steps = (image.width / size[0], 0, 0, 0, image.height / size[1], 0)
    corner = ((width - size[0]) // 2, (height - size[1]) // 2)
    canvas = Image.new(image.mode, (width, height), (_LETTERBOX_GREY,) * len(image.getbands()))
    canvas.paste(image.transform(size, Image.Transform.AFFINE, steps, Image.Resampling.BILINEAR), corner)
    return canvas, Placement((scale, scale), corner)


def _cropped(image: Image, height: int, width: int, share: float) -> tuple[Image, Placement]:
    """The middle of the image, with this share of the side that is the shorter for it."""
    from PIL.Image import Resampling

    scale = max(height / image.height, width / image.width) / share
    left, top = (image.width - width / scale) / 2, (image.height - height / scale) / 2
    box = (max(left, 0), max(top, 0), image.width - max(left, 0), image.height - max(top, 0))
    return image.resize((width, height), Resampling.BILINEAR, box), Placement(
        (scale, scale), (-left * scale, -top * scale)
    )
