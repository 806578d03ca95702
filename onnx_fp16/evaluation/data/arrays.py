"""Feeds with labels, from `.npz` files or from Python, cut into batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError, warn
from onnx_fp16.evaluation.data.batch import Batch
from onnx_fp16.interface import Interface
from onnx_fp16.runtime.feeds import as_array
from onnx_fp16.samples.readers.npz import Rows, open_npz

_TARGET_KEYS = {
    **dict.fromkeys(("labels", "label", "target", "targets", "y"), "labels"),
    **dict.fromkeys(("soft_labels", "soft_label"), "soft_labels"),
}


def npz_batches(path: Path, interface: Interface, size: int) -> Iterator[Batch]:
    with open_npz(path) as arrays:
        yield from split(arrays, interface, size, path.name)


def split(values: Mapping[str, Any], interface: Interface, size: int, name: str | list[str]) -> Iterator[Batch]:
    """Batches of at most `size` rows. `name` is what messages call the whole, or each row."""
    keys = {key: _TARGET_KEYS.get(str(key).strip().lower()) for key in values}
    keys |= {key: None for key in keys if key in interface.feedable and key in ("target", "targets", "y")}
    targets = {kind: as_rows(key, values[key]) for key, kind in keys.items() if kind}
    inputs = {
        key: as_rows(key, value) if key in interface.tensors else value
        for key, value in values.items()
        if key in interface.feedable or not keys[key]
    }
    if any(key not in inputs for key in interface.tensors):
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


def as_rows(name: object, value: Any) -> Any:
    return value if isinstance(value, Rows) else as_array(name, value)


def _row_axes(inputs: Mapping[str, Any], interface: Interface) -> tuple[int, dict[str, int]]:
    """How many rows there are, and along which axis of each input. No axes if they cannot be taken apart."""
    main = interface.main
    if main is None or (first := interface.batch_axis(main)) is None or inputs[main.name].ndim <= first:
        return 1, {}
    rows, axes = inputs[main.name].shape[first], {}
    for name, spec in interface.tensors.items():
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


def _whole(value: Any) -> Any:
    return value[:] if isinstance(value, Rows) else value
