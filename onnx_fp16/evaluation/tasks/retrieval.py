"""Embedding models and rerankers, scored by how they rank documents for queries."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.batch import chunks
from onnx_fp16.evaluation.data.judgements import is_collection, read_collection
from onnx_fp16.evaluation.metrics.base import Mean
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, RowByRow, feed_for, path_of
from onnx_fp16.interface.decoding import first_feed
from onnx_fp16.libraries import require
from onnx_fp16.progress import advance
from onnx_fp16.samples.readers.texts import Text

_RANKED, _USUAL_COUNT = 1000, 10
_LISTED = 3
_RERANKED_WHOLE = 100
"""In a larger collection, a reranker ranks only the documents that were judged for a query."""


class Ndcg(Mean):
    takes_argument = True

    def figures(self, label: dict[str, float], answer: list[str], baseline: list[str]) -> list[float]:
        from sklearn.metrics import ndcg_score

        count = self.count(_USUAL_COUNT)
        best = answer[:count]
        ranked = [label.get(name, 0.0) for name in best] + [0.0] * (count - len(best))
        gains = [*ranked, 0.0, *(grade for name, grade in label.items() if name not in best)]
        return [ndcg_score([gains], [-np.arange(len(gains))], k=count)]


class Recall(Mean):
    takes_argument = True

    def figures(self, label: dict[str, float], answer: list[str], baseline: list[str]) -> list[float]:
        relevant = {name for name, grade in label.items() if grade > 0}
        return [len(relevant.intersection(answer[: self.count(_USUAL_COUNT)])) / len(relevant)]


class Retrieval(RowByRow):
    metrics: ClassVar = {"ndcg": Ndcg, "recall": Recall}

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        path = path_of(data)
        return path is not None and is_collection(path)

    def usual_metrics(self) -> list[str]:
        return [f"{name}@{_USUAL_COUNT}" for name in self.metrics]

    def usual_output(self) -> str:
        outputs = self.subject.interface.outputs
        known = (name for name in ("sentence_embedding", "logits", "last_hidden_state") if name in outputs)
        return next(known, next(iter(outputs)))

    def read(self, data: Any) -> list[Case]:
        require("Ranking documents", "sklearn")
        path = path_of(data)
        if path is None:
            raise InputError("nDCG and recall need a table of query, document and relevance, or a folder of BEIR's.")
        self._texts, collection = self.preprocessor("text"), read_collection(path)
        self._documents = collection.documents
        self._is_reranker = self.output == "logits"
        self._embedded: dict[Graphs, np.ndarray] = {}
        if self._is_reranker and len(self._documents) > _RERANKED_WHOLE:
            self.notes.append("For each query, the documents that were judged for it are ranked.")
        else:
            self.notes.append(f"For each query, all {len(self._documents):,} documents are ranked.")
        answerable = {query: grades for query, grades in collection.grades.items() if any(grades.values())}
        if not answerable:
            raise InputError(f"{path} names no relevant document for any query.")
        return [Case(query, collection.queries[query], grades) for query, grades in answerable.items()]

    def answer(self, graphs: Graphs, case: Case) -> list[str]:
        """The ids of the documents, the best first."""
        names = list(self._documents)
        if self._is_reranker:
            names = names if len(names) <= _RERANKED_WHOLE else list(case.label)
            logits = self._outputs(graphs, [(case.given, self._documents[name]) for name in names])
            scores = logits[:, -1] - logits[:, 0] * (logits.shape[1] > 1)
        else:
            query = _unit(self._outputs(graphs, [case.given]))[0]
            if graphs not in self._embedded:
                self._embedded[graphs] = _unit(self._outputs(graphs, list(self._documents.values())))
            scores = self._embedded[graphs] @ query
        order = np.argsort(-scores, kind="stable")[:_RANKED]
        return [names[at] for at in order if np.isfinite(scores[at])]

    def shown(self, answer: list[str]) -> list[str]:
        return answer[:_LISTED]

    def _outputs(self, graphs: Graphs, texts: Sequence[Text]) -> np.ndarray:
        """A row for each text. An output with a row for each token is averaged."""
        size = self.options.batch_size if "attention_mask" in self.subject.interface.tensors else 1
        rows = []
        for done, chunk in enumerate(chunks(texts, size)):
            advance("evaluate: texts", done * size, len(texts))
            tokens = first_feed(self.subject.interface, self._texts.texts(chunk, padding_side="right"))
            values = np.asarray(graphs.model(feed_for(self.subject, tokens))[self.output], np.float32)
            if values.ndim == 3:
                counted = tokens["attention_mask"][..., None] != 0
                values = np.where(counted, values, 0).sum(1) / counted.sum(1)
            rows.append(values.reshape(len(chunk), -1))
        return np.concatenate(rows)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
