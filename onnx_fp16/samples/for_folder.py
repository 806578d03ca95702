"""The samples that each graph of a folder is converted on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx_fp16.errors import InputError, warn
from onnx_fp16.libraries import INSTALL, is_installed
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples import by_graph
from onnx_fp16.samples.builtin import MAIN_INPUTS, builtin_batches, joined
from onnx_fp16.samples.file_batches import SUFFIXES, file_batches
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
        batches += _from_files(paths, graphs, preprocessor)
    feeds = by_graph.feeds_by_graph(batches, graphs, folder, strict=True)
    if left_out := [graph.path.name for graph in graphs if not feeds[graph.path]]:
        warn(f"No sample fits {', '.join(left_out)}, so synthetic ones are used there.")
    return FolderSamples(feeds)


def _from_files(paths: Sequence[Path], graphs: Sequence[GraphFile], preprocessor: Preprocessor) -> list[Feed]:
    """A model that takes two kinds of input gets built-in samples for a kind that no file is of."""
    mains, generates = by_graph.main_inputs(graphs), by_graph.continues_text(graphs)
    files: dict[str, list[Path]] = {main: [] for main in mains}
    for path in paths:
        fitting = (main for main in mains if path.suffix.lower() in SUFFIXES[MAIN_INPUTS[main]])
        main = next(fitting, mains[0] if mains else None)
        if main is None or not preprocessor.has_files(MAIN_INPUTS[main]):
            name = preprocessor.folder.name
            raise InputError(f"{name} has no tokenizer or preprocessor for {path}. Give .npz feeds.")
        files[main].append(path)
    return joined(
        [
            file_batches(given, preprocessor, MAIN_INPUTS[main], generates=generates)
            if given
            else builtin_batches(preprocessor, [main])
            for main, given in files.items()
        ]
    )


def default_samples(graphs: Sequence[GraphFile], preprocessor: Preprocessor) -> FolderSamples:
    """The built-in samples, as far as the folder's files and the installed libraries allow."""
    folder, mains = preprocessor.folder, by_graph.main_inputs(graphs)
    if not mains:
        return FolderSamples()
    real = all(preprocessor.has_files(MAIN_INPUTS[main]) for main in mains)
    if not folder.has_checkpoint and not (real and is_installed("transformers")):
        if real:
            warn(f"Real samples need the export extra, so synthetic ones are used. {INSTALL}")
        return FolderSamples()
    try:
        generates, reads_text = by_graph.continues_text(graphs), by_graph.has_encoder_and_decoder(graphs)
        batches = builtin_batches(preprocessor, mains, generates=generates, reads_text=reads_text)
        feeds = by_graph.feeds_by_graph(batches, graphs, folder)
    except InputError as error:
        if folder.has_checkpoint:
            raise
        warn(f"The built-in samples do not suit this folder, so synthetic ones are used. {error}")
        return FolderSamples()
    if not real:
        warn(f"{folder.name} has no tokenizer or preprocessor files, so its samples are random.")
        return FolderSamples(feeds, synthetic=True)
    kinds = " and ".join(_BUILT_IN[MAIN_INPUTS[main]] for main in mains)
    return FolderSamples(feeds, f"The samples are built-in {kinds}; --samples takes your own.")
