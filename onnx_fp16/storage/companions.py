"""Lists the files that a library reads to load a model, beside its graphs.

People upload an output folder, and a source folder may hold keys, predictions and training data. So a file is listed
only by a name that transformers, sentence-transformers, diffusers, optimum or transformers.js asks for, or because such
a file names it. Its suffix says nothing.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.storage import hub
from onnx_fp16.storage.folder import ModelFolder

_CONFIGS = """
    config.json generation_config.json preprocessor_config.json processor_config.json video_preprocessor_config.json
    audio_tokenizer_config.json model_index.json scheduler_config.json modules.json config_sentence_transformers.json
    router_config.json cnn_config.json lstm_config.json wordembedding_config.json phrasetokenizer_config.json
    whitespacetokenizer_config.json idf.json
"""
_TOKENIZERS = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja
    vocab.txt vocab.json merges.txt tokenizer.model tiktoken.model tekken.json spiece.model spm.model spm_char.model
    sentencepiece.model sentencepiece.bpe.model source.spm target.spm target_vocab.json vocab-src.json vocab-tgt.json
    bpe.codes dict.txt byte_maps.json emoji.json entity_vocab.json normalizer.json prophetnet.tokenizer
    chat_template.json word_pronunciation.json word_shape.json
"""
_NAMES = frozenset((_CONFIGS + _TOKENIZERS).split())
_NAMES_THAT_VARY = re.compile(r"sentence_[\w-]+_config\.json|tokenizer\.model\.v\d+")
_LICENCES = re.compile(r"(LICEN[CS]E|NOTICE)(\.txt|\.md)?", re.IGNORECASE)  # Most oblige a copy to keep them.
_TEMPLATES = "additional_chat_templates"
_OF_THE_MODEL = re.compile(r"\.onnx|\.safetensors", re.IGNORECASE)


def companions(folder: ModelFolder) -> list[Path]:
    """Relative to the folder."""
    present = {path.relative_to(folder.path) for path in folder.all_files()}
    heads = _heads(folder)
    homes = {Path(), *map(Path, folder.modules[:1]), *heads, *map(Path, folder.components)}
    if not folder.has_checkpoint:
        homes |= {path.parent.relative_to(folder.path) for path in folder.all_graphs()}
    # A processor keeps each further tokenizer in a folder such as `qformer_tokenizer`.
    homes |= {file.parent for file in present if file.parent.parent in homes and file.parent.name.endswith("tokenizer")}

    def is_asked_for(file: Path) -> bool:
        if file.parent.name == _TEMPLATES and file.parent.parent in homes:
            return file.suffix == ".jinja"
        if file.name == "model.safetensors":
            return file.parent in heads
        is_known = file.name in _NAMES or _NAMES_THAT_VARY.fullmatch(file.name) or _LICENCES.fullmatch(file.name)
        return file.parent in homes and bool(is_known)

    found = set(filter(is_asked_for, present))
    unread = list(found)
    while unread:
        file = unread.pop()
        named = {file.parent / name for name in _named_by(folder, file)} & present
        unread += named - found
        found |= named
    return sorted(found)


def left_behind(folder: ModelFolder) -> list[Path]:
    """All else, apart from the graphs and the weights, whose place the converted graphs take."""
    copied = set(companions(folder))
    present = (path.relative_to(folder.path) for path in folder.all_files())
    return [file for file in present if file not in copied and not _OF_THE_MODEL.search(file.name)]


def _heads(folder: ModelFolder) -> set[Path]:
    """The folders of the sentence-transformers modules that stay outside the graph. A router has modules of its own."""
    heads = set(map(Path, folder.modules[1:]))
    for home in list(heads):
        heads |= {home / name for name in folder.read_json(f"{home}/router_config.json").get("types", ())}
    return heads


def _named_by(folder: ModelFolder, file: Path) -> Iterator[str]:
    if file.suffix == ".py":
        yield from _named_by_code(folder.path / file)
    elif file.name == "modules.json":
        yield from _code_files([entry.get("type") for entry in folder.read_json(str(file), list)])
    elif file.name == "model_index.json":
        yield from (f"{name}/{library}.py" for name, library in folder.components.items())
    elif file.name.endswith("config.json"):
        settings = folder.read_json(str(file))
        yield from _code_files(settings.get("auto_map"))
        if file.name == "tokenizer_config.json":
            yield from _texts([value for key, value in settings.items() if key.endswith(("_file", "_files"))])


def _code_files(classes: Any) -> Iterator[str]:
    """A class that comes with a checkpoint is written as `modeling_x.Class`."""
    return (f"{name.rpartition('.')[0]}.py" for name in _texts(classes))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _named_by_code(path: Path) -> Iterator[str]:
    """Its relative imports, and the vocabularies of a tokenizer. The code is only parsed."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{path} belongs to the model, but cannot be read as Python: {error}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            modules = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (f"{module.replace('.', '/')}.py" for module in modules)
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).lower() == "vocab_files_names":
            yield from _texts([part.value for part in ast.walk(node.value) if isinstance(part, ast.Constant)])


def named_after(graph: object) -> list[Path]:
    """The settings that a program finds by the graph's own name, as Piper does `voice.onnx.json`."""
    if not isinstance(graph, str | os.PathLike):
        return []
    if (name := os.fspath(graph)).startswith(hub.PREFIX):
        with suppress(InputError):  # There is none, as a rule.
            return [hub.local_path(f"{name}.json")]
        return []
    found = (Path(f"{name}{suffix}") for suffix in (".json", ".yaml", ".yml"))
    return [file for file in found if os.path.isfile(file) and not _IS_OWN_REPORT(file)]  # noqa: PTH113


_IS_OWN_REPORT = files.json_with("schema_version", "verdict")
