"""Opens a model folder, and for a Hugging Face id first downloads the files that the model consists of."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from onnx_fp16.errors import InputError
from onnx_fp16.progress import advance
from onnx_fp16.storage import hub
from onnx_fp16.storage.folder import INCOMPLETE, ModelFolder, is_fp32_graph, no_model
from onnx_fp16.storage.reader import Loaded, load
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.storage.writer import require_room

_MODEL_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?")
_FILE_SUFFIXES = (".onnx", ".ort", ".pb", ".pt", ".pth", ".bin", ".safetensors")
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.spm")
_SMALL_FILES = (
    *("*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.jinja", "*.tiktoken", "*.codes", "*.tokenizer", "*.py"),
    *("LICENSE*", "NOTICE*"),
)


def is_folder_source(model: object) -> bool:
    """Whether this is a folder, or can only be a Hugging Face id."""
    if not isinstance(model, str | os.PathLike):
        return False
    text = os.fspath(model)
    if os.path.lexists(text):
        return Path(text).is_dir()
    return isinstance(model, str) and bool(_MODEL_ID.fullmatch(text)) and not text.lower().endswith(_FILE_SUFFIXES)


def open_folder(
    source: str, revision: str | None = None, before_weights: Callable[[ModelFolder], None] = lambda _: None
) -> ModelFolder:
    """The folder `source`, or else the Hugging Face model of that id. `before_weights` may refuse their download."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return _whole(_download(source, revision, before_weights))
    if revision:
        raise InputError(f"--revision is for a Hugging Face id, and {source} is a folder on this machine.")
    return _whole(ModelFolder(path, source))


def open_converted(source: str) -> ModelFolder:
    """A folder that a conversion wrote, which is never fetched."""
    path = Path(source).expanduser()
    if not path.is_dir():
        raise InputError(f"There is no file or folder {source}. A file on Hugging Face is {hub.PREFIX}OWNER/REPO/PATH.")
    return _whole(ModelFolder(path, source))


def small_files_of(source: str) -> ModelFolder:
    """The folder `source`, or else the Hugging Face model of that id without its weights."""
    path = Path(source).expanduser()
    if not path.is_dir():
        try:
            _check_id(source)
            path, _ = hub.snapshot(source, None, _SMALL_FILES)
        except InputError as error:
            known = "yolo, imagenet, unit, a folder, a Hugging Face id or FILE.py:NAME"
            raise InputError(f"--preprocess takes {known}, and {source!r} is none of these: {error}") from None
    return ModelFolder(path, source)


def folders_beside(file: Loaded) -> list[ModelFolder]:
    """Where a graph's other files may be: it often lies in a subfolder called `onnx`."""
    if not file.path:
        return []
    if file.name.startswith(hub.PREFIX):
        address = hub.Address.parse(file.name)
        above = posixpath.dirname(posixpath.dirname(address.path))
        hub.snapshot(address.repository, address.revision, [posixpath.join(above, each) for each in _COMPANIONS])
    beside = Path(os.path.abspath(file.path)).parent  # noqa: PTH100  # A hub file is a link into a store.
    return [ModelFolder(path, str(path)) for path in (beside, beside.parent)]


def _whole(folder: ModelFolder) -> ModelFolder:
    if (folder.path / INCOMPLETE).exists():
        raise InputError(
            f"{folder.name} is incomplete: the run that wrote it was killed. {INCOMPLETE} there lists the files."
        )
    folder.note_as_read()
    return folder


def converted_graphs(source: str) -> dict[str, Path]:
    """Every ONNX file in that folder, by its path there."""
    folder = open_converted(source)
    graphs = {path.relative_to(folder.path).as_posix(): path for path in folder.all_graphs()}
    if not graphs:
        raise InputError(f"{source} holds no .onnx file.")
    return graphs


def _download(model_id: str, revision: str | None, before_weights: Callable[[ModelFolder], None]) -> ModelFolder:
    """The small files come first, since they say which weights belong to the model."""
    _check_id(model_id)
    advance(f"fetch {model_id}")
    try:
        path, names = hub.snapshot(model_id, revision, _SMALL_FILES)
    except InputError as error:
        raise InputError(f"{model_id} is not a folder, and onnx-fp16 {error}") from None
    folder, commit = ModelFolder(path, model_id), hub.revision_of(path) or revision

    def on_hub(paths: list[Path]) -> list[hub.Address]:
        wanted = [path.relative_to(folder.path).as_posix() for path in paths if path.suffix == ".safetensors"]
        return [hub.Address(model_id, commit, name) for name in wanted if name in names]

    if weights := on_hub(folder.weight_files()):
        heads = on_hub([folder.path / module / "model.safetensors" for module in folder.modules[1:]])
        if missing := [address for address in weights if not (folder.path / address.path).exists()]:
            before_weights(folder)
            require_room(folder.path, sum(map(hub.size_of, missing)), f"the download of {model_id}")
        for address in (*weights, *heads):
            hub.download(address)
    elif graphs := list(filter(is_fp32_graph, names)):
        with scratch_space() as scratch:
            for graph in graphs:  # Loading a graph fetches the data files that it names.
                load(str(hub.Address(model_id, commit, graph)), scratch)
    else:
        raise no_model(model_id, names)
    return folder


def _check_id(model_id: str) -> None:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(model_id)
    except HFValidationError:
        raise InputError(f"{model_id} is neither a folder nor a Hugging Face model id.") from None
