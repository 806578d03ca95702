"""Where each tensor of a checkpoint lies in its safetensors files."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from onnx import TensorProto

from onnx_fp16.storage.tensors import Borrowed, Span

_FLOATS = {"F32": TensorProto.FLOAT, "F16": TensorProto.FLOAT16, "BF16": TensorProto.BFLOAT16}
_LENGTH_BYTES = 8


class Shelved(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    weight: Borrowed | None
    """None unless it holds floats that fp32 holds too."""


def shelved_tensors(shards: Iterable[Path]) -> dict[str, Shelved]:
    """safetensors checks each header, but does not tell the offsets in it."""
    from safetensors import safe_open

    found = {}
    for file in shards:
        with safe_open(file, "np"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))
            base = stream.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            where, element = Span(str(file.resolve()), base + start, end - start), _FLOATS.get(entry["dtype"])
            found[name] = Shelved(file, tuple(entry["shape"]), Borrowed(where, element) if element else None)
    return found
