"""Sorts the `samples` that a caller gave into files and feeds."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.export.libraries import explained
from onnx_fp16.export.preprocessing import Feed
from onnx_fp16.export.samples.files import SUFFIXES
from onnx_fp16.runtime.samples import read_npz

_KNOWN_SUFFIXES = {".npz", *(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)}
_EXPECTED = f"Expected: {', '.join(sorted(_KNOWN_SUFFIXES))}."


def listed(samples: Any) -> list[Any]:
    """The samples one by one, with each folder's files in its place and each `.npz` read."""
    is_one = isinstance(samples, str | os.PathLike | Mapping) or hasattr(samples, "shape")
    items: list[Any] = []
    for item in [samples] if is_one or not isinstance(samples, Iterable) else samples:
        if isinstance(item, str | os.PathLike):
            items += [_read_npz(path) if path.suffix.lower() == ".npz" else path for path in _files(Path(item))]
        else:
            items.append(item)
    if not items:
        raise InputError("samples is empty. Give at least one, or leave it out.")
    return items


def as_feed(values: Mapping[str, Any]) -> Feed:
    """Arrays from arrays, tensors or nested lists, with every float in fp32."""
    feed = {}
    for name, value in values.items():
        if hasattr(value, "detach"):
            value = (value.float() if value.is_floating_point() else value).detach().cpu()
        with explained(f"The sample's {name!r} is not an array"):
            array = np.asarray(value)
        if array.dtype.kind not in "fiub":
            raise InputError(f"The sample's {name!r} should be an array of numbers, not {type(value).__name__}.")
        feed[name] = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
    return feed


def _files(path: Path) -> list[Path]:
    if os.path.isfile(path):  # noqa: PTH113  (Path raises on a long text that was taken for a name)
        if path.suffix.lower() not in _KNOWN_SUFFIXES:
            raise InputError(f"{path} is no kind of sample. {_EXPECTED}")
        return [path]
    if not os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"There is no sample file {str(path)[:200]!r}. Texts go in a .txt file, one a line.")
    found = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in _KNOWN_SUFFIXES)
    if not found:
        raise InputError(f"{path} holds no samples. {_EXPECTED}")
    return found


def _read_npz(path: Path) -> Feed:
    try:
        return read_npz(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
