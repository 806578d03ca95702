"""Measures what 4-bit weights cost: how far the reference is from the model that it was quantised from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import ModelProto

from onnx_fp16.interface.decoding import logits_of
from onnx_fp16.progress import advance
from onnx_fp16.report.data import Quantisation
from onnx_fp16.runtime.feeds import arrays, spread
from onnx_fp16.verification.compare.error import relative_error
from onnx_fp16.verification.compare.measures import divergences, log_softmax
from onnx_fp16.verification.judge import Judge

_MOST_SAMPLES = 32


def with_cost(found: Quantisation, judge: Judge, unquantised: ModelProto) -> Quantisation:
    error, agreements, divergence = 0.0, [], []
    for is_logits, exact, coarse in _outputs(judge, unquantised):
        error = max(error, relative_error(exact, coarse))
        if is_logits and exact.shape == coarse.shape and exact.shape[-1] > 1:
            for ours, theirs in zip(*(each.reshape(-1, each.shape[-1]) for each in (exact, coarse)), strict=True):
                agreements.append(ours.argmax() == theirs.argmax())
                divergence.append(divergences(log_softmax(ours), log_softmax(theirs)))
    if not agreements:
        return replace(found, error=error)
    return Quantisation(found.matrices, error, float(np.mean(agreements)), max(float(np.mean(divergence)), 0.0))


def _outputs(judge: Judge, unquantised: ModelProto) -> Iterator[tuple[bool, np.ndarray, np.ndarray]]:
    """Each float output but a cache, of both models, and whether it holds logits."""
    interface, samples = judge.evidence.interface, spread(judge.evidence.samples, _MOST_SAMPLES)
    names = [name for name in judge.evidence.limits if name not in interface.cache.values()]
    with judge.backend.open_reference(unquantised) as runner:
        answers = runner.run_each(sample.feed.load() for sample in samples)
        for done, (sample, exact) in enumerate(zip(samples, answers, strict=True)):
            advance("measure what 4 bits cost", done, len(samples))
            feed, coarse = sample.feed.load(), sample.expected.load()
            logits = logits_of(interface, interface.cache, feed, coarse) or "logits"
            padding = list(judge.evidence.maker.padding.positions(feed, coarse))
            for name in names:
                own = [where for output, _, where in padding if output == name]
                for ours, theirs in zip(arrays(exact[name]), arrays(coarse[name]), strict=False):
                    if ours.dtype.kind == "f" and ours.ndim and ours.size:
                        real = _real_lines(theirs, own) if ours.shape == theirs.shape else ...
                        yield name == logits, ours[real], theirs[real]


def _real_lines(values: np.ndarray, padding: list[np.ndarray]) -> np.ndarray:
    """True for each vector along the last axis that is not all padding."""
    is_padding = reduce(np.logical_or, padding, np.zeros((), bool))
    return np.asarray(~np.broadcast_to(is_padding, values.shape).all(-1))
