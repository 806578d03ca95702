"""A model in memory, in the form in which it is sent to the worker process."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from onnx_fp16.graph import edit
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.scratch import Scratch


class Portable(NamedTuple):
    serialised: bytes
    folder: str | None = None
    """The folder that its references to big tensors are relative to."""


def portable(model: ModelProto, scratch: Scratch) -> Portable:
    """onnxruntime reads external data only from under one folder, so this finds one that holds it all."""
    model = edit.copy(model)
    scratch.settle(model)
    references = [tensor for tensor, _ in all_tensors(model) if tensors.is_reference(tensor)]
    if not references:
        return Portable(model.SerializeToString())
    drives = {Path(tensors.span(tensor).path).anchor for tensor in references}
    if len(drives) > 1:
        for tensor in references:
            scratch.spill(tensor)
    folder = os.path.commonpath({Path(tensors.span(tensor).path).parent for tensor in references})
    for tensor in references:
        where = tensors.span(tensor)
        tensors.refer(tensor, where._replace(path=os.path.relpath(where.path, folder)))
    return Portable(model.SerializeToString(), folder)
