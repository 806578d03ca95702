"""Sound files, through soundfile."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.libraries import explained, require

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")


def read_waveform(path: Path) -> tuple[np.ndarray, int]:
    """A sound file in mono within ±1, and its rate."""
    files.note_read(path)
    require("Reading audio", "soundfile")
    import soundfile

    with explained(f"{path} could not be read as audio"):
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    if not len(channels):
        raise InputError(f"{path} holds no sound.")
    return channels.mean(axis=1), rate


def read_audio(path: Path, rate: int) -> np.ndarray:
    """The same at `rate` samples a second."""
    require("Reading audio", "soundfile", "scipy")
    from scipy.signal import resample_poly

    wave, file_rate = read_waveform(path)
    return resample_poly(wave, rate, file_rate).astype(np.float32)
