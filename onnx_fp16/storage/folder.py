"""What a model folder holds."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx_fp16 import files
from onnx_fp16.errors import InputError, warn

INCOMPLETE = "INCOMPLETE-onnx-fp16.txt"
"""This note lies in an output folder while its files are being replaced."""

_READ_BY_LIBRARIES = (
    *("*config*.json", "tokenizer*.json", "*_tokens*.json", "*index.json", "modules.json", "vocab.*", "merges.txt"),
    *("*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes", "*.safetensors", "*.py"),
)
_CHECKPOINTS = ("model.safetensors", "model.safetensors.index.json")
_SAFETY_CHECKER = "safety_checker"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_ALREADY_REDUCED = re.compile(r"_(fp16|bf16|quantized|q?u?int8\w*|q[0-35-9]|q\df16|bnb4|O4)$")


@dataclass(frozen=True)
class ModelFolder:
    """A checkpoint to export, or ONNX graphs to convert, with their tokenizer and configuration files."""

    path: Path
    name: str
    """What the user called it."""

    def read_json(self, name: str, expected: type = dict) -> Any:
        """The content of a JSON file, which is empty if there is no such file."""
        path = self.path / name
        if not path.is_file():
            return expected()
        files.note_read(path)
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not plain UTF-8 JSON: {error}") from error
        if not isinstance(content, expected):
            raise InputError(f"{path} should hold a {expected.__name__}, not a {type(content).__name__}.")
        return content

    def note_as_read(self) -> None:
        """Note all that a library may open to load this model, since the library will not."""
        files.note_read(
            *(path for home in self._homes for pattern in _READ_BY_LIBRARIES for path in home.glob(pattern))
        )

    def note_as_source(self) -> None:
        """Nothing may be written in the folder, nor to a file elsewhere that it links to."""
        for home in self._homes:
            files.note_source_folder(home)
        files.note_read(*self.all_files(), *self.weight_files())
        self.note_as_read()

    @property
    def _homes(self) -> list[Path]:
        return [self.path / name for name in ("", *self.modules, *self.components)]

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
    def scores_pairs(self) -> bool:
        """Whether it looks like a reranker: a classifier of texts with one label."""
        labels, classes = self.config.get("id2label"), self.config.get("architectures") or ()
        return isinstance(labels, dict) and len(labels) == 1 and "ForSequenceClassification" in str(classes)

    @property
    def backbone(self) -> Path:
        """The folder of the transformers model and its tokenizer."""
        return self.path / self.modules[0] if self.modules else self.path

    @property
    def config(self) -> dict[str, Any]:
        return self.read_json(str(self.backbone.relative_to(self.path) / "config.json"))

    @property
    def has_checkpoint(self) -> bool:
        return self.is_pipeline or any((self.backbone / name).is_file() for name in _CHECKPOINTS)

    @property
    def is_pipeline(self) -> bool:
        """Whether it is a diffusers pipeline that is still to be exported."""
        return any(any((self.path / name).glob("*.safetensors")) for name in self.components)

    @cached_property
    def components(self) -> dict[str, str]:
        """The library of each component of a diffusers pipeline that has a part in drawing, by its folder."""
        listed = self.read_json("model_index.json").items()
        libraries = {name: entry[0] for name, entry in listed if isinstance(entry, list) and entry and entry[0]}
        if outside := [name for name in libraries if not name.isidentifier()]:
            raise InputError(f"The model_index.json of {self.name} names {outside[0]!r}, which is no component.")
        return {name: library for name, library in libraries.items() if name != _SAFETY_CHECKER}

    @property
    def unused_components(self) -> list[str]:
        return [_SAFETY_CHECKER] if _SAFETY_CHECKER in self.read_json("model_index.json") else []

    def all_graphs(self) -> list[Path]:
        """Its ONNX files, of whatever precision."""
        return [path for path in self.all_files() if path.suffix.lower() == ".onnx"]

    def weight_files(self) -> list[Path]:
        """The files of its checkpoint, whether or not they have been fetched."""
        if not self.components:
            return self._shards(self.backbone, _CHECKPOINTS[0])
        models = {name: kind for name, kind in self.components.items() if (self.path / name / "config.json").is_file()}
        stems = {name: "diffusion_pytorch_model" if kind == "diffusers" else "model" for name, kind in models.items()}
        return [file for name, stem in stems.items() for file in self._shards(self.path / name, f"{stem}.safetensors")]

    def _shards(self, home: Path, whole: str) -> list[Path]:
        """The files that the index in `home` names, or the file `whole`, which transformers prefers."""
        if (home / whole).is_file():
            return [home / whole]
        index = self.read_json(str(home.relative_to(self.path) / f"{whole}.index.json"))
        names = set(map(str, dict(index.get("weight_map") or {}).values())) or {whole}
        if outside := [name for name in names if Path(name).anchor or ".." in Path(name).parts]:
            raise InputError(f"The index of {self.name} names {outside[0]!r}, which is outside its folder.")
        return [home / name for name in sorted(names)]

    def graphs(self) -> list[Path]:
        """Its ONNX files that compute in fp32, with those that have 4-bit weights."""
        found = self.all_graphs()
        if reduced := [path.name for path in found if not is_fp32_graph(path.name)]:
            warn(f"Left out, since their names say that they are not fp32: {', '.join(reduced)}.")
        graphs = [path for path in found if is_fp32_graph(path.name)]
        if not graphs:
            raise no_model(self.name, (path.name for path in self.all_files()))
        return graphs

    def refuse_pickles(self) -> None:
        """Stop before a library falls back to a pickle for some of the weights."""
        if others := [path.name for path in self.weight_files() if path.suffix != ".safetensors"]:
            raise no_model(self.name, others)
        for module in self.modules[1:]:
            names = [path.name for path in (self.path / module).glob("*")]
            if "in_features" in self.read_json(f"{module}/config.json"):
                names.append("pytorch_model.bin")  # Where a dense layer's are otherwise. It is never fetched.
            if "model.safetensors" not in names and any(name.endswith(_PICKLES) for name in names):
                raise no_model(f"{self.name}/{module}", names)

    def all_files(self) -> list[Path]:
        """Apart from hidden ones."""
        return sorted(
            path
            for path in self.path.rglob("*")
            if path.is_file() and not any(part.startswith(".") for part in path.relative_to(self.path).parts)
        )


def is_fp32_graph(name: str) -> bool:
    """As far as the name of a file tells. A `_q4` file computes in fp32 too."""
    return name.lower().endswith(".onnx") and not _ALREADY_REDUCED.search(Path(name).stem)


def no_model(name: str, names: Iterable[str]) -> InputError:
    if pickles := [file for file in names if file.endswith(_PICKLES)]:
        return InputError(
            f"{name} has its weights only in {pickles[0]}, a pickle, which is never loaded. "
            "If you trust it, load it yourself and save it as safetensors with save_pretrained()."
        )
    return InputError(f"{name} holds neither a checkpoint (model.safetensors) nor an fp32 .onnx file.")
