"""Sound files, through soundfile."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.libraries import explained, require

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")


def read_audio(path: Path, rate: int) -> np.ndarray:
    """A sound file as a mono waveform at `rate` samples a second."""
    files.note_read(path)
    require("Reading audio", "soundfile", "scipy")
    import soundfile
    from scipy.signal import resample_poly

    with explained(f"{path} could not be read as audio"):
        channels, file_rate = soundfile.read(path, dtype="float32", always_2d=True)
    if not len(channels):
        raise InputError(f"{path} holds no sound.")
    return resample_poly(channels.mean(axis=1), rate, file_rate).astype(np.float32)
