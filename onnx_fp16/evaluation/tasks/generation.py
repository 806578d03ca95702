"""Text to text, scored by whether the generated tokens stay the same."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, ClassVar

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, Graphs, Measure, Task, mean, path_of
from onnx_fp16.evaluation.tasks.greedy import Greedy
from onnx_fp16.samples.readers import tables

_NEW_TOKENS = 32


class Generation(Task):
    metrics: ClassVar = {"exact_match": Measure(), "token_agreement": Measure(needs_baseline=True)}

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        return subject.encoder is not None

    def read(self, data: Any) -> list[Case]:
        path = path_of(data)
        if path is None or path.suffix.lower() not in tables.SUFFIXES:
            raise InputError("Generated text is evaluated on prompts in a .txt, .csv, .tsv or .jsonl file.")
        self._greedy, self._texts = Greedy(self.subject), self.preprocessor("text")
        cases = [Case(row.place, row.text, row.label) for row in tables.Table(path, self.options.columns)]
        against = "the labels" if cases and cases[0].label is not None else "fp32's text"
        self.notes.append(f"Up to {_NEW_TOKENS} tokens are generated greedily. exact_match is against {against}.")
        return cases

    def answer(self, graphs: Graphs, case: Case) -> list[int]:
        tokens = self._texts.texts([case.given])
        if graphs.encoder:
            return self._greedy.answer(graphs, tokens, _NEW_TOKENS)
        prompt = tokens["input_ids"][0, -max(self._greedy.positions - _NEW_TOKENS, 1) :]
        return self._greedy.continuation(graphs, prompt.tolist(), _NEW_TOKENS)

    def score(
        self, metric: str, count: int, answers: Sequence[list[int]], baseline: Sequence[list[int]]
    ) -> float | None:
        pairs = list(zip(answers, baseline, strict=True))
        if metric == "token_agreement":
            return mean([own == other for pair in pairs for own, other in zip_longest(*pair)])
        if self.cases[0].label is None:
            return None if self.is_alone else mean([own == other for own, other in pairs])
        labels = (str(case.label).strip() for case in self.cases)
        return mean([self.shown(answer) == label for answer, label in zip(answers, labels, strict=True)])

    def shown(self, answer: list[int]) -> str:
        return str(self._texts.tokenizer.decode(answer, skip_special_tokens=True)).strip()

    def differs(self, answer: list[int], baseline: list[int]) -> bool:
        return answer != baseline
