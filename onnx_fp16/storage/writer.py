"""Writes a model, streaming each reference from its file."""

from __future__ import annotations

import io
import shutil
from collections.abc import Sized
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from onnx import ModelProto, TensorProto

from onnx_fp16.errors import InputError
from onnx_fp16.progress import advance
from onnx_fp16.storage import tensors, wire
from onnx_fp16.storage.contents import all_tensors

MAX_INLINE_BYTES = 2**31 - 2**20
"""Protobuf reads no message of 2 GiB."""

_PAGE, _WINDOWS_GRANULE = 4096, 65536  # Offsets at which a runtime can map a tensor into memory.


@dataclass(frozen=True)
class _Bulk:
    """Stands for a reference's bytes among the pieces of a file."""

    tensor: TensorProto

    def __len__(self) -> int:
        return tensors.byte_size(self.tensor)


def data_path(model_path: Path) -> Path:
    return model_path.with_name(model_path.name + "_data")


def write(model: ModelProto, path: Path, external_data: bool = False) -> int:
    """Write `path`, and its data file if asked for or needed. Returns the bytes written."""
    size = stored_size(model)
    require_room(path, size, path.name)
    data_path(path).unlink(missing_ok=True)
    if not external_data and size <= MAX_INLINE_BYTES:
        return _write_pieces(_inline_pieces(model), path)
    outline, pieces = _external_pieces(model, data_path(path).name)
    written = _write_pieces(pieces, data_path(path)) if pieces else 0
    return written + _write_pieces([outline.SerializeToString()], path)


def require_room(path: Path, size: int, purpose: str) -> None:
    """For so many bytes at `path`, whose folder need not exist yet."""
    free = shutil.disk_usage(next(each for each in (path, *path.absolute().parents) if each.is_dir())).free
    if size > free:
        raise InputError(
            f"Not enough disk space for {purpose}: it needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free."
        )


def in_memory(model: ModelProto) -> ModelProto:
    """A copy of the model that holds all its tensors."""
    whole = ModelProto()
    whole.CopyFrom(model)
    for tensor, _ in all_tensors(whole):
        tensors.inline(tensor)
    return whole


def stored_size(model: ModelProto) -> int:
    references = (tensor for tensor, _ in all_tensors(model) if tensors.is_reference(tensor))
    return model.ByteSize() + sum(map(tensors.byte_size, references))


def _inline_pieces(model: ModelProto) -> list[Sized]:
    data = model.SerializeToString()

    def may_hold_reference(field: wire.Field) -> bool:
        return data.find(b"location", field.start, field.end) >= 0

    def with_bulk(start: int, end: int) -> list[Sized]:
        tensor = TensorProto.FromString(data[start:end])
        if not tensors.is_reference(tensor):
            return [data[start:end]]
        bulk = _Bulk(TensorProto.FromString(data[start:end]))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        return [tensor.SerializeToString(), wire.header(TensorProto.RAW_DATA_FIELD_NUMBER, len(bulk)), bulk]

    return wire.rewrite_tensors(io.BytesIO(data), len(data), may_hold_reference, with_bulk)


def _external_pieces(model: ModelProto, location: str) -> tuple[ModelProto, list[Sized]]:
    outline = ModelProto()
    outline.CopyFrom(model)
    pieces: list[Sized] = []
    offset = 0
    for (original, may_refer), (tensor, _) in zip(all_tensors(model), all_tensors(outline), strict=True):
        if may_refer and tensor.data_type != TensorProto.STRING and not tensors.is_small(tensor):
            bulk = _Bulk(original)
            padding = bytes(-offset % (_WINDOWS_GRANULE if len(bulk) > 2**20 else _PAGE))
            tensors.refer(tensor, tensors.Span(location, offset + len(padding), len(bulk)))
            pieces += [padding, bulk]
            offset += len(padding) + len(bulk)
    return outline, pieces


def _write_pieces(pieces: list[Sized], path: Path) -> int:
    """Every piece's place is known beforehand, so tensors are converted and written side by side."""
    jobs: list[tuple[int, TensorProto]] = []

    def write_at(job: tuple[int, TensorProto]) -> int:
        with path.open("r+b") as stream:
            stream.seek(job[0])
            return sum(map(stream.write, tensors.chunks(job[1])))

    try:
        with path.open("wb") as stream:
            for piece in pieces:
                if isinstance(piece, bytes):
                    stream.write(piece)
                elif isinstance(piece, _Bulk):
                    for part in tensors.parts(piece.tensor):
                        jobs.append((stream.tell(), part))
                        stream.seek(tensors.byte_size(part), io.SEEK_CUR)
        total = sum(tensors.byte_size(part) for _, part in jobs)
        with tensors.side_by_side(write_at, jobs) as sizes:
            for done in accumulate(sizes):
                advance("write", done, total)
    except OSError as error:
        raise InputError(f"Cannot write {path.name}: {error.strerror or error}.") from None
    return sum(map(len, pieces))
