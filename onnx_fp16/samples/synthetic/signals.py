"""Images and sound in any shape, and the scales on which models take them.

Noise averages out in the first layer, so it understates every range, and it shows a detector nothing.
"""

from __future__ import annotations

import math

import numpy as np

from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.samples import media

Scale = tuple[float, float]
"""The values of black and white, or the extremes of a waveform."""

_OF_IMAGES = ((0.0, 1.0), (-1.0, 1.0), (-2.0, 2.5), (0.0, 255.0))  # The third is ImageNet's normalisation.
_OF_SOUND = ((-1.0, 1.0), (-32767.0, 32767.0))
_GRAIN, _HISS = 0.01, 1e-3  # No real camera or microphone is without noise.


def scales_of(spec: Input, shape: tuple[int, ...]) -> tuple[Scale, ...]:
    """Each that an image or a sound may come on, unless its type or the graph shows which. Other inputs have none."""
    if not spec.is_data or spec.is_setting or spec.dtype.kind not in "fiu":
        return ()
    if spec.role is Role.AUDIO:
        if spec.dtype.kind == "u":
            return ((0.0, float(np.iinfo(spec.dtype).max)),)
        top = spec.full_scale if spec.dtype.kind == "f" else min(np.iinfo(spec.dtype).max, _OF_SOUND[-1][1])
        return ((-top, top),) if top else _OF_SOUND
    if not spec.image_axes(shape) or not (spec.dtype.kind == "f" or spec.dtype == np.uint8 or spec.is_declared):
        return ()
    top = spec.full_scale if spec.dtype.kind == "f" else min(np.iinfo(spec.dtype).max, _OF_IMAGES[-1][1])
    return ((0.0, top),) if top else _OF_IMAGES


def pictures(shape: tuple[int, ...], axes: tuple[int, ...], first: int, rng: np.random.Generator) -> np.ndarray:
    """From 0 to 1. Photographs and writing take turns, and an odd `first` starts with writing."""
    height, width = (shape[axis] for axis in axes)
    channel_axis = axes[1] + 1 if axes[1] + 1 < len(shape) else axes[0] - 1
    layout = (*axes, channel_axis) if channel_axis >= 0 else axes
    others = [size for axis, size in enumerate(shape) if axis not in layout]
    if not math.prod(shape):
        return np.zeros(shape)
    images = []
    for number in range(first, first + math.prod(others)):
        pixels = np.asarray((media.writing if number % 2 else media.photograph)(height, width, rng), np.float32) / 255
        images.append(pixels.take(range(shape[channel_axis]), -1, mode="wrap") if channel_axis >= 0 else pixels[..., 0])
    stacked = np.reshape(images, (*others, *images[0].shape))
    clean = np.moveaxis(stacked, range(len(others), len(shape)), layout)
    return np.clip(clean + _GRAIN * rng.standard_normal(shape, np.float32), 0, 1)


def voices(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Within ±1, along the last axis. Each track starts at another loud place of the speech."""
    speech = media.speech() / np.abs(media.speech()).max()
    starts = rng.choice(np.flatnonzero(np.abs(speech) > 0.3), (*shape[:-1], 1))
    tracks = speech.take(starts + np.arange(shape[-1]), mode="wrap")
    return np.clip(tracks + rng.normal(0, _HISS, shape), -1, 1)
