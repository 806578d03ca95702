"""Text to text, scored by whether the generated tokens stay the same."""

from itertools import zip_longest
from typing import Any, ClassVar

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.metrics.base import Mean, Needs
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, RowByRow, path_of
from onnx_fp16.evaluation.tasks.greedy import Greedy
from onnx_fp16.samples.readers import tables

_NEW_TOKENS = 32


class ExactMatch(Mean):
    """Against the labels, or without them against fp32's text."""

    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        self.needs = Needs.LABELS if task.has_labels else Needs.BASELINE

    def figures(self, label: Any, answer: list[int], baseline: list[int]) -> list[bool]:
        return [answer == baseline if label is None else self.task.shown(answer) == str(label).strip()]


class TokenAgreement(Mean):
    needs = Needs.BASELINE

    def figures(self, label: Any, answer: list[int], baseline: list[int]) -> list[bool]:
        return [own == other for own, other in zip_longest(answer, baseline)]


class Generation(RowByRow):
    metrics: ClassVar = {"exact_match": ExactMatch, "token_agreement": TokenAgreement}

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

    def shown(self, answer: list[int]) -> str:
        return str(self._texts.tokenizer.decode(answer, skip_special_tokens=True)).strip()

    def differs(self, answer: list[int], baseline: list[int]) -> bool:
        return answer != baseline
