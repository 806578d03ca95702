"""Checks a feed against a model's inputs, and brings it to their types."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.graph import types
from onnx_fp16.graph.io import feedable_inputs, required_inputs
from onnx_fp16.graph.shapes import Shape, declared_shape
from onnx_fp16.graph.types import numpy_type
from onnx_fp16.runtime.feeds import Feed, as_array

_LISTED_INPUTS = 8


def conform(feed: Mapping[str, Any], model: ModelProto) -> Feed:
    """The feed in the model's types, or an error that says what the model wants."""
    inputs = _inputs_for(feed, model)
    return {name: _conform_value(value, inputs[name]) for name, value in feed.items()}


def check_shapes(shapes: Mapping[str, tuple[int, ...]], model: ModelProto) -> None:
    """What `conform` checks, as far as that can be done without the values."""
    inputs = _inputs_for(shapes, model)
    for name, shape in shapes.items():
        if inputs[name].type.HasField("tensor_type"):
            _check_shape(shape, inputs[name])


def _inputs_for(feed: Collection[str], model: ModelProto) -> dict[str, ValueInfoProto]:
    """The model's inputs, once it is clear that `feed` names those that it needs and no others."""
    inputs = {value.name: value for value in feedable_inputs(model)}
    required = [value for value in required_inputs(model) if not value.type.HasField("optional_type")]
    unknown = [name for name in feed if name not in inputs]
    missing = [value.name for value in required if value.name not in feed]
    if unknown or missing:
        problems = []
        if unknown:
            problems.append(f"the model has no input {unknown[0]!r}.{suggestion(str(unknown[0]), inputs)}")
        if missing:
            problems.append(f"the input {missing[0]!r} is missing.")
        wanted = ", ".join(map(_describe, required[:_LISTED_INPUTS]))
        if len(required) > _LISTED_INPUTS:
            wanted += ", ..."
        raise InputError(f"{' Also, '.join(problems)} The model wants: {wanted or 'no inputs'}")
    return inputs


def _describe(value: ValueInfoProto) -> str:
    spelled, shape = types.spell(value.type) or "?", declared_shape(value)
    if not spelled.startswith("tensor"):
        return f"{value.name} {spelled}"
    axes = "" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
    return f"{value.name} {numpy_type(spelled).name}{axes}"


def _conform_value(value: Any, declared: ValueInfoProto) -> Any:
    spelled = types.spell(declared.type) or ""
    if "map(" in spelled or (value is None and spelled.startswith("optional")):
        return value
    if "seq(" in spelled:
        if not isinstance(value, list | tuple) and not np.ndim(value):
            raise _unfit(declared, "is one value")
        return [_cast(item, numpy_type(spelled), declared) for item in value]
    array = _cast(value, numpy_type(spelled), declared)
    _check_shape(array.shape, declared)
    return array


def _check_shape(shape: tuple[int, ...], declared: ValueInfoProto) -> None:
    wanted = declared_shape(declared)
    if wanted is not None and not _fits(shape, wanted):
        raise _unfit(declared, f"has rank {len(shape)} and shape {list(shape)}")


def _fits(shape: tuple[int, ...], wanted: Shape) -> bool:
    if len(shape) != len(wanted):
        return False
    return all(size == fixed for size, fixed in zip(shape, wanted, strict=True) if isinstance(fixed, int))


def _cast(value: Any, dtype: np.dtype, declared: ValueInfoProto) -> np.ndarray:
    array = as_array(declared.name, value)
    if dtype.kind == "O" and array.dtype.kind in "OUS":
        return array.astype(str).astype(object)
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf" and dtype.kind != "O":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
            if array.dtype.kind == dtype.kind == "f":  # Rounding is expected; overflow is not.
                lossless = np.array_equal(np.isfinite(cast), np.isfinite(array))
            else:
                lossless = np.array_equal(cast.astype(array.dtype), array) and np.array_equal(cast < 0, array < 0)
        if lossless:
            return cast
    raise _unfit(declared, f"is {array.dtype.name} and cannot be cast without loss")


def _unfit(declared: ValueInfoProto, problem: str) -> InputError:
    return InputError(f"{declared.name!r} {problem}; the model wants {_describe(declared)}.")
