"""The register of the user's files in one call: those that it reads, and those that it is going to write.

Every reader notes here what it opens, and every writer reserves its path here first. Whichever of the two comes
second is refused, so no output can replace an input, however that input was found. Files are compared by what they
are and not by their names, which sees through symbolic links, hard links and letter case.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from onnx_fp16.errors import InputError

_LARGEST_OWN_FILE = 2**28  # No plan or report is larger, so a larger file is not read in order to find out.

_Identity = tuple[int, int] | str
"""A file's device and inode, or its real path if it does not exist."""


@dataclass
class Files:
    force: bool
    """Whether an output may replace any file that the call does not read."""
    read: dict[_Identity, Path] = field(default_factory=dict)
    reserved: dict[_Identity, tuple[Path, str]] = field(default_factory=dict)
    """Each output, with what the user asked for it by, such as `--report`."""
    source_folders: list[Path] = field(default_factory=list)


_current: ContextVar[Files | None] = ContextVar("files_of_this_call", default=None)


@contextmanager
def register(force: bool = False) -> Iterator[None]:
    """Keep a register within the block. If a command keeps one already, the functions that it calls share that."""
    token = _current.set(_current.get() or Files(force))
    try:
        yield
    finally:
        _current.reset(token)


def note_read(*paths: str | os.PathLike[str]) -> None:
    if files := _current.get():
        for path in map(Path, paths):
            identity = _identity(path)
            files.read[identity] = path
            if identity in files.reserved:
                raise _replaces_an_input(*files.reserved[identity])


def note_source_folder(folder: Path) -> None:
    """Nothing may be written in this folder, not even a new file."""
    if files := _current.get():
        files.source_folders.append(Path(os.path.realpath(folder)))
        for path, purpose in files.reserved.values():
            _refuse_in_source_folder(files, path, purpose)


def reserve(path: Path, purpose: str, is_replaceable: Callable[[Path], bool] = lambda _: False) -> None:
    """Refuse `path` as an output unless writing it loses nothing, or only what the user agreed to lose.

    Without `force`, a file that is there already must be one that `is_replaceable`.
    """
    files, identity = _current.get(), _identity(path)
    assert files, "whoever writes keeps a register"
    if identity in files.read and _identity(files.read[identity]) == identity:  # A deleted file's inode is reused.
        raise _replaces_an_input(path, purpose)
    _refuse_in_source_folder(files, path, purpose)
    is_new = identity not in files.reserved
    _, other = files.reserved.setdefault(identity, (path, purpose))
    if other != purpose:
        raise InputError(f"{purpose}: {path} is also an input or the output of this command ({other}). Choose another.")

    nearest = next((parent for parent in path.parents if os.path.lexists(parent)), None)
    if nearest and not nearest.is_dir():
        raise InputError(f"{purpose}: Cannot write {path}, because {nearest} is not a folder.")
    if path.exists() and not path.is_file():
        raise InputError(f"{purpose}: {path} is a folder or a device; the path of a file is needed.")
    if is_new and os.path.lexists(path) and not files.force and not (path.is_file() and is_replaceable(path)):
        raise InputError(f"{purpose}: {path} already exists. Use --force (force=True) to replace it.")


def json_with(*keys: str) -> Callable[[Path], bool]:
    """A test for `reserve` that accepts a JSON object with these keys, and an empty file."""

    def is_of_that_kind(path: Path) -> bool:
        content = None
        with suppress(OSError, ValueError, RecursionError):
            content = json.loads(path.read_bytes()) if path.stat().st_size <= _LARGEST_OWN_FILE else None
        return not path.stat().st_size or (isinstance(content, dict) and content.keys() >= set(keys))

    return is_of_that_kind


def text_with(pattern: bytes) -> Callable[[Path], bool]:
    """The same for a file in which this regular expression is found."""
    return lambda path: (
        not path.stat().st_size
        or (path.stat().st_size <= _LARGEST_OWN_FILE and bool(re.search(pattern, path.read_bytes())))
    )


def _identity(path: Path) -> _Identity:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return os.path.realpath(str(path).replace("\0", ""))
    return status.st_dev, status.st_ino


def _replaces_an_input(path: Path, purpose: str) -> InputError:
    return InputError(f"{purpose}: {path} is one of the source files, which are never changed. Choose another.")


def _refuse_in_source_folder(files: Files, path: Path, purpose: str) -> None:
    if any(Path(os.path.realpath(path.parent)).is_relative_to(folder) for folder in files.source_folders):
        raise InputError(f"{purpose}: {path} is in the source folder, which is never changed. Choose another.")
