"""Checks where a model says that its external data is."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from onnx_fp16.errors import InputError
from onnx_fp16.storage import hub, tensors


def locate(tensor: TensorProto, model_path: Path, model_name: str) -> tensors.Span:
    """The bytes of an external tensor, which must lie in the model's own folder."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location")
    if not location or not isinstance(location, str) or "\0" in location:
        raise InputError(f"tensor {tensor.name!r} is external but names no data file.")
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", tensors.byte_size(tensor)))
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0:
        raise InputError(f"tensor {tensor.name!r} has a bad offset or length in its external data.")
    path = _resolve(location, model_path)
    if not path.is_file():
        hub.fetch_beside(model_name, model_path, location)
        path = _resolve(location, model_path)
    if not path.is_file():
        raise InputError(f"its external data file {location!r} is missing. Keep it beside the model.")
    size = path.stat().st_size
    if offset + length > size:
        raise InputError(
            f"its external data file {location!r} is too short: it has {size} bytes, and tensor "
            f"{tensor.name!r} ends at {offset + length}. Copy or download it again."
        )
    return tensors.Span(str(path), offset, length)


def _resolve(location: str, model_path: Path) -> Path:
    folder = model_path.absolute().parent
    path = Path(os.path.realpath(folder / location))
    # Hugging Face's cache holds links from `REPO/snapshots/...` to blobs elsewhere in the cache.
    caches = [
        parent.parent.parent
        for parent in folder.parents
        if parent.name == "snapshots" and parent.parent.name.startswith("models--")
    ]
    homes = [folder, model_path.resolve().parent, *caches]
    climbs = PureWindowsPath(location).anchor or os.path.normpath(location).split(os.sep)[0] == ".."  # noqa: PTH206
    if climbs or not any(path.is_relative_to(home.resolve()) for home in homes):
        raise InputError(f"its external data path {location!r} leads outside the model's folder.")
    return path
