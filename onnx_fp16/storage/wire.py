"""Rewrites the tensors of a serialised model without parsing it.

Protobuf's own parser and serialiser need the whole message in memory, weights included.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from typing import Any, BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_MESSAGE_DEPTH = 100  # protobuf's own limit
_MAX_SCALAR_RUN = 4096


class TooDeepError(DecodeError):
    """Messages are nested beyond what protobuf parses."""


class Field(NamedTuple):
    """Where a field's tag starts, and where its content starts and ends."""

    number: int
    delimited: bool
    head: int
    start: int
    end: int


def fields(stream: BinaryIO, start: int, end: int, descriptor: Any) -> Iterator[Field]:
    """The fields of a message, up to a long run of scalars, which would be slow to walk."""
    scalars = 0
    while start < end and scalars < _MAX_SCALAR_RUN:
        stream.seek(start)
        number, kind = divmod(_read_varint(stream), 8)
        if kind == _VARINT:
            _read_varint(stream)
            length = 0
        elif kind == _DELIMITED:
            length = _read_varint(stream)
        elif kind in _FIXED_WIDTHS:
            length = _FIXED_WIDTHS[kind]
        else:
            raise DecodeError(f"no protobuf field starts at byte {start}")
        content = stream.tell()
        if content + length > end:
            raise DecodeError(f"the field at byte {start} lacks its last {content + length - end} bytes")
        scalars = 0 if _message_type(descriptor, number) else scalars + 1
        yield Field(number, kind == _DELIMITED, start, content, content + length)
        start = content + length


def rewrite_tensors(
    stream: BinaryIO,
    size: int,
    enter: Callable[[Field], bool],
    rewrite: Callable[[int, int], list[Sized]],
) -> list[Sized]:
    """The pieces of the model, where `rewrite` gives those of each tensor that `enter` leads to."""

    def message(start: int, end: int, descriptor: Any, depth: int) -> list[Sized]:
        if descriptor is onnx.TensorProto.DESCRIPTOR:
            return rewrite(start, end)
        if depth > _MAX_MESSAGE_DEPTH:
            raise TooDeepError
        pieces: list[Sized] = []
        copied = start
        for field in fields(stream, start, end, descriptor):
            inner = _message_type(descriptor, field.number)
            if inner and field.delimited and enter(field):
                content = message(field.start, field.end, inner, depth + 1)
                pieces += [read(stream, copied, field.head), header(field.number, sum(map(len, content)))]
                pieces += content
                copied = field.end
        return [*pieces, read(stream, copied, end)]

    return message(0, size, onnx.ModelProto.DESCRIPTOR, 0)


def header(number: int, length: int) -> bytes:
    """What precedes the content of a length-delimited field."""
    return _varint(number * 8 + _DELIMITED) + _varint(length)


def read(stream: BinaryIO, start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def _message_type(descriptor: Any, number: int) -> Any:
    field = descriptor.fields_by_number.get(number) if number < 2**29 else None
    return field.message_type if field else None


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError(f"the number before byte {stream.tell()} does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
