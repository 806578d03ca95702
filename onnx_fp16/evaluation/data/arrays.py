"""Feeds with labels, from `.npz` files or from Python, cut into batches."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnx_fp16.errors import InputError, warn
from onnx_fp16.evaluation.data.batch import Batch
from onnx_fp16.evaluation.interface import Interface
from onnx_fp16.runtime.samples import read_npz

_TARGET_KEYS = {"labels": "labels", "label": "labels", "soft_labels": "soft_labels", "soft_label": "soft_labels"}
_STREAMED_BYTES = 2**25


def npz_batches(path: Path, interface: Interface, size: int) -> Iterator[Batch]:
    with ExitStack() as files:
        try:
            arrays = _streamed(path, files) or read_npz(path)
            yield from split(arrays, interface, size, path.name)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InputError(f"{path}: is damaged: {error}.") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def split(values: Mapping[str, Any], interface: Interface, size: int, name: str | list[str]) -> Iterator[Batch]:
    """Batches of at most `size` rows. `name` is what messages call the whole, or each row."""
    keys = {key: _TARGET_KEYS.get(str(key).strip().lower()) for key in values}
    targets = {kind: as_array(key, values[key]) for key, kind in keys.items() if kind}
    inputs = {
        key: as_array(key, value) if key in interface.inputs else value
        for key, value in values.items()
        if key in interface.feedable or not keys[key]
    }
    if any(key not in inputs for key in interface.inputs):
        interface.feed(inputs)  # Says what is missing.
    if unused := [str(key) for key in inputs if key not in interface.feedable]:
        warn(f"Ignored, as neither inputs of the model nor `labels` or `soft_labels`: {', '.join(unused)}.")
    rows, axes = _row_axes(inputs, interface)
    for kind, array in targets.items():
        if array.shape[:1] != (rows,):
            raise InputError(f"{kind} has shape {list(array.shape)}, but the inputs have {rows} rows.")
    size = interface.fixed_rows or size if axes else max(rows, 1)
    for start in range(0, rows, size):
        stop = min(start + size, rows)
        part = {key: _whole(value) for key, value in inputs.items() if key not in axes and key not in unused}
        for key, axis in axes.items():
            taken = (
                _whole(inputs[key])[(slice(None),) * axis + (slice(start, stop),)] if axis else inputs[key][start:stop]
            )
            if interface.fixed_rows:
                taken = taken.take(np.minimum(np.arange(size), stop - start - 1), axis)
            part[key] = taken
        places = name[start:stop] if isinstance(name, list) else [f"{name}[{row}]" for row in range(start, stop)]
        labels, soft = (targets[kind][start:stop] if kind in targets else None for kind in ("labels", "soft_labels"))
        yield Batch(interface.feed(part), places, labels, soft)


def as_array(name: object, value: Any) -> Any:
    if isinstance(value, _Rows):
        return value
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name!r} is not an array: {error}") from None


def _row_axes(inputs: Mapping[str, Any], interface: Interface) -> tuple[int, dict[str, int]]:
    """How many rows there are, and along which axis of each input. No axes if they cannot be taken apart."""
    main = interface.main
    if main is None or (first := interface.batch_axis(main)) is None or inputs[main.name].ndim <= first:
        return 1, {}
    rows, axes = inputs[main.name].shape[first], {}
    for name, spec in interface.inputs.items():
        axis = interface.batch_axis(spec)
        if axis is None or name not in inputs or inputs[name].ndim <= axis:
            continue
        declared, found = spec.shape[axis], inputs[name].shape[axis]
        if isinstance(declared, int) and declared != interface.fixed_rows:
            continue
        if found == rows:
            axes[name] = axis
        elif isinstance(declared, str) and declared == main.shape[first]:
            raise InputError(f"{name!r} has {found} rows, but {main.name!r} has {rows}.")
        elif found not in (1, declared):
            return rows, {}
    return rows, axes


class _Rows:
    """An array in an archive, read a range of rows at a time."""

    def __init__(self, stream: IO[bytes]) -> None:
        version = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, by_column, self._dtype = read(stream)
        if by_column or self._dtype.hasobject:
            raise ValueError("its rows are not stored one after another")
        self.ndim, self._stream, self._start = len(self.shape), stream, stream.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        width = math.prod(self.shape[1:]) * self._dtype.itemsize
        if self._stream.tell() != self._start + start * width:
            self._stream.seek(self._start + start * width)
        data = self._stream.read((stop - start) * width)
        if len(data) != (stop - start) * width:
            raise EOFError("an array is cut short")
        return np.frombuffer(data, self._dtype).reshape((stop - start, *self.shape[1:]) if self.shape else ())


def _whole(value: Any) -> Any:
    return value[:] if isinstance(value, _Rows) else value


def _streamed(path: Path, files: ExitStack) -> dict[str, Any] | None:
    """The arrays of a big archive, left on disk. For any other file `read_npz` does, or says what is wrong."""
    with suppress(OSError, ValueError, RuntimeError, zipfile.BadZipFile):
        archive = files.enter_context(zipfile.ZipFile(path))
        if sum(member.file_size for member in archive.infolist()) > _STREAMED_BYTES:
            return {n.removesuffix(".npy"): _Rows(files.enter_context(archive.open(n))) for n in archive.namelist()}
    return None
