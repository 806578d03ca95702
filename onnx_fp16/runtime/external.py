"""Runs a model by a command, which may reach any runtime. docs/runners.md is its contract."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from onnx_fp16.errors import InputError, RunError
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.reader import Loaded

MODEL_FAILS = 65
"""The status by which a runner says that the model does not load or run."""

_LAST_LINES, _LAST_BYTES = 5, 2000


@dataclass(frozen=True)
class ExternalRunner:
    words: Sequence[str]
    method: str = "runner"
    """What a report calls it."""
    label: str = "the runner"
    environment: Mapping[str, str] | None = None

    @property
    def subject(self) -> str:
        return self.label[0].upper() + self.label[1:]

    @classmethod
    def of(cls, command: str) -> ExternalRunner:
        """The user's own. A command that cannot start is refused now, before any slow work."""
        try:
            words = shlex.split(command, posix=os.name == "posix")
        except ValueError as error:
            raise InputError(f"--runner {command!r} cannot be split into words: {str(error).lower()}.") from None
        words = words if os.name == "posix" else [word.strip('"') for word in words]
        if not words or not shutil.which(words[0]):
            raise InputError(f"--runner: there is no program {''.join(words[:1])!r} that can be started.")
        return cls(words)

    @contextmanager
    def run(self, model: Loaded, feeds: Iterable[Feed], parent: Path) -> Iterator[list[Path]]:
        """Yields the file of each feed's outputs. Raises `RunError` if the model is at fault."""
        with tempfile.TemporaryDirectory(dir=parent) as name:
            folders = [Path(name, each) for each in ("model", "feeds", "outputs")]
            for folder in folders:
                folder.mkdir()
            names = [_save(feed, folders[1] / f"{number}.npz") for number, feed in enumerate(feeds)]
            last_words = self._call(_copied(model, folders[0]), *folders[1:], log=Path(name, "log"))
            if missing := [each for each in names if not (folders[2] / each).is_file()]:
                raise InputError(f"{self.subject} exited with 0, but wrote no {missing[0]}. {last_words}".strip())
            yield [folders[2] / each for each in names]

    def _call(self, *paths: Path, log: Path) -> str:
        """Returns the last lines that it printed."""
        with log.open("w+b") as stream:
            try:
                command = [*self.words, *map(str, paths)]
                ended = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=self.environment
                )
            except OSError as error:
                raise InputError(f"{self.words[0]} cannot be started: {error.strerror}.") from None
            stream.seek(max(stream.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
            last_words = "\n".join(stream.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:])
        if ended.returncode == MODEL_FAILS:
            raise RunError(" ".join(last_words.split()).rstrip(".") or "it gave no reason")
        if ended.returncode:
            raise InputError(f"{self.subject} ended with status {ended.returncode}.\n{last_words}".strip())
        return last_words


def refuse_other_than_tensors(model: onnx.ModelProto) -> None:
    """Feeds and outputs travel as .npz files, which hold no sequence, map or optional."""
    kinds = (("input", model.graph.input, ""), ("output", model.graph.output, " --keep-output can drop it."))
    for kind, values, advice in kinds:
        for value in values:
            if value.type.WhichOneof("value") not in ("tensor_type", None):
                raise InputError(f"A runner takes only tensors, and the {kind} {value.name!r} is none.{advice}")


def _copied(model: Loaded, folder: Path) -> Path:
    """A runner gets a copy, so that it can neither change the checked file nor take the files beside it along."""
    assert model.path
    names = {model.path.name}
    if model.data_files:
        graph = onnx.load_model_from_string(model.path.read_bytes())
        entries = (entry for tensor, _ in all_tensors(graph) for entry in tensor.external_data)
        names |= {entry.value for entry in entries if entry.key == "location"}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(model.path.parent / name, folder / name)
    return folder / model.path.name


def _save(feed: Feed, path: Path) -> str:
    arrays = {name: np.asarray(value).astype(str) if value.dtype == object else value for name, value in feed.items()}
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez cannot store an input that is named "file".
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return path.name
