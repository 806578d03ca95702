"""A checkpoint folder to fp32 ONNX files that agree with torch."""

from __future__ import annotations

from collections.abc import Sized
from pathlib import Path

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.export.checkpoint import Checkpoint
from onnx_fp16.export.recipes.cache import refuse_other_states
from onnx_fp16.export.repeats import allowing_copies
from onnx_fp16.export.saving import errors_against_torch, save_graph
from onnx_fp16.export.tasks import Task, choose_task
from onnx_fp16.progress import advance
from onnx_fp16.samples.for_folder import FolderSamples, default_samples
from onnx_fp16.samples.graph_file import open_graphs
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.storage.scratch import Scratch


def checkpoint_and_task(preprocessor: Preprocessor, config: OptimizationConfig) -> tuple[Checkpoint, Task]:
    """It needs no weights, and refuses all that config.json shows to be impossible."""
    checkpoint = Checkpoint(preprocessor.folder, preprocessor, config.trust_remote_code)
    task = choose_task(checkpoint, config.task)
    if task.name in ("text-generation", "image-to-text"):
        refuse_other_states(checkpoint)
    return checkpoint, task


def export_pretrained(
    preprocessor: Preprocessor, config: OptimizationConfig, target: Path, scratch: Scratch
) -> tuple[dict[Path, float | None], FolderSamples]:
    """Write the graphs of the preprocessor's model into `target`.

    Gives each file's worst error against torch, if that was checked, and the samples it was checked on.
    """
    preprocessor.folder.refuse_pickles()
    checkpoint, task = checkpoint_and_task(preprocessor, config)
    advance(f"export for {task.name}")

    def exported(must_check: Sized) -> tuple[dict[Path, float | None], FolderSamples]:
        graphs = {target / f"{stem}.onnx": g for stem, g in task.export(checkpoint, task.auto_class).items()}
        for path, graph in graphs.items():
            save_graph(graph, path, config.opset)
        if not config.verify and not len(must_check):
            return dict.fromkeys(graphs), FolderSamples()
        with open_graphs(graphs) as files:
            samples = default_samples(files, preprocessor, scratch)
            return errors_against_torch(graphs, files, samples), samples

    with allowing_copies() as copied:
        try:
            return exported(must_check=copied)
        except (InputError, VerificationError):
            if not copied:
                raise
    advance("trace every layer")
    return exported(must_check=())
