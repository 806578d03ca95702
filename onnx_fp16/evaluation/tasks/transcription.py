"""Speech or writing to text, scored by word and character error rates."""

import math
import unicodedata
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data import metadata
from onnx_fp16.evaluation.metrics.base import Metric
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, RowByRow, feed_for, path_of
from onnx_fp16.evaluation.tasks.greedy import Greedy
from onnx_fp16.libraries import require
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.readers.audio import read_audio

_COLUMNS = ("transcription", "transcript", "text", "sentence", "caption")
_SOUND_INPUTS = {"input_values", "input_features"}


class WordErrorRate(Metric):
    higher_is_better = False
    rate = "wer"
    """The function of jiwer's that computes it."""

    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        self._texts: list[tuple[str, str]] = []

    def add(self, label: str, answer: str, baseline: str) -> None:
        self._texts.append((plain(label), plain(answer)))

    def value(self) -> float:
        import jiwer

        return float(getattr(jiwer, self.rate)(*map(list, zip(*self._texts, strict=True))))


class CharacterErrorRate(WordErrorRate):
    rate = "cer"


class Transcription(RowByRow):
    metrics: ClassVar = {"wer": WordErrorRate, "cer": CharacterErrorRate}

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        folder = path_of(data)
        if folder is None or not folder.is_dir():
            return False
        is_ctc = (
            _SOUND_INPUTS & set(subject.interface.tensors) and len(subject.interface.outputs.get("logits") or ()) == 3
        )
        return bool(subject.encoder or (is_ctc and metadata.find(folder)))

    def read(self, data: Any) -> list[Case]:
        require("Measuring error rates", "jiwer")
        folder, named = path_of(data), self.options.columns.label
        if folder is None or not metadata.find(folder):
            raise InputError("Error rates need a folder of files with a metadata.csv of file_name and transcription.")
        self._greedy, self._words = Greedy(self.subject), self.preprocessor("text").tokenizer
        reads_images = "pixel_values" in (self.subject.encoder or self.subject).interface.tensors
        self._senses = self.preprocessor("image" if reads_images else "audio")
        self._reads_images = reads_images
        self.notes.append("Texts are compared in lower case and without punctuation.")
        return [Case(row.name, row.file, row.value) for row in metadata.rows(folder, [named] if named else _COLUMNS)]

    def answer(self, graphs: Graphs, case: Case) -> str:
        parts = [self._senses.images([case.given])] if self._reads_images else self._windows(case)
        return " ".join(filter(None, (self._text_of(graphs, values) for values in parts)))

    def _text_of(self, graphs: Graphs, values: Feed) -> str:
        if graphs.encoder:
            tokens = self._greedy.answer(graphs, values, self._greedy.positions)
            return str(self._words.decode(tokens, skip_special_tokens=True)).strip()
        # A CTC model's tokenizer merges repeats and drops blanks.
        scores = graphs.model(feed_for(self.subject, values))[self.output]
        return str(self._words.decode(scores[0].argmax(-1).tolist())).strip()

    def shown(self, answer: str) -> str:
        return answer

    def _windows(self, case: Case) -> Iterator[Feed]:
        """A model such as Whisper hears only so much at a time, so a longer clip is cut into equal parts."""
        wave, window = read_audio(case.given, self._senses.sampling_rate), self._senses.audio_window
        count = math.ceil(len(wave) / window) if window else 1
        note = "Clips that are longer than the model hears at once were transcribed in parts."
        if count > 1 and note not in self.notes:
            self.notes.append(note)
        return (self._senses.audio([part]) for part in np.array_split(wave, max(count, 1)))


def plain(text: str) -> str:
    """In lower case, without punctuation, and with single spaces."""
    kept = (char for char in text.lower() if not unicodedata.category(char).startswith("P"))
    return " ".join("".join(kept).split())
