"""Checks a feed against a model's inputs, and brings it to their types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.graph import types
from onnx_fp16.graph.interface import feedable_inputs, required_inputs
from onnx_fp16.graph.shapes import Shape, declared_shape
from onnx_fp16.graph.types import numpy_type
from onnx_fp16.runtime.feeds import Feed

_LISTED_INPUTS = 8


def conform(feed: Mapping[str, Any], model: ModelProto) -> Feed:
    """The feed in the model's types, or an error that says what the model wants."""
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
    return {name: _conform_value(value, inputs[name]) for name, value in feed.items()}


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
    array, shape = _cast(value, numpy_type(spelled), declared), declared_shape(declared)
    if shape is not None and not _has_shape(array, shape):
        raise _unfit(declared, f"has rank {array.ndim} and shape {list(array.shape)}")
    return array


def _has_shape(array: np.ndarray, shape: Shape) -> bool:
    if len(shape) != array.ndim:
        return False
    return all(size == wanted for size, wanted in zip(array.shape, shape, strict=True) if isinstance(wanted, int))


def _cast(value: Any, dtype: np.dtype, declared: ValueInfoProto) -> np.ndarray:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        raise _unfit(declared, f"is not an array ({error})") from None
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
