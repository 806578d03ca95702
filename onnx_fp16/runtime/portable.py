"""A model in the form in which it is sent to the worker process."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from onnx_fp16.graph import edit
from onnx_fp16.runtime.time_limits import Bulk
from onnx_fp16.runtime.weights import Widened, take_borrowed
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.storage.scratch import Scratch


class Portable(NamedTuple):
    source: bytes | str
    """The serialised model, or the path of its file."""
    folder: str | None = None
    """The folder that its references to big tensors are relative to."""
    bulk: Bulk = Bulk()
    widened: Sequence[Widened] = ()


def as_written(file: Loaded, scratch: Scratch) -> Portable:
    """The file itself, if onnxruntime can be given its path, and otherwise its graph as it stands.

    It cannot where the data lies outside the graph's real folder, as in Hugging Face's cache, or where the path is
    not text.
    """
    if file.path and tensors.is_text(str(path := file.path.absolute())):
        home = path.resolve().parent
        borrows = any(map(tensors.borrowed, file.model.graph.initializer))
        if not borrows and all(data.is_relative_to(home) for data in file.data_files):
            return Portable(str(path), bulk=Bulk.of(file.model))
    return portable(file.model, scratch)


def portable(model: ModelProto, scratch: Scratch) -> Portable:
    """onnxruntime reads external data only from under one folder, so this finds one that holds it all."""
    model = edit.copy(model)
    scratch.settle(model)
    bulk, widened = Bulk.of(model), take_borrowed(model)
    references = [tensor for tensor, _ in all_tensors(model) if tensors.is_reference(tensor)]
    if not references:
        return Portable(model.SerializeToString(), None, bulk, widened)
    paths = {tensors.span(tensor).path for tensor in references}
    if len({Path(path).anchor for path in paths}) > 1:  # They lie on several drives.
        for tensor in references:
            scratch.spill(tensor)
        paths = {tensors.span(tensor).path for tensor in references}
    folder = os.path.commonpath({Path(path).parent for path in paths})
    relative = {path: os.path.relpath(path, folder) for path in paths}
    for tensor in references:
        where = tensors.span(tensor)
        tensors.refer(tensor, where._replace(path=relative[where.path]))
    return Portable(model.SerializeToString(), folder, bulk, widened)
