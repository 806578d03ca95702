"""Finds outputs that a squashing function holds at its limit. Nearly any error before that function is hidden there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.operators import CONTROL, DEQUANTISERS, MOVES, QUANTISERS, ops
from onnx_fp16.samples.on_disk import OnDisk

_SQUASHING = ops("Sigmoid HardSigmoid Softmax Tanh")
_PASSING = (MOVES - CONTROL) | DEQUANTISERS | QUANTISERS | {"Cast"}
_NEAR = 0.05


def saturated_outputs(flow: Flow, names: Iterable[str], answers: Sequence[OnDisk]) -> Iterator[str]:
    """Those in which every line of every answer is at the same limits."""
    for name in names:
        last = flow.producer.get(name)
        while last and last.op in _PASSING and last.data:
            last = flow.producer.get(last.data[0])
        if last and last.op in _SQUASHING:
            patterns = {_limits(answer.load()[name], may_be_zero=last.op != "Tanh") for answer in answers}
            if len(patterns) == 1 and None not in patterns:
                yield name


def _limits(values: np.ndarray, may_be_zero: bool) -> tuple[float, ...] | None:
    """The limit of each place of a line, if all lines share those. Near zero alone, a relative error still shows."""
    nearest = np.atleast_1d(np.round(values))
    if not nearest.any() or not (may_be_zero or nearest.all()) or not (np.abs(values - nearest) < _NEAR).all():
        return None
    lines = nearest.reshape(-1, nearest.shape[-1])
    if (lines == lines[0, 0]).all():
        return (lines[0, 0],)
    return tuple(lines[0]) if (lines == lines[0]).all() else None
