"""Tensors as streams: references to bytes on disk, read and converted in chunks."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnx_fp16.errors import InputError

SMALL_BYTES = 4096
"""Tensors up to this size are held in memory."""

_SMALL_INDEX_BYTES = 65536  # Shape inference needs lists of sizes in memory.
_CHUNK_BYTES = 1 << 19  # Stays in the processor's cache between reading and converting.
_PART_BYTES = 1 << 24
_TRANSPOSED_BYTES = 1 << 26
_PENDING, _STORED_AS, _TRANSPOSED = "pending_shift", "stored_as", "transposed"

T = TypeVar("T")
R = TypeVar("R")


class Span(NamedTuple):
    """Bytes in a file."""

    path: str
    offset: int
    length: int


class Borrowed(NamedTuple):
    """A weight as a checkpoint holds it. A graph refers to it as an fp32 tensor, of which no copy is ever written."""

    span: Span
    element: int
    is_transposed: bool = False
    """Whether the graph's tensor has the last two axes swapped."""


def is_reference(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def is_pending(tensor: TensorProto) -> bool:
    """Whether the reference is to fp32 values that are yet to be converted."""
    return any(entry.key == _PENDING for entry in tensor.external_data)


def borrowed(tensor: TensorProto) -> Borrowed | None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return Borrowed(span(tensor), int(entries[_STORED_AS]), _TRANSPOSED in entries) if _STORED_AS in entries else None


def borrow(tensor: TensorProto, weight: Borrowed) -> None:
    """Make an fp32 tensor a reference to that weight."""
    refer(tensor, weight.span)
    tensor.external_data.add(key=_STORED_AS, value=str(weight.element))
    if weight.is_transposed:
        tensor.external_data.add(key=_TRANSPOSED, value="1")


def is_small(tensor: TensorProto) -> bool:
    limit = _SMALL_INDEX_BYTES if tensor.data_type == TensorProto.INT64 else SMALL_BYTES
    return byte_size(tensor) <= limit


def element_count(tensor: TensorProto) -> int:
    return math.prod(tensor.dims)


def byte_size(tensor: TensorProto) -> int:
    """The size of the tensor's raw data."""
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return (element_count(tensor) * _bits(dtype) + 7) // 8


def _bits(dtype: np.dtype) -> int:
    packed = {"int2": 2, "int4": 4, "float4": 4, "float6": 6}
    return packed.get(dtype.name.removeprefix("u").partition("_")[0], dtype.itemsize * 8)


def span(tensor: TensorProto) -> Span:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return Span(entries["location"], int(entries["offset"]), int(entries["length"]))


def is_text(path: str) -> bool:
    """Python keeps the bytes of a path that are not UTF-8 as surrogates, which protobuf and onnxruntime refuse."""
    return path.encode(errors="replace").decode() == path


def refer(tensor: TensorProto, where: Span) -> None:
    """Make the tensor a reference to `where`."""
    if not is_text(where.path):
        raise InputError(f"the path {where.path} has bytes that are not UTF-8, which ONNX cannot refer to. Rename it.")
    _clear_data(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in zip(("location", "offset", "length"), where, strict=True):
        tensor.external_data.add(key=key, value=str(value))


def inline(tensor: TensorProto) -> None:
    """Bring a reference's bytes into memory."""
    if is_reference(tensor):
        data = b"".join(bytes(chunk) for chunk in chunks(tensor))
        _clear_data(tensor)
        tensor.raw_data = data


def to_array(tensor: TensorProto) -> np.ndarray:
    """All of the tensor's values. Callers bound its size."""
    if not is_reference(tensor):
        return numpy_helper.to_array(tensor)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if _bits(dtype) == 8 * dtype.itemsize:
        data = bytearray()
        for chunk in chunks(tensor):
            data += chunk
        return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
    loaded = TensorProto()
    loaded.CopyFrom(tensor)
    inline(loaded)
    return numpy_helper.to_array(loaded)


def assign(tensor: TensorProto, values: np.ndarray) -> None:
    """Replace the tensor's values and type; its name and doc string stay."""
    _clear_data(tensor)
    tensor.ClearField("dims")
    tensor.MergeFrom(numpy_helper.from_array(np.asarray(values)))


def convert(tensor: TensorProto, data_type: int, shift: int = 0) -> None:
    """Make an fp32 tensor hold its values times 2**-shift as `data_type`.

    A big tensor only notes this; the work is done chunk by chunk when its bytes are read.
    """
    if not is_reference(tensor):
        assign(tensor, _converted(to_array(tensor), data_type, shift))
    elif shift or data_type != tensor.data_type:
        tensor.data_type = data_type
        tensor.external_data.add(key=_PENDING, value=str(shift))
        if is_small(tensor):
            inline(tensor)


def chunks(tensor: TensorProto, in_order: bool = True) -> Iterator[memoryview]:
    """The tensor's raw data. Each chunk is valid until the next is taken."""
    if not is_reference(tensor):
        yield memoryview(tensor.raw_data or numpy_helper.from_array(to_array(tensor)).raw_data)
        return
    shifts = [int(entry.value) for entry in tensor.external_data if entry.key == _PENDING]
    source = borrowed(tensor) or (Borrowed(span(tensor), TensorProto.FLOAT) if shifts else None)
    if source is None:
        yield from _read(span(tensor))
        return
    dtype = helper.tensor_dtype_to_np_dtype(source.element)
    if source.is_transposed and in_order:
        pieces = _read_transposed(source.span, dtype.itemsize, *tensor.dims[:-3:-1])
    else:
        pieces = _read(source.span)
    for piece in pieces:
        values = np.frombuffer(piece, dtype).astype(np.float32, copy=False)
        yield _converted(values, tensor.data_type, sum(shifts)).view(np.uint8).data


def parts(tensor: TensorProto) -> Iterator[TensorProto]:
    """The tensor as consecutive flat ones, so that threads can share a huge conversion."""
    source = borrowed(tensor)
    if not is_pending(tensor) or (source and source.is_transposed):
        yield tensor
        return
    where = span(tensor)
    width = where.length // element_count(tensor)
    for start in range(0, where.length, _PART_BYTES):
        length = min(_PART_BYTES, where.length - start)
        part = TensorProto(data_type=tensor.data_type, dims=[length // width])
        refer(part, Span(where.path, where.offset + start, length))
        part.external_data.extend(entry for entry in tensor.external_data if entry.key in (_PENDING, _STORED_AS))
        yield part


@contextmanager
def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
    """`map` on a few threads: reading, numpy and writing all release the interpreter's lock."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        yield pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def value_chunks(tensor: TensorProto, in_order: bool = True) -> Iterable[np.ndarray]:
    """The values of a tensor of whole-byte elements, as flat chunks."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return (np.frombuffer(chunk, dtype) for chunk in chunks(tensor, in_order) if len(chunk))


def have_same_bytes(first: Span, second: Span) -> bool:
    pairs = zip(_read(first), _read(second), strict=False)
    return first.length == second.length and all(bytes(one) == bytes(other) for one, other in pairs)


def _converted(values: np.ndarray, data_type: int, shift: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        scaled = np.ldexp(values, -shift) if shift else values
        return np.asarray(scaled, helper.tensor_dtype_to_np_dtype(data_type))


def _read(where: Span, size: int = _CHUNK_BYTES) -> Iterator[memoryview]:
    # Not mmap: mapped pages would count as this process's memory.
    buffer = memoryview(bytearray(min(where.length, size)))
    with Path(where.path).open("rb") as stream:
        stream.seek(where.offset)
        for done in range(0, where.length, size):
            chunk = buffer[: where.length - done]
            if stream.readinto(chunk) != len(chunk):
                raise InputError(f"{where.path} became shorter while it was being read.")
            yield chunk


def _read_transposed(where: Span, width: int, rows: int, columns: int) -> Iterator[memoryview]:
    """Each stored matrix of so many rows and columns is read once for every block of columns that is held."""
    row_bytes, kind = columns * width, np.dtype(f"u{width}")
    held, rows_at_once = max(_TRANSPOSED_BYTES // (rows * width), 1), max(_CHUNK_BYTES // row_bytes, 32)
    for start in range(where.offset, where.offset + where.length, rows * row_bytes):
        for first in range(0, columns, held):
            block = np.empty((min(held, columns - first), rows), kind)
            for at, chunk in enumerate(_read(Span(where.path, start, rows * row_bytes), rows_at_once * row_bytes)):
                some = np.frombuffer(chunk, kind).reshape(-1, columns)[:, first : first + held]
                block[:, at * rows_at_once : (at + 1) * rows_at_once] = some.T
            data = block.reshape(-1).view(np.uint8).data
            yield from (data[done : done + _CHUNK_BYTES] for done in range(0, len(data), _CHUNK_BYTES))


def _clear_data(tensor: TensorProto) -> None:
    typed = ("float_data", "int32_data", "int64_data", "uint64_data", "double_data", "string_data")
    for name in (*typed, "raw_data", "external_data", "data_location"):
        tensor.ClearField(name)  # type: ignore[arg-type,unused-ignore]
