"""Metrics of how embeddings keep their direction and their neighbours."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_fp16.evaluation.metrics.base import Mean, Metric, Needs
from onnx_fp16.evaluation.reading import Answers

_SIMILARITIES_AT_ONCE = 2**22
_TIE = 1e-14  # Copies of one row are equally near, but for the order of a sum.


class Cosine(Mean):
    needs, on_embeddings = Needs.BASELINE, True

    def figures(self, label: None, answers: Answers, baseline: Answers) -> np.ndarray:
        cosines = (_directions(answers.vectors) * _directions(baseline.vectors)).sum(axis=1)
        return np.where((answers.vectors == baseline.vectors).all(axis=1), 1.0, cosines)


class Neighbours(Metric):
    """The share of each row's K nearest other rows, by cosine, that are among its K nearest in fp32."""

    needs, on_embeddings, takes_argument = Needs.BASELINE, True, True

    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        self._nearest = self.count(10)
        self._vectors: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, label: None, answers: Answers, baseline: Answers) -> None:
        self._vectors.append((answers.vectors, baseline.vectors))

    def value(self) -> float | None:
        rows, k = sum(len(own) for own, _ in self._vectors), self._nearest
        if rows <= k + 1:  # All others would be neighbours, whatever the model gave.
            return None
        if all(own is expected for own, expected in self._vectors):
            return 1.0
        own, expected = (_directions(np.concatenate(parts)) for parts in zip(*self._vectors, strict=True))
        kept = 0
        for block in np.array_split(np.arange(rows), min(rows, 1 + rows * rows // _SIMILARITIES_AT_ONCE)):
            found = np.argpartition(_similarities(own, block), -k, axis=1)[:, -k:]
            true = _similarities(expected, block)
            near = np.take_along_axis(true, found, axis=1) >= np.partition(true, -k, axis=1)[:, [-k]] - _TIE
            kept += int(near[own[block].any(axis=1)].sum())
        return kept / (rows * k)


def _directions(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors. One that is zero or not finite becomes zero, and so is near nothing."""
    wide = vectors.astype(np.float64)
    unit = wide / np.linalg.norm(wide, axis=1, keepdims=True)
    return np.where(np.isfinite(unit).all(axis=1, keepdims=True), unit, 0)


def _similarities(directions: np.ndarray, block: np.ndarray) -> np.ndarray:
    found = directions[block] @ directions.T
    found[np.arange(len(block)), block] = -np.inf
    return found
