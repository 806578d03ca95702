"""The samples that each graph of a folder is converted on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx_fp16.errors import InputError, warn
from onnx_fp16.libraries import INSTALL, is_installed
from onnx_fp16.samples import by_graph
from onnx_fp16.samples.builtin import MAIN_INPUTS, builtin_batches, joined
from onnx_fp16.samples.conversations import conversations
from onnx_fp16.samples.file_batches import SUFFIXES, file_batches
from onnx_fp16.samples.given import GivenForFolder
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.samples.lazy_feeds import Feeds, LazyFeeds
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.storage.scratch import Scratch

_BUILT_IN = {"text": "texts", "image": "photographs", "audio": "sentences of synthesised speech"}


@dataclass(frozen=True)
class FolderSamples:
    feeds: dict[Path, Feeds] = field(default_factory=dict)
    """By graph. One that has none is left to the converter's synthetic samples."""
    note: str | None = None
    """Where they came from, if not from the user."""
    synthetic: bool = False


def given_samples(
    given: GivenForFolder, graphs: Sequence[GraphFile], preprocessor: Preprocessor, scratch: Scratch
) -> FolderSamples:
    """The user's feeds, and their files through the model's preprocessor."""
    of_files = _from_files(given.files, graphs, preprocessor) if given.files else LazyFeeds()
    batches = LazyFeeds([*given.feeds.makers, *of_files.makers])
    feeds = by_graph.feeds_by_graph(batches, graphs, preprocessor.folder, scratch, strict=True)
    if left_out := [graph.path.name for graph in graphs if not feeds[graph.path]]:
        warn(f"No sample fits {', '.join(left_out)}, so synthetic ones are used there.")
    return FolderSamples(feeds)


def _from_files(paths: Sequence[Path], graphs: Sequence[GraphFile], preprocessor: Preprocessor) -> LazyFeeds:
    """A model that takes two kinds of input gets built-in samples for a kind that no file is of."""
    if by_graph.takes_conversations(graphs):
        return conversations(preprocessor, paths)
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


def default_samples(graphs: Sequence[GraphFile], preprocessor: Preprocessor, scratch: Scratch) -> FolderSamples:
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
        batches: Feeds = (
            conversations(preprocessor)
            if by_graph.takes_conversations(graphs)
            else builtin_batches(preprocessor, mains, generates=generates, reads_text=reads_text)
        )
        feeds = by_graph.feeds_by_graph(batches, graphs, folder, scratch)
    except InputError as error:
        if folder.has_checkpoint:
            raise
        warn(f"The built-in samples do not suit this folder, so synthetic ones are used. {error}")
        return FolderSamples()
    if not real:
        warn(f"{folder.name} has no tokenizer or preprocessor files, so its samples are synthetic.")
        return FolderSamples(feeds, synthetic=True)
    kinds = " and ".join(_BUILT_IN[MAIN_INPUTS[main]] for main in mains)
    return FolderSamples(feeds, f"The samples are built-in {kinds}; --samples takes your own.")
