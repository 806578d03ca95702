"""A model folder, local or fetched from Hugging Face: what it holds."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx_fp16.errors import InputError, warn
from onnx_fp16.libraries import explained, quietly
from onnx_fp16.progress import advance

_CHECKPOINTS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_COMPANION_SUFFIXES = (".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".codes", ".py")
_NOT_COMPANIONS = re.compile(r"\.index\.json$|^(ort|quantize)_config\.json$")
_ALREADY_REDUCED = re.compile(r"_(fp16|quantized|q?u?int8\w*|q\d(f16)?|bnb4|O4)$")


@dataclass(frozen=True)
class ModelFolder:
    """A checkpoint to export, or ONNX graphs to convert, with their tokenizer and configuration files."""

    path: Path
    name: str
    """What the user called it."""

    @classmethod
    def open(cls, source: str | Path) -> ModelFolder:
        """The folder `source`, or else the Hugging Face model of that id."""
        path = Path(source).expanduser()
        return cls(path if path.is_dir() else _download(str(source)), str(source))

    def read_json(self, name: str, expected: type = dict) -> Any:
        """The content of a JSON file, which is empty if there is no such file."""
        path = self.path / name
        if not path.is_file():
            return expected()
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not plain UTF-8 JSON: {error}") from error
        if not isinstance(content, expected):
            raise InputError(f"{path} should hold a {expected.__name__}, not a {type(content).__name__}.")
        return content

    @cached_property
    def modules(self) -> list[str]:
        """The folders of its sentence-transformers modules, in order. The backbone's is usually empty."""
        paths: list[str] = []
        for entry in self.read_json("modules.json", list):
            path = entry.get("path") if isinstance(entry, dict) else None
            if not isinstance(path, str) or Path(path).anchor or ".." in Path(path).parts:
                raise InputError(f"{self.path / 'modules.json'}: {entry} needs a path inside the folder.")
            paths.append(path)
        return paths

    @property
    def is_sentence_model(self) -> bool:
        # Rerankers and sparse encoders have modules too, but no sentence embedding.
        kind = self.read_json("config_sentence_transformers.json").get("model_type")
        return bool(self.modules) and kind in (None, "SentenceTransformer")

    @property
    def backbone(self) -> Path:
        """The folder of the transformers model and its tokenizer."""
        return self.path / self.modules[0] if self.modules else self.path

    @property
    def config(self) -> dict[str, Any]:
        return self.read_json(str(self.backbone.relative_to(self.path) / "config.json"))

    @property
    def has_checkpoint(self) -> bool:
        return any((self.backbone / name).is_file() for name in _CHECKPOINTS)

    def graphs(self) -> list[Path]:
        """Its fp32 ONNX files."""
        found = [path for path in self._files() if path.suffix.lower() == ".onnx"]
        if reduced := [path.name for path in found if _ALREADY_REDUCED.search(path.stem)]:
            warn(f"Left out, since their names say that they are not fp32: {', '.join(reduced)}.")
        graphs = [path for path in found if not _ALREADY_REDUCED.search(path.stem)]
        if not graphs:
            raise _no_model(self.name, (path.name for path in self._files()))
        return graphs

    def companions(self) -> list[Path]:
        """The files, relative to the folder, that its graphs need beside them."""
        heads = {Path(module) for module in self.modules[1:]}
        # A training run's folder also holds older checkpoints, which are not part of the model.
        homes = {Path(), Path("additional_chat_templates"), *map(Path, self.modules)}
        files = [path.relative_to(self.path) for path in self._files()]
        if self.has_checkpoint:
            files = [file for file in files if file.parent in homes]
        return [f for f in files if _is_companion(f.name) or (f.parent in heads and f.suffix == ".safetensors")]

    def refuse_pickles(self) -> None:
        """Stop before a library falls back to a pickle for some of the weights."""
        index = self.read_json(str(self.backbone.relative_to(self.path) / _CHECKPOINTS[1]))
        shards = map(str, dict(index.get("weight_map") or {}).values())
        if others := sorted(shard for shard in shards if not shard.endswith(".safetensors")):
            raise _no_model(self.name, others)
        for module in self.modules[1:]:
            names = [path.name for path in (self.path / module).glob("*")]
            if "in_features" in self.read_json(f"{module}/config.json"):
                names.append("pytorch_model.bin")  # Where a dense layer's are otherwise. It is never fetched.
            if "model.safetensors" not in names and any(name.endswith(_PICKLES) for name in names):
                raise _no_model(f"{self.name}/{module}", names)

    def _files(self) -> list[Path]:
        return sorted(
            path
            for path in self.path.rglob("*")
            if path.is_file() and not any(part.startswith(".") for part in path.relative_to(self.path).parts)
        )


def _is_companion(name: str) -> bool:
    wanted = name.endswith(_COMPANION_SUFFIXES) or name.upper().startswith(("LICENSE", "NOTICE"))
    return wanted and not _NOT_COMPANIONS.search(name)


def _no_model(name: str, files: Iterable[str]) -> InputError:
    if pickles := [file for file in files if file.endswith(_PICKLES)]:
        return InputError(
            f"{name} has its weights only in {pickles[0]}, a pickle, which is never loaded. "
            "If you trust it, load it yourself and save it as safetensors with save_pretrained()."
        )
    return InputError(f"{name} holds neither a checkpoint (model.safetensors) nor an fp32 .onnx file.")


def _download(model_id: str) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(model_id)
    except HFValidationError:
        raise InputError(f"{model_id} is neither a folder nor a Hugging Face model id.") from None
    advance(f"fetching {model_id}")
    small = [*(f"*{suffix}" for suffix in _COMPANION_SUFFIXES), "LICENSE*", "NOTICE*"]
    with explained(f"{model_id} is not a folder, and could not be fetched from Hugging Face"), quietly():
        weights = ["model.safetensors", "model-*.safetensors", "[0-9]*_*/model*.safetensors"]
        path = Path(snapshot_download(model_id, allow_patterns=small + weights))
        if ModelFolder(path, model_id).has_checkpoint:
            return path
        files = list_repo_files(model_id)
        graphs = [f for f in files if f.endswith(".onnx") and not _ALREADY_REDUCED.search(Path(f).stem)]
        if not graphs:
            raise _no_model(model_id, files)
        return Path(snapshot_download(model_id, allow_patterns=[f"{graph}*" for graph in graphs]))
