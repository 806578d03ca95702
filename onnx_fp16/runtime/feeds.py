"""What goes into a model, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import ModelProto

from onnx_fp16.errors import InputError
from onnx_fp16.graph import types
from onnx_fp16.runtime.worker import Steps as Steps
from onnx_fp16.runtime.worker import take_steps

_Item = TypeVar("_Item")

Feed = dict[str, Any]
"""Values by input name: arrays, and lists or dicts for sequences and maps."""

Outputs = dict[str, Any]

RunModel = Callable[[Feed], Outputs]
"""Runs one model, and raises `RunError` if it refuses the feed."""
RunTogether = Callable[[Sequence[Feed], Mapping[str, str], list[str]], list[Outputs]]
"""Takes feeds that are known beforehand, the states that each hands to the next, and the outputs to return."""
RunSteps = Callable[[Feed, Steps], tuple[Feed, list[Outputs]]]
"""Returns the feed that would come next, and the outputs that were recorded."""


def declared_types(model: ModelProto) -> dict[str, str]:
    """The type of each input, spelled as in operator schemas."""
    return {value.name: types.spell(value.type) or "" for value in model.graph.input}


def one_at_a_time(run: RunModel, feed: Feed, steps: Steps) -> tuple[Feed, list[Outputs]]:
    """With `run` bound, a `RunSteps` for a model that cannot take its steps inside the worker."""
    with np.errstate(over="ignore"):
        return take_steps(run, feed, steps)[1:]


def retyped(values: Mapping[str, Any], declared: Mapping[str, str]) -> dict[str, Any]:
    """The values with their floats in the declared precision. What is too large for that becomes infinite."""
    result = dict(values)
    for name, value in values.items():
        if declared.get(name):
            result[name] = _in_precision(value, types.numpy_type(declared[name]))
    return result


def _in_precision(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, list):
        return [_in_precision(item, dtype) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind == dtype.kind == "f":
        with np.errstate(over="ignore"):
            if value.size > 1 and not any(value.strides):  # One number that stands for a whole array stays one.
                return np.broadcast_to(dtype.type(value.flat[0]), value.shape)
            return value.astype(dtype, copy=False)
    return value


def arrays(value: Any) -> Iterator[np.ndarray]:
    """The tensors in an output. A sequence of maps, as ZipMap gives, is one table."""
    if isinstance(value, dict):
        yield np.array([value[key] for key in sorted(value)])
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield np.stack([next(arrays(row)) for row in value])
    elif isinstance(value, list):
        for item in value:
            yield from arrays(item)
    elif value is not None:
        yield np.asarray(value)


def floats(*values: Any) -> Iterator[np.ndarray]:
    """The float tensors in these inputs or outputs."""
    return (array for value in values for array in arrays(value) if array.dtype.kind == "f")


def has_nan(outputs: Outputs) -> bool:
    return any(np.isnan(array).any() for array in floats(*outputs.values()))


def as_array(name: object, value: Any) -> np.ndarray:
    """From an array, a torch tensor or nested lists."""
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat" in str(value.dtype) else value).detach().cpu()
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name!r} is not an array: {error}") from None


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """All the items, or an even selection that includes the first and the last."""
    count = min(len(items), most)
    return [items[at * (len(items) - 1) // max(count - 1, 1)] for at in range(count)]
