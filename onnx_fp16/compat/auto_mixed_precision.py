"""onnxconverter-common's module of this name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto

from onnx_fp16.compat.conversion import advice, converted_in_memory, opened, require_proto
from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.report import Report
from onnx_fp16.report.data import AIM
from onnx_fp16.runtime.feeds import arrays
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.verification.compare.error import Terms, difference

Validator = Callable[[list[Any], list[Any]], Any]

_ROUNDING = 1e-3  # About the relative error of a healthy fp16 model.
_UNIT = 2.0**-100  # As the tolerance it excuses no near tie, so the caller's check is the only judge.


def auto_convert_mixed_precision(
    model: ModelProto,
    feed_dict: Mapping[str, Any],
    validate_fn: Validator | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    keep_io_types: bool | Iterable[str] = False,
) -> ModelProto:
    """An fp16 copy of `model`, with as much left in fp32 as it takes to pass the check on `feed_dict`.

    The check is `validate_fn(fp32_outputs, fp16_outputs)`, or `numpy.allclose` with `rtol` and `atol`,
    or both. It sees outputs from CUDA, or else from simulated fp16.
    """
    require_proto(model)
    if validate_fn is None and rtol is None and atol is None:
        raise InputError("Argument `validate_fn` and `rtol` cannot both be `None`.")
    with opened(model, keep_io_types) as (workspace, source):
        return converted_to_pass(workspace, source, feed_dict, (validate_fn, rtol, atol), keep_io_types)


def converted_to_pass(
    workspace: Workspace,
    source: Loaded,
    feed: Mapping[str, Any],
    demands: tuple[Validator | None, float | None, float | None],
    keep_io_types: object,
) -> ModelProto:
    """`demands` are the caller's function, `rtol` and `atol`."""
    check = _Check([value.name for value in source.model.graph.output], *demands)
    functions = {name: partial(check.take, name) for name in check.names}
    config = replace(workspace.config, tolerance=_UNIT, output_tolerances=functions)
    converted, report = converted_in_memory(replace(workspace, config=config), source, feed)
    if report.verdict == "failed":
        raise InputError(f"validation failed for final fp16 model. {_why(report, keep_io_types)}")
    return converted


def _why(report: Report, keep_io_types: object) -> str:
    if not report.outputs:  # It did not run.
        return " ".join(report.failures)
    return f"No choice of nodes to keep in fp32 was found that passes.{advice(keep_io_types)}"


class _Check:
    """The caller's check of all outputs at once, for an engine that asks about each in turn.

    It answers with a figure, above `_UNIT` if the check fails, so that repair can tell bad from worse.
    """

    def __init__(self, names: list[str], validate: Validator | None, rtol: float | None, atol: float | None) -> None:
        self.names, self._validate = names, validate
        defaulted = (1e-5 if rtol is None else rtol, 1e-8 if atol is None else atol)  # As in numpy.
        self._limits = None if rtol is None and atol is None else defaulted
        self._taken: dict[str, tuple[Any, Any]] = {}
        self._reference_passes = False

    def take(self, name: str, expected: Any, actual: Any) -> float:
        self._taken[name] = expected, actual
        if name != self.names[-1]:
            return 0.0
        taken, self._taken = self._taken, {}
        if not taken.keys() >= set(self.names):  # An output with a new NaN has failed without our being asked.
            return math.inf
        references, candidates = ([taken[name][side] for name in self.names] for side in (0, 1))
        if self._validate and not self._reference_passes:
            if not self._validate(references, references):
                raise InputError("validation failed for original fp32 model: validate_fn refuses its own outputs.")
            self._reference_passes = True
        excess = _excess(references, candidates, *self._limits) if self._limits else 0.0
        return _UNIT * max(excess, _graded(self._validate, references, candidates) if self._validate else 0.0)


def _graded(validate: Validator, references: list[Any], candidates: list[Any]) -> float:
    """Grows with the relative error: below repair's aim if `validate` accepts, and above 1 if not."""
    floor = OptimizationConfig.atol
    error = (
        max(difference(*pair, Terms(floor)).relative_l2 for pair in zip(references, candidates, strict=True))
        / _ROUNDING
    )
    try:
        return AIM * (1 - 1 / (1 + error)) if validate(references, candidates) else 2 + error
    except ValueError:
        if math.isfinite(error):
            raise
        return math.inf  # A trial changed an output's shape, which few functions expect.


def _excess(references: list[Any], candidates: list[Any], rtol: float, atol: float) -> float:
    """The largest difference over what `numpy.allclose` allows it, which is above 1 just where that fails."""
    expected, actual = list(arrays(references)), list(arrays(candidates))
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return math.inf
    worst = 0.0
    for wanted, got in zip(expected, actual, strict=True):
        if wanted.dtype.kind not in "biuf":
            worst = worst if np.array_equal(wanted, got) else math.inf
            continue
        with np.errstate(all="ignore"):
            ratios = np.abs(wanted.astype(float) - got) / (atol + rtol * np.abs(got.astype(float)))
            ratio = float(np.max(ratios, where=np.isfinite(ratios), initial=0))
        # numpy has the last word, since it works the limit out in the output's own precision.
        worst = max(worst, min(ratio, 1.0) if np.allclose(wanted, got, rtol, atol) else max(ratio, 1.001))
    return worst
