"""Reads a model's graph, and leaves its big tensors where they are."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, cast

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.storage import external, hub, tensors, wire
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.scratch import Scratch, is_own

ModelSource = str | os.PathLike[str] | ModelProto

MAX_NESTING = 30
"""Levels of subgraphs. Protobuf itself parses no more than 31."""

TOO_DEEP = f"its subgraphs are nested more than {MAX_NESTING} levels deep, which is the limit."

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"<": "an HTML or XML page. Download the model file itself",
    b"PK\x03\x04": "a zip archive, such as a torch checkpoint. Export it to ONNX first",
    b"\x80": "a pickle, such as a torch checkpoint. Export it to ONNX first",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"\x89HDF": "an HDF5 file, such as a Keras checkpoint. Export it to ONNX first",
    b"GGUF": "a GGUF file",
    b"{": "JSON text",
}
# Packed floats are laid out just as raw data is.
_BULK_FIELDS = {
    TensorProto.RAW_DATA_FIELD_NUMBER: None,
    TensorProto.FLOAT_DATA_FIELD_NUMBER: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}


@dataclass(frozen=True)
class Loaded:
    model: ModelProto
    name: str
    """What messages call it."""
    size: int
    """Bytes, external data included."""
    path: Path | None = None
    data_files: frozenset[Path] = frozenset()
    stamps: Mapping[Path, object] = field(default_factory=dict)
    """What each file's metadata was when it was read."""

    @property
    def files(self) -> frozenset[Path]:
        return self.data_files | ({self.path} if self.path else set())

    def check_unchanged(self) -> None:
        """Weights are read from their files long after the graph, so a file that changes would mix two models."""
        check_unchanged(self.stamps)


def stamps_of(paths: Iterable[Path]) -> dict[Path, object]:
    return {path: _stamp(path) for path in paths if path.exists()}


def check_unchanged(stamps: Mapping[Path, object]) -> None:
    for path, stamp in stamps.items():
        if not path.exists() or _stamp(path) != stamp:
            raise InputError(f"{path} changed while it was being read. Run again once it is complete.")


def load(source: ModelSource, scratch: Scratch) -> Loaded:
    """Read a file, an `hf://` address or a copy of a ModelProto."""
    if not isinstance(source, str | os.PathLike | ModelProto):
        raise InputError(f"A model must be a path or an onnx.ModelProto, not {type(source).__name__}.")
    name = "the ModelProto" if isinstance(source, ModelProto) else os.fspath(source)
    try:
        if isinstance(source, ModelProto):
            return _from_memory(source, name, scratch)
        loaded = _from_file(hub.local_path(name), name)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror or error}.") from None
    files.note_read(*loaded.files)
    return loaded


def _from_memory(source: ModelProto, name: str, scratch: Scratch) -> Loaded:
    model = ModelProto()
    model.CopyFrom(source)
    _require_graph(model)
    spilled = 0
    for tensor, may_refer in all_tensors(model):
        if tensors.is_reference(tensor):
            raise InputError(f"the external data of {tensor.name!r} is not loaded. Pass the model's path.")
        _check(tensor, None)
        if may_refer:
            scratch.spill(tensor)
            spilled += tensors.byte_size(tensor) if tensors.is_reference(tensor) else 0
    data = model.SerializeToString()
    try:
        return Loaded(ModelProto.FromString(data), name, len(data) + spilled)
    except DecodeError:
        raise InputError(TOO_DEEP) from None


def _from_file(path: Path, name: str) -> Loaded:
    if path.is_dir():
        raise InputError("is a folder; an .onnx file is needed here.")
    stamps = {path: _stamp(path)}
    size = path.stat().st_size
    if not size:
        raise InputError("the file is empty.")
    marker = secrets.token_hex(8)  # A file cannot forge it, and so cannot skip the checks on paths.
    with path.open("rb") as stream:
        try:
            model = _parse(stream, size, marker)
            _require_graph(model)
        except (DecodeError, InputError) as error:
            raise _diagnose(wire.read(stream, 0, 256), error) from None
    real, data_files, may_borrow = str(path.resolve()), set(), is_own(path)
    for tensor, may_refer in all_tensors(model):
        _check_type(tensor)
        if may_borrow and (weight := tensors.borrowed(tensor)):
            stamps.setdefault(Path(weight.span.path), _stamp(Path(weight.span.path)))
            size += tensors.byte_size(tensor)
            continue
        where = None
        if tensors.is_reference(tensor):
            where = external.locate(tensor, path, name)
            if (data_file := Path(where.path)) not in data_files:
                data_files.add(data_file)
                stamps.setdefault(data_file, _stamp(data_file))
        elif tensor.external_data and tensor.external_data[-1].key == marker:
            number, offset, length = map(int, tensor.external_data[-1].value.split())
            if tensor.data_type not in (_BULK_FIELDS[number] or [tensor.data_type]):
                raise InputError(f"the data of tensor {tensor.name!r} is not of its type.")
            where = tensors.Span(real, offset, length)
        _check(tensor, where)
        del tensor.external_data[:]
        if where:
            tensors.refer(tensor, where)
            if not may_refer or tensors.is_small(tensor):
                tensors.inline(tensor)
    size += sum(file.stat().st_size for file in data_files)
    return Loaded(model, name, size, path, frozenset(data_files), stamps)


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parse(stream: BinaryIO, size: int, marker: str) -> ModelProto:
    def is_big(field: wire.Field) -> bool:
        return field.end - field.start > tensors.SMALL_BYTES

    def without_bulk(start: int, end: int) -> list[Sized]:
        fields = wire.fields(stream, start, end, TensorProto.DESCRIPTOR)
        bulk = [field for field in fields if field.number in _BULK_FIELDS]
        if len(bulk) != 1 or not is_big(bulk[0]):
            return [wire.read(stream, start, end)]
        (field,) = bulk
        note = TensorProto()
        note.external_data.add(key=marker, value=f"{field.number} {field.start} {field.end - field.start}")
        return [wire.read(stream, start, field.head), wire.read(stream, field.end, end), note.SerializeToString()]

    pieces = wire.rewrite_tensors(stream, size, is_big, without_bulk)
    return ModelProto.FromString(b"".join(cast(list[bytes], pieces)))


def _require_graph(model: ModelProto) -> None:
    if not model.graph.output:
        raise InputError("it has no graph with outputs")
    if not model.opset_import:
        raise InputError("it names no opset")


def _diagnose(head: bytes, error: Exception) -> InputError:
    if isinstance(error, wire.TooDeepError) or "MaxDepth" in str(error):
        return InputError(TOO_DEEP)
    for signature, kind in _SIGNATURES.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(signature):
            return InputError(f"is not an ONNX model but {kind}.")
    if head[8:10] == b'{"':
        return InputError("is not an ONNX model but a safetensors checkpoint. Pass the folder that holds it.")
    return InputError(f"is truncated, damaged or not an ONNX model: {error}.")


def _check_type(tensor: TensorProto) -> None:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"tensor {tensor.name!r} has the unknown element type {tensor.data_type}.")
    if any(size < 0 for size in tensor.dims):
        raise InputError(f"tensor {tensor.name!r} has negative dimensions {list(tensor.dims)}.")


def _check(tensor: TensorProto, where: tensors.Span | None) -> None:
    _check_type(tensor)
    problem = f"the dimensions {list(tensor.dims)} of tensor {tensor.name!r} disagree with its data"
    if where or tensor.HasField("raw_data"):
        held, needed = where.length if where else len(tensor.raw_data), tensors.byte_size(tensor)
        if held != needed:
            raise InputError(f"{problem}: they need {needed} bytes, and it has {held}.")
        if needed:
            return
    try:
        tensors.to_array(tensor)
    except UnicodeDecodeError:
        pass  # ONNX's strings are bytes.
    except (ValueError, TypeError, OverflowError, MemoryError) as error:
        raise InputError(f"{problem}: {error}.") from None
