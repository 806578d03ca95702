"""The user's samples: found, checked against the model's inputs, and kept on disk."""

from __future__ import annotations

import os
import pickle
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.graph import types
from onnx_fp16.graph.interface import feedable_inputs, required_inputs
from onnx_fp16.graph.shapes import declared_shape
from onnx_fp16.runtime.session import Feed
from onnx_fp16.storage.scratch import Scratch

SampleSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""A feed, an `.npz` file, a folder of those, or any iterable of these."""


class Shelved:
    """Arrays put aside in the run's own temporary folder, so that one sample is in memory at a time."""

    def __init__(self, values: dict[str, Any], scratch: Scratch) -> None:
        with tempfile.NamedTemporaryFile(dir=scratch.folder, delete=False) as stream:
            pickle.dump(values, stream, pickle.HIGHEST_PROTOCOL)
        self._path = Path(stream.name)

    def load(self) -> dict[str, Any]:
        with self._path.open("rb") as stream:
            return pickle.load(stream)


def read_samples(source: SampleSource, model: ModelProto) -> Iterator[tuple[str, Feed]]:
    """Each sample's name for messages, and its feed in the model's types."""
    count = 0
    for count, item in enumerate(_items(source), 1):
        name = str(item) if isinstance(item, Path) else f"sample {count}"
        try:
            yield name, conform(read_npz(item) if isinstance(item, Path) else item, model)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    if not count:
        raise InputError("The samples are empty. Give at least one, or none at all for synthetic ones.")


def _items(source: Any) -> Iterator[Path | Mapping[str, Any]]:
    if isinstance(source, Mapping):
        yield source
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        if not path.is_dir():
            yield path
            return
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz" and file.name[0] != ".")
        if not files:
            raise InputError(f"{path} holds no .npz files.")
        yield from files
    elif isinstance(source, Iterable) and not hasattr(source, "shape") and not isinstance(source, bytes):
        for item in source:
            yield from _items(item)
    else:
        raise InputError(f"A sample must be a dict of arrays by input name, or a path; got {type(source).__name__}.")


def read_npz(path: Path) -> dict[str, np.ndarray]:
    advice = "Save it with numpy.savez(path, input_name=array, ...)"
    try:
        with path.open("rb") as stream:
            if not zipfile.is_zipfile(stream):
                raise InputError(f"is not an .npz file, or is cut short. {advice}.")
            stream.seek(0)
            with np.load(stream, allow_pickle=False) as archive:
                arrays = dict(archive)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}.") from None
    except (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        cause = "holds pickled objects, which are never loaded" if "pickle" in str(error) else f"is damaged: {error}"
        raise InputError(f"{cause}. {advice}.") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"is a zip archive of something other than arrays. {advice}.")
    return arrays


def conform(feed: Mapping[str, Any], model: ModelProto) -> Feed:
    """The feed in the model's types, or an error that says what the model wants."""
    inputs = {value.name: value for value in feedable_inputs(model)}
    required = [value for value in required_inputs(model) if not value.type.HasField("optional_type")]
    unknown = [name for name in feed if name not in inputs]
    missing = [value.name for value in required if value.name not in feed]
    if unknown or missing:
        problems = [f"the model has no input {name!r}.{suggestion(str(name), inputs)}" for name in unknown[:1]]
        problems += [f"the input {name!r} is missing." for name in missing[:1]]
        wanted = ", ".join(map(describe, required[:8])) + (", ..." if len(required) > 8 else "")
        raise InputError(f"{' Also, '.join(problems)} The model wants: {wanted or 'no inputs'}")
    return {name: _conform_value(value, inputs[name]) for name, value in feed.items()}


def describe(value: ValueInfoProto) -> str:
    spelled, shape = types.spell(value.type) or "?", declared_shape(value)
    if not spelled.startswith("tensor"):
        return f"{value.name} {spelled}"
    axes = "" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
    return f"{value.name} {numpy_type(spelled).name}{axes}"


def numpy_type(spelled: str) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(types.element_type(spelled))


def _conform_value(value: Any, declared: ValueInfoProto) -> Any:
    spelled = types.spell(declared.type) or ""
    if "map(" in spelled or (value is None and spelled.startswith("optional")):
        return value
    if "seq(" in spelled:
        if not isinstance(value, list | tuple) and not np.ndim(value):
            raise _unfit(declared, "is one value")
        return [_cast(item, numpy_type(spelled), declared) for item in value]
    array, shape = _cast(value, numpy_type(spelled), declared), declared_shape(declared)
    if shape is not None and (
        len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape, strict=True))
    ):
        raise _unfit(declared, f"has rank {array.ndim} and shape {list(array.shape)}")
    return array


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
    return InputError(f"{declared.name!r} {problem}; the model wants {describe(declared)}.")
