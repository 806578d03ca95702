"""A temporary folder for the big tensors that a run computes."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from onnx import ModelProto, TensorProto, numpy_helper

from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors

_ALIGNMENT = 64
_PREFIX, _LOCK, _WAS_LOCKED = "onnx-fp16-", ".lock", ".was-locked"

_open_folders: set[Path] = set()


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settled: dict[tuple[object, ...], tensors.Span] = {}
        self._derived: dict[Hashable, bytes] = {}

    def tensor(self, values: np.ndarray, name: str) -> TensorProto:
        """A tensor of these values, on disk if it is big."""
        tensor = numpy_helper.from_array(np.asarray(values), name)
        self.spill(tensor)
        return TensorProto.FromString(tensor.SerializeToString())  # A message never gives memory back.

    def spill(self, tensor: TensorProto) -> None:
        """Move a big tensor out of memory."""
        if tensor.data_type != TensorProto.STRING and not tensors.is_small(tensor):
            tensors.refer(tensor, self._append(tensor))

    def settle(self, model: ModelProto) -> None:
        """Carry out the model's pending conversions, each once a run, so that it can be run."""
        for tensor, _ in all_tensors(model):
            if tensors.is_pending(tensor):
                key = (tensor.data_type, *(entry.value for entry in tensor.external_data))
                if key not in self._settled:
                    self._settled[key] = self._append(tensor)
                tensors.refer(tensor, self._settled[key])

    def derived(self, tensor: TensorProto, how: Hashable, derive: Callable[[np.ndarray], np.ndarray]) -> TensorProto:
        """A new tensor that `derive` makes from this one. For a big one and the same `how`, that is done once a run."""
        if not tensors.is_reference(tensor):
            return self.tensor(derive(tensors.to_array(tensor)), tensor.name)
        key = (how, tensor.data_type, *tensor.dims, *(entry.value for entry in tensor.external_data))
        if key not in self._derived:
            self._derived[key] = self.tensor(derive(tensors.to_array(tensor)), tensor.name).SerializeToString()
        return TensorProto.FromString(self._derived[key])

    def widen(self, tensor: TensorProto) -> None:
        """Make a reference to half-precision values one to the same values in fp32."""
        where = self._write(chunk.astype("<f4").data for chunk in tensors.value_chunks(tensor))
        tensors.refer(tensor, where)
        tensor.data_type = TensorProto.FLOAT

    def _append(self, tensor: TensorProto) -> tensors.Span:
        return self._write(tensors.chunks(tensor))

    def _write(self, chunks: Iterable[memoryview]) -> tensors.Span:
        path = self.folder / "tensors"
        with path.open("ab") as stream:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            offset = stream.tell()
            for chunk in chunks:
                stream.write(chunk)
            return tensors.Span(str(path), offset, stream.tell() - offset)


@contextmanager
def scratch_space() -> Iterator[Scratch]:
    """A run holds its folder's lock for as long as it lives, which is how the next run tells what a killed one left."""
    _clear_abandoned_folders()
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, _LOCK)),
    ):
        Path(name, _WAS_LOCKED).touch()
        folder = Path(name).resolve()
        _open_folders.add(folder)
        try:
            yield Scratch(folder)
        finally:
            _open_folders.discard(folder)


def is_own(path: Path) -> bool:
    """Whether this process wrote the file. Only such a graph may refer to weights outside its folder."""
    return not _open_folders.isdisjoint(path.resolve().parents)


def _clear_abandoned_folders() -> None:
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_WAS_LOCKED}"):
        with suppress(OSError):  # The run is alive, or another user's.
            if not mark.parent.is_symlink():
                with FileLock(mark.with_name(_LOCK), timeout=0):
                    mark.unlink()
                shutil.rmtree(mark.parent, ignore_errors=True)
