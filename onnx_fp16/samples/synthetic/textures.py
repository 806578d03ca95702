"""Made-up images and audio. White noise averages out in the first layer, and so understates every range."""

from __future__ import annotations

import numpy as np

_RATE = 16000


def pictures(shape: tuple[int, ...], axes: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """From 0 to 1. As in photographs, there are flat areas with sharp edges at every scale, and colours go together."""
    result = np.zeros(shape, np.float32)
    for cell, weight in ((96, 0.35), (37, 0.3), (11, 0.2), (3, 0.1), (1, 0.05)):
        coarse = [-(-size // cell) if axis in axes else size for axis, size in enumerate(shape)]
        grey = [size if axis in (0, *axes) else 1 for axis, size in enumerate(coarse)]
        patches = 0.7 * rng.random(grey, np.float32) + 0.3 * rng.random(coarse, np.float32)
        for axis in axes:
            patches = patches.take(np.arange(shape[axis]) // cell, axis)
        result += weight * patches
    return np.clip(0.5 + 2 * (result - 0.5), 0, 1)


def voices(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Within ±1, along the last axis. As in speech, there are harmonics of a gliding pitch, syllables and pauses."""
    time, rows = np.arange(shape[-1]) / _RATE, (*shape[:-1], 1)
    pitch = rng.uniform(100, 240, rows) * (1 + 0.15 * np.sin(rng.uniform(4, 9, rows) * time))
    phase = 2 * np.pi * np.cumsum(pitch, -1) / _RATE
    vowel = sum(np.sin(harmonic * phase) * rng.uniform(0.2, 1, rows) / harmonic for harmonic in range(1, 25))
    syllables = np.maximum(np.cos(rng.uniform(15, 25, rows) * time), 0)
    return 0.25 * syllables * (vowel + rng.normal(0, 0.05, shape)) + rng.normal(0, 1e-3, shape)
