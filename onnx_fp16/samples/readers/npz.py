"""numpy's `.npz` archives, read whole or a few rows at a time. Pickled arrays are never loaded."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.report.text import size_text
from onnx_fp16.runtime.memory import available_bytes

_STREAMED_BYTES = 2**25

CheckShapes = Callable[[dict[str, tuple[int, ...]]], None]


def npz_files(folder: Path) -> list[Path]:
    """The archives directly in the folder, apart from hidden ones."""
    return sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() == ".npz")


def read_npz(path: Path, check_shapes: CheckShapes | None = None) -> dict[str, np.ndarray]:
    """`check_shapes` may refuse the archive by its headers, before a small file has been unpacked into a huge one."""
    files.note_read(path)
    try:
        return _read_whole(path, check_shapes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the archive's arrays. Those of a big one stay on disk, as `Rows`. Errors in the block name the file."""
    files.note_read(path)
    with ExitStack() as streams:
        try:
            yield _left_on_disk(path, streams) or _read_whole(path)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InputError(f"{path}: is damaged: {error}.") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


class Rows:
    """An array in an archive, read a range of rows at a time."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.shape, by_column, self._dtype = _header(stream)
        if by_column or self._dtype.hasobject:
            raise ValueError("its rows are not stored one after another")
        self.ndim, self._stream, self._start = len(self.shape), stream, stream.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        width = math.prod(self.shape[1:]) * self._dtype.itemsize
        if self._stream.tell() != self._start + start * width:
            self._stream.seek(self._start + start * width)
        data = self._stream.read((stop - start) * width)
        if len(data) != (stop - start) * width:
            raise EOFError("an array is cut short")
        return np.frombuffer(data, self._dtype).reshape((stop - start, *self.shape[1:]) if self.shape else ())


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    return read(stream)


def _shapes(archive: zipfile.ZipFile) -> dict[str, tuple[int, ...]]:
    """From the headers alone. Each must agree with the size of its data, and all must fit into memory."""
    shapes = {}
    for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as stream:
            shapes[name], _, dtype = _header(stream)
        if dtype.hasobject:
            raise ValueError(f"{name!r} is pickled")
        if math.prod(shapes[name]) * dtype.itemsize > member.file_size:
            raise ValueError(f"{name!r} has less data than its shape {list(shapes[name])} needs")
    if (size := sum(member.file_size for member in archive.infolist())) > available_bytes():
        raise InputError(f"unpacks to {size_text(size)}, which is more than this machine's free memory.")
    return shapes


def _read_whole(path: Path, check_shapes: CheckShapes | None = None) -> dict[str, np.ndarray]:
    advice = "Save it with numpy.savez(path, input_name=array, ...)"
    try:
        with path.open("rb") as stream:
            if not zipfile.is_zipfile(stream):
                raise InputError(f"is not an .npz file, or is cut short. {advice}.")
            with zipfile.ZipFile(stream) as packed:
                shapes = _shapes(packed)
            if check_shapes:
                check_shapes(shapes)
            stream.seek(0)
            with np.load(stream, allow_pickle=False) as archive:
                arrays = dict(archive)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}.") from None
    except (ValueError, EOFError, OverflowError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        cause = "holds pickled objects, which are never loaded" if "pickle" in str(error) else f"is damaged: {error}"
        raise InputError(f"{cause}. {advice}.") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"is a zip archive of something other than arrays. {advice}.")
    return arrays


def _left_on_disk(path: Path, streams: ExitStack) -> dict[str, Rows] | None:
    """None if the archive is small, or cannot be read by rows. Reading it whole then works, or says what is wrong."""
    with suppress(OSError, ValueError, RuntimeError, zipfile.BadZipFile):
        archive = streams.enter_context(zipfile.ZipFile(path))
        if sum(member.file_size for member in archive.infolist()) > _STREAMED_BYTES:
            return {
                name.removesuffix(".npy"): Rows(streams.enter_context(archive.open(name)))
                for name in archive.namelist()
            }
    return None


def read_npy(path: Path) -> np.ndarray:
    """It stays on disk until it is used."""
    files.note_read(path)
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}.") from None
    except (ValueError, EOFError, TokenError) as error:
        raise InputError(f"{path}: is not an array of numbers as numpy.save writes it: {error}") from None
    if not isinstance(array, np.ndarray):
        raise InputError(f"{path}: is an .npz archive. Rename it.")
    return array
