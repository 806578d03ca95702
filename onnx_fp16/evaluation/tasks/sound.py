"""Models whose answer is a waveform, scored by how far its log-mel spectrogram is from fp32's.

A tiny shift in phase spoils a waveform's relative error, and cannot be heard. It leaves this distance as it is.
"""

from typing import Any, ClassVar

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data import single_rows
from onnx_fp16.evaluation.metrics.base import Mean, Needs
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, RowByRow
from onnx_fp16.graph.io import has_word

_SOUND_WORDS = ("audio", "wav", "wave", "waveform", "speech")
_USUAL_RATE, _WINDOW, _HOP, _BANDS = 22050, 1024, 256, 80
_DYNAMIC_RANGE = 60  # Decibels below the loudest band of fp32's sound. Anything quieter counts as that.
_AUDIBLE = 1.0  # Decibels.


class MelDistance(Mean):
    """The mean difference in decibels. `mel_distance@RATE` names the rate, which only places the bands."""

    needs, higher_is_better, takes_argument = Needs.BASELINE, False, True

    def figures(self, label: Any, answer: np.ndarray, baseline: np.ndarray) -> list[float]:
        return [mel_distance(answer, baseline, self.count(_USUAL_RATE))]


class Sound(RowByRow):
    metrics: ClassVar = {"mel_distance": MelDistance}

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        return _waveform_output(subject) is not None

    def usual_output(self) -> str:
        return _waveform_output(self.subject) or next(iter(self.subject.interface.outputs))

    def read(self, data: Any) -> list[Case]:
        return [Case(place, given) for place, given, _ in single_rows(data, self.subject, self.options)]

    def answer(self, graphs: Graphs, case: Case) -> np.ndarray:
        feed, row = case.given
        values = np.asarray(graphs.model(feed)[self.output], np.float32)
        wave = np.atleast_1d(np.squeeze(values[row] if values.ndim > 1 else values))
        if wave.size // wave.shape[-1] > 2 or wave.shape[-1] < _HOP:
            raise InputError(f"The output {self.output!r} has shape {list(values.shape)}, which is no waveform.")
        return wave

    def shown(self, answer: np.ndarray) -> str:
        return f"{answer.shape[-1]:,} samples with a peak of {abs(answer).max():.3g}"

    def differs(self, answer: np.ndarray, baseline: np.ndarray) -> bool:
        return not mel_distance(answer, baseline, _USUAL_RATE) <= _AUDIBLE


def _waveform_output(subject: Subject) -> str | None:
    """One that is called so, or that is a single track of a free length."""
    for name, shape in subject.interface.outputs.items():
        if shape and all(size in (1, 2) for size in shape[1:-1]) and not has_word(name, "embed", "embeds", "embedding"):
            is_long = not isinstance(shape[-1], int)
            is_one_track = is_long and len(shape) > 2 and all(size == 1 for size in shape[1:-1])
            if is_one_track or (has_word(name, *_SOUND_WORDS) and (is_long or int(shape[-1] or 0) > 4 * _WINDOW)):
                return name
    return None


def mel_distance(actual: np.ndarray, expected: np.ndarray, rate: int) -> float:
    """The shorter sound is continued with silence."""
    length = max(actual.shape[-1], expected.shape[-1], _WINDOW)
    ours, theirs = (_band_powers(wave, length, rate) for wave in (actual, expected))
    floor = max(theirs.max() / 10 ** (_DYNAMIC_RANGE / 10), np.finfo(float).tiny)
    return float(np.mean(abs(10 * np.log10(np.maximum(ours, floor) / np.maximum(theirs, floor)))))


def _band_powers(wave: np.ndarray, length: int, rate: int) -> np.ndarray:
    padded = np.pad(np.atleast_2d(wave), ((0, 0), (_HOP, length - wave.shape[-1] + _WINDOW)))
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW, axis=1)[:, ::_HOP]
    powers = abs(np.fft.rfft(frames * np.hanning(_WINDOW))) ** 2
    mels = np.log1p(np.fft.rfftfreq(_WINDOW, 1 / rate) / 700)
    centres, spacing = np.linspace(0, mels[-1], _BANDS + 2, retstep=True)
    return powers @ np.maximum(1 - abs(mels[:, None] - centres[1:-1]) / spacing, 0)
