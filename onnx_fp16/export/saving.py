"""Writes exported graphs, and holds each of them to torch."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from onnx_fp16.errors import VerificationError, warn
from onnx_fp16.export.check import check_export
from onnx_fp16.export.tracing import Exported
from onnx_fp16.samples.for_folder import FolderSamples
from onnx_fp16.samples.graph_file import GraphFile


def save_graph(exported: Exported, path: Path, opset: int | None) -> None:
    """The check at other sizes decides which axes are dynamic, so it is made even in an unverified conversion."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exported.save(path, opset)
    if not exported.other_feeds:
        return
    try:
        check_export(GraphFile(path), exported.reference, list(exported.other_feeds))
    except VerificationError:
        if exported.fallback is None:
            raise
        warn(
            f"{path.name} takes one height and width only. The model's code branches on them, so that a graph with "
            "dynamic ones was wrong at other sizes."
        )
        save_graph(exported.fallback(), path, opset)


def errors_against_torch(
    exported: Mapping[Path, Exported], files: Iterable[GraphFile], samples: FolderSamples
) -> dict[Path, float | None]:
    return {file.path: check_export(file, exported[file.path].reference, samples.feeds[file.path]) for file in files}
