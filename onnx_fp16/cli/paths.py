"""Checks, before any work, that a report or a plan would replace no file that the command reads or writes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from onnx_fp16.errors import InputError

Named = Iterable[str | Path | None]

_MODEL_FILES = ("*config*.json", "tokenizer.json", "vocab.json", "modules.json", "*_tokens*.json", "*_index.json")


def check_side_outputs(
    paths: Sequence[Path], flag: str, *, models: Named, others: Named, source: str | None = None
) -> None:
    """`models` are files or folders that hold graphs. `others` are all other files and folders that are read."""
    graphs, read = [Path(name) for name in models if name], [Path(name) for name in others if name]
    for path in paths:
        if path.is_dir():
            raise InputError(f"{flag}: {path} is a folder.")
        if source and Path(source).is_dir() and path.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(f"{flag}: {path} is in the source folder, which is never changed.")
        taken = [*graphs, *read, *(_files_behind(graphs, read) if path.exists() else ())]
        if any(_is_same(path, other) for other in taken) or any(belongs_to(path, model) for model in graphs):
            raise InputError(f"{flag}: {path} is also an input or the output of this command.")


def belongs_to(path: Path, model: Path) -> bool:
    """Whether this is a tokenizer or configuration file of the model, which is a folder or a graph in one."""
    real = model.resolve()
    is_near = path.resolve().is_relative_to(real)
    if model.is_file():
        is_near = path.exists() and path.resolve().parent in real.parents[:2]
    return is_near and any(fnmatch(path.name, pattern) for pattern in _MODEL_FILES)


def _is_same(path: Path, other: Path) -> bool:
    if path.exists() and os.path.exists(other):  # noqa: PTH110  (Path raises on a long text that was taken for a name)
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)


def _files_behind(models: list[Path], others: list[Path]) -> Iterator[Path]:
    """The files that these names stand for: a graph's external data, and the samples in a folder."""
    from onnx_fp16.samples.given import named_paths
    from onnx_fp16.storage.reader import load
    from onnx_fp16.storage.scratch import scratch_space

    yield from named_paths(others)
    for model in filter(os.path.isfile, models):
        with suppress(InputError), scratch_space() as scratch:  # The command itself says what is wrong with it.
            yield from load(model, scratch).files
