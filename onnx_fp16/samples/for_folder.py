"""The samples that each graph of a folder is converted on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx_fp16.errors import InputError, warn
from onnx_fp16.libraries import INSTALL, is_installed
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples import dealing
from onnx_fp16.samples.builtin import MAIN_INPUTS, builtin_batches
from onnx_fp16.samples.file_batches import file_batches
from onnx_fp16.samples.given import as_feed
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.samples.preprocessing import Preprocessor

_BUILT_IN = {"text": "texts", "image": "photographs", "audio": "sentences of synthesised speech"}


@dataclass(frozen=True)
class FolderSamples:
    feeds: dict[Path, list[Feed]] = field(default_factory=dict)
    """By graph. One that has none is left to the converter's synthetic samples."""
    note: str | None = None
    """Where they came from, if not from the user."""
    synthetic: bool = False


def given_samples(items: Sequence[Any], graphs: Sequence[GraphFile], preprocessor: Preprocessor) -> FolderSamples:
    """The user's feeds, and their files through the model's preprocessor."""
    folder = preprocessor.folder
    if strange := [item for item in items if not isinstance(item, Path | Mapping)]:
        raise InputError(f"A sample must be a path or a dict of inputs, not {type(strange[0]).__name__}.")
    batches = [as_feed(item) for item in items if isinstance(item, Mapping)]
    if paths := [item for item in items if isinstance(item, Path)]:
        main = dealing.main_input(graphs)
        if main is None or not preprocessor.has_files(MAIN_INPUTS[main]):
            raise InputError(f"{folder.name} has no tokenizer or preprocessor for {paths[0]}. Give .npz feeds.")
        generates = dealing.continues_text(graphs)
        batches += file_batches(paths, preprocessor, MAIN_INPUTS[main], generates=generates)
    dealt = dealing.deal(batches, graphs, folder, strict=True)
    if left_out := [graph.path.name for graph in graphs if not dealt[graph.path]]:
        warn(f"No sample fits {', '.join(left_out)}, so synthetic ones stand in there.")
    return FolderSamples(dealt)


def default_samples(graphs: Sequence[GraphFile], preprocessor: Preprocessor) -> FolderSamples:
    """The built-in samples, as far as the folder's files and the installed libraries allow."""
    folder, main = preprocessor.folder, dealing.main_input(graphs)
    if main is None:
        return FolderSamples()
    real = preprocessor.has_files(MAIN_INPUTS[main])
    if not folder.has_checkpoint and not (real and is_installed("transformers")):
        if real:
            warn(f"Real samples need the export extra, so synthetic ones stand in. {INSTALL}")
        return FolderSamples()
    try:
        batches = builtin_batches(preprocessor, main, generates=dealing.continues_text(graphs))
        dealt = dealing.deal(batches, graphs, folder)
    except InputError as error:
        if folder.has_checkpoint:
            raise
        warn(f"The built-in samples do not suit this folder, so synthetic ones stand in. {error}")
        return FolderSamples()
    if not real:
        warn(f"{folder.name} has no tokenizer or preprocessor files, so its samples are random.")
        return FolderSamples(dealt, synthetic=True)
    return FolderSamples(dealt, f"The samples are built-in {_BUILT_IN[MAIN_INPUTS[main]]}; --samples takes your own.")
