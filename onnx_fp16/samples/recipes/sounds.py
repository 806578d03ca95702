"""A sound file as the waveform that a model takes."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnx_fp16.graph.io import has_word
from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed, spread
from onnx_fp16.samples.readers.audio import read_waveform

FULL_SCALE = 32768
_MOST_WINDOWS = 8


def feeds(path: Path, interface: Interface, spec: Input, as_integers: bool) -> list[Feed]:
    wave, rate = read_waveform(path)
    if as_integers:
        wave = np.clip(np.round(wave * FULL_SCALE), -FULL_SCALE, FULL_SCALE - 1)
    length = spec.shape[-1] if isinstance(spec.shape[-1], int) else len(wave)
    leading = [size if isinstance(size, int) else 1 for size in spec.shape[:-1]]
    found = []
    for start in spread(range(0, max(len(wave) - length, 0) + 1, length), _MOST_WINDOWS):
        window = wave[start : start + length]
        feed = {spec.name: np.broadcast_to(np.pad(window, (0, length - len(window))), (*leading, length)).copy()}
        for other in interface.tensors.values():
            sizes = [size if isinstance(size, int) else 1 for size in other.shape]
            if other.role is Role.LENGTH:
                feed[other.name] = np.full(sizes, len(window))
            elif other.role is Role.MASK and len(sizes) == len(spec.shape):
                feed[other.name] = np.broadcast_to(np.arange(length) < len(window), (*leading, length)).copy()
            elif has_word(other.name, "sr", "rate", "samplerate"):
                feed[other.name] = np.full(sizes, rate)
            elif other is not spec and (other.role is Role.STATE or has_word(other.name, "state", "h", "c")):
                feed[other.name] = np.zeros(sizes)
        found.append(feed)
    return found
