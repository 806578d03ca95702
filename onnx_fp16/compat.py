"""onnxconverter-common's functions, on this package's engine. docs/migrating.md lists the differences."""

from __future__ import annotations

import glob
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto
from onnxconverter_common.float16 import DEFAULT_OP_BLOCK_LIST

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import CannotBeRun, InputError, suggestion, warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.io import cache_pairs, feedable_inputs
from onnx_fp16.pipeline.check import NOTHING_SHOWN
from onnx_fp16.pipeline.stages import convert_graph
from onnx_fp16.pipeline.workspace import Workspace, open_workspace
from onnx_fp16.report import Report
from onnx_fp16.report.data import AIM
from onnx_fp16.runtime.feeds import arrays
from onnx_fp16.storage.reader import Loaded, ModelSource, load
from onnx_fp16.storage.writer import in_memory
from onnx_fp16.targets.half import FLOAT16
from onnx_fp16.verification.compare.error import Terms, difference
from onnx_fp16.verification.evidence import NOISE_WARNING

__all__ = [
    "DEFAULT_OP_BLOCK_LIST",
    "auto_convert_mixed_precision",
    "auto_mixed_precision",
    "convert_float_to_float16",
    "convert_float_to_float16_model_path",
    "float16",
]

# Scripts import the library's modules more often than its functions.
float16 = auto_mixed_precision = sys.modules[__name__]

_Validator = Callable[[list[Any], list[Any]], Any]

_MIN_POSITIVE, _MAX_FINITE = 1e-7, 1e4
_ROUNDING = 1e-3  # About the relative error of a healthy fp16 model.
_UNIT = 2.0**-100  # As the tolerance it excuses no near tie, so the caller's check is the only judge.


def convert_float_to_float16(
    model: ModelProto,
    min_positive_val: float = _MIN_POSITIVE,
    max_finite_val: float = _MAX_FINITE,
    keep_io_types: bool | Iterable[str] = False,
    disable_shape_infer: bool = False,
    op_block_list: Iterable[str] | None = None,
    node_block_list: Iterable[str] | None = None,
    check_fp16_ready: bool = True,
) -> ModelProto:
    """An fp16 copy of `model`, which has been measured, repaired and checked on synthetic input.

    `keep_io_types` may list the inputs and outputs to keep. Weights are rounded and never clamped, and
    no shapes are inferred, so the two limits and `disable_shape_infer` change nothing.
    """
    _require_proto(model)
    _warn_of_clamping(min_positive_val, max_finite_val)
    with _opened(model, keep_io_types, op_block_list, node_block_list, check_fp16_ready) as (workspace, source):
        return _checked_on_synthetic_input(workspace, source, keep_io_types)


def convert_float_to_float16_model_path(
    model_path: str | os.PathLike[str],
    min_positive_val: float = _MIN_POSITIVE,
    max_finite_val: float = _MAX_FINITE,
    keep_io_types: bool | Iterable[str] = False,
) -> ModelProto:
    """As `convert_float_to_float16`, for a file of any size. Only the fp16 weights are held in memory."""
    _warn_of_clamping(min_positive_val, max_finite_val)
    with _opened(model_path, keep_io_types) as (workspace, source):
        return _checked_on_synthetic_input(workspace, source, keep_io_types)


def auto_convert_mixed_precision(
    model: ModelProto,
    feed_dict: Mapping[str, Any],
    validate_fn: _Validator | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    keep_io_types: bool | Iterable[str] = False,
) -> ModelProto:
    """An fp16 copy of `model`, with as much left in fp32 as it takes to pass the check on `feed_dict`.

    The check is `validate_fn(fp32_outputs, fp16_outputs)`, or `numpy.allclose` with `rtol` and `atol`,
    or both. It sees outputs from CUDA, or else from simulated fp16.
    """
    _require_proto(model)
    if validate_fn is None and rtol is None and atol is None:
        raise InputError("Argument `validate_fn` and `rtol` cannot both be `None`.")
    check = _Check([value.name for value in model.graph.output], validate_fn, rtol, atol)
    with _opened(model, keep_io_types) as (workspace, source):
        functions = {name: partial(check.take, name) for name in check.names}
        config = replace(workspace.config, tolerance=_UNIT, output_tolerances=functions)
        converted, report = _converted(replace(workspace, config=config), source, feed_dict)
    if report.verdict == "failed":
        raise InputError(f"validation failed for final fp16 model. {_why(report, keep_io_types)}")
    return converted


def _require_proto(model: object) -> None:
    if not isinstance(model, ModelProto):
        raise InputError(
            f"Expected an onnx.ModelProto, not {type(model).__name__}. "
            "For a file, use onnx.load or convert_float_to_float16_model_path."
        )


def _warn_of_clamping(min_positive_val: float, max_finite_val: float) -> None:
    """Most callers who set these widen them, and get what they wanted."""
    if min_positive_val > _MIN_POSITIVE or (max_finite_val != _MAX_FINITE and max_finite_val < FLOAT16.largest):
        warn("min_positive_val and max_finite_val have no effect: a weight that fp16 cannot hold stays in fp32.")


@contextmanager
def _opened(
    model: ModelSource,
    keep_io_types: bool | Iterable[str],
    ops: Iterable[str] | None = None,
    nodes: Iterable[str] | None = None,
    check_fp16_ready: bool = True,
) -> Iterator[tuple[Workspace, Loaded]]:
    """A workspace that is set up as the library's arguments ask, and its source."""
    with open_workspace(OptimizationConfig(optimization_level=0)) as workspace:
        source = load(model, workspace.scratch)
        flow = Flow(canonicalise(source).model)
        if check_fp16_ready and FLOAT16.tensor_type in map(flow.types.get, walk.defined_names(flow.model.graph)):
            raise InputError("The model is already converted to float16. To convert the rest: check_fp16_ready=False.")
        config = _with_blocks(_with_io(workspace.config, flow, keep_io_types), source.model, ops, nodes)
        yield replace(workspace, config=config), source


def _with_io(config: OptimizationConfig, flow: Flow, keep: bool | Iterable[str]) -> OptimizationConfig:
    if not isinstance(keep, Iterable):
        return replace(config, keep_io_types=bool(keep))
    inputs, outputs = (
        [value.name for value in values] for values in (feedable_inputs(flow.model), flow.model.graph.output)
    )
    kept = {keep} if isinstance(keep, str) else set(keep)
    for name in sorted(kept.difference(inputs, outputs)):
        warn(f"keep_io_types: the model has no input or output {name!r}.{suggestion(name, inputs + outputs)}")
    kept.update(*(pair for pair in cache_pairs(flow).items() if not kept.isdisjoint(pair)))
    return replace(config, half_io=[glob.escape(name) for name in inputs + outputs if name not in kept])


def _with_blocks(
    config: OptimizationConfig, model: ModelProto, ops: Iterable[str] | None, nodes: Iterable[str] | None
) -> OptimizationConfig:
    given = OptimizationConfig(
        op_block_list=DEFAULT_OP_BLOCK_LIST if ops is None else ops,  # type: ignore[arg-type]
        node_block_list=() if nodes is None else nodes,  # type: ignore[arg-type]
    )
    held = walk.all_nodes(model)
    unused = set(DEFAULT_OP_BLOCK_LIST).difference(node.op_type for node in held)  # No typing mistakes, these.
    names = set(given.node_block_list)
    names.update([walk.label(node) for node in held if not node.name] if "" in names else ())
    return replace(
        config,
        op_block_list=[op for op in given.op_block_list if op not in unused],
        node_block_list=sorted(map(glob.escape, names - {""})),
    )


def _converted(
    workspace: Workspace, source: Loaded, feed: Mapping[str, Any] | None = None
) -> tuple[ModelProto, Report]:
    path = workspace.scratch.folder / "converted.onnx"
    report = convert_graph(workspace, source, None if feed is None else [feed], path).report
    return in_memory(load(path, workspace.scratch).model), report


def _checked_on_synthetic_input(workspace: Workspace, source: Loaded, keep_io_types: object) -> ModelProto:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", re.escape(NOISE_WARNING))  # These functions take no samples.
            converted, report = _converted(workspace, source)
    except CannotBeRun as error:
        cause = str(error).partition(". ")[0]
        warn(f"The result is unverified, and may overflow. {cause}. auto_convert_mixed_precision takes a real input.")
        return _converted(replace(workspace, config=replace(workspace.config, verify=False)), source)[0]
    if report.failures == [NOTHING_SHOWN]:
        warn("The result is unverified: synthetic input gave no output. Try auto_convert_mixed_precision.")
    elif report.failures:
        raise InputError(f"The fp16 model could not be mended. {report.failures[0]}{_advice(keep_io_types)}")
    return converted


def _why(report: Report, keep_io_types: object) -> str:
    if not report.outputs:  # It did not run.
        return " ".join(report.failures)
    return f"No choice of nodes to keep in fp32 was found that passes.{_advice(keep_io_types)}"


def _advice(keep_io_types: object) -> str:
    return "" if keep_io_types is True else " Rounding the inputs and outputs can be enough: try keep_io_types=True."


class _Check:
    """The caller's check of all outputs at once, for an engine that asks about each in turn.

    It answers with a figure, above `_UNIT` if the check fails, so that repair can tell bad from worse.
    """

    def __init__(self, names: list[str], validate: _Validator | None, rtol: float | None, atol: float | None) -> None:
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


def _graded(validate: _Validator, references: list[Any], candidates: list[Any]) -> float:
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
