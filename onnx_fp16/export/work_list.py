"""The fp32 graphs of a model folder, each with its samples, its settings and its place in the output."""

from __future__ import annotations

import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from onnx_fp16.config import OptimizationConfig, for_each_graph, matching
from onnx_fp16.errors import InputError, VerificationError, warn
from onnx_fp16.export import layout
from onnx_fp16.graph.io import PAST, PRESENT
from onnx_fp16.libraries import EXPORTING, require
from onnx_fp16.report import FolderReport, Report
from onnx_fp16.samples.for_folder import FolderSamples, default_samples, given_samples
from onnx_fp16.samples.given import GivenForFolder
from onnx_fp16.samples.graph_file import GraphFile, open_graphs
from onnx_fp16.samples.lazy_feeds import Feeds
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.scratch import Scratch


@dataclass(frozen=True, kw_only=True)
class Job:
    path: Path
    name: str
    """The converted file's path in the output folder."""
    label: str
    """What its report calls the source."""
    config: OptimizationConfig
    feeds: Feeds
    synthetic: bool
    notes: list[str]
    unquantised: Path | None = None
    """For a 4-bit graph, its fp32 form if the folder has that too."""


def work_list(
    folder: ModelFolder, config: OptimizationConfig, given: GivenForFolder | None, scratch: Scratch
) -> list[Job]:
    """A job for each graph in `folder`, or for each that its checkpoint exports to in `scratch`."""
    preprocessor = Preprocessor(folder, trust_remote_code=config.trust_remote_code)
    folder.read_json("config.json")  # Rewritten last, so find a fault in it first.
    if folder.has_checkpoint:
        root = Path(tempfile.mkdtemp(dir=scratch.folder))
        errors, samples = _export(preprocessor, config, given, root, scratch)
    else:
        root = folder.path
        errors, samples = dict.fromkeys(_graphs_to_convert(folder, config)), FolderSamples()
        if config.task:
            warn(f"{folder.name} is already exported, so the task {config.task!r} has no effect.")
    with open_graphs(errors) as graphs:
        configs = for_each_graph(config, [(graph.inputs, graph.outputs) for graph in graphs])
        if config.verify and given and not folder.is_pipeline:
            samples = given_samples(given, graphs, preprocessor, scratch)
        elif config.verify and not folder.has_checkpoint:
            samples = default_samples(graphs, preprocessor, scratch)

    if samples.note or samples.synthetic:  # Rows of our own say nothing about the user's traffic.
        configs = [replace(each, holdout=0.0) for each in configs]

    jobs = []
    for graph, own in zip(graphs, configs, strict=True):
        relative = PurePosixPath(graph.path.relative_to(root).as_posix())
        feeds, error = samples.feeds.get(graph.path, []), errors[graph.path]
        notes = [] if error is None else [f"The fp32 export is within {error:.1e} of torch."]
        if any(graph.shape(name)[-1:] == ["head_size"] for name in graph.inputs if name.startswith(PAST)):
            notes.append("optimum expects other heads than this model has. On a GPU, give it use_io_binding=False.")
        jobs.append(
            Job(
                path=graph.path,
                name=layout.graph_name(relative, config),
                label=folder.name if folder.has_checkpoint else f"{folder.name.rstrip('/')}/{relative}",
                config=_with_half_io(own, graph),
                feeds=feeds,
                synthetic=samples.synthetic,
                notes=[*notes, samples.note] if samples.note and feeds else notes,
                unquantised=_unquantised(graph.path),
            )
        )
    for name, count in Counter(job.name for job in jobs).items():
        if count > 1:
            clashing = " and ".join(job.label for job in jobs if job.name == name)
            raise InputError(f"{clashing} would both become {name}. Move one of them away.")
    return jobs


def _graphs_to_convert(folder: ModelFolder, config: OptimizationConfig) -> list[Path]:
    """A graph is not quantised again if the folder has its 4-bit form."""
    graphs = folder.graphs()
    replaced = set(map(_unquantised, graphs)) if config.weights_precision == "int4" else set()
    return [path for path in graphs if path not in replaced]


def _unquantised(graph: Path) -> Path | None:
    plain = graph.with_stem(graph.stem.removesuffix(layout.FOUR_BITS) or graph.stem)
    return plain if plain != graph and plain.is_file() else None


def refuse_what_cannot_be_exported(config: OptimizationConfig, folder: ModelFolder) -> None:
    """As far as the small files of a checkpoint show it."""
    require(f"Exporting {folder.name}", *EXPORTING, "transformers")
    if not folder.components:
        from onnx_fp16.export.pretrained import checkpoint_and_task

        checkpoint_and_task(Preprocessor(folder, trust_remote_code=config.trust_remote_code), config)


def _export(
    preprocessor: Preprocessor, config: OptimizationConfig, given: GivenForFolder | None, target: Path, scratch: Scratch
) -> tuple[dict[Path, float | None], FolderSamples]:
    require(f"Exporting {preprocessor.folder.name}", *EXPORTING, "transformers")
    try:
        if preprocessor.folder.is_pipeline:
            require(f"Exporting {preprocessor.folder.name}", "diffusers", extra="diffusers")
            from onnx_fp16.export.diffusion.graphs import export_pipeline

            return export_pipeline(preprocessor.folder, config, given, target)
        from onnx_fp16.export.pretrained import export_pretrained

        return export_pretrained(preprocessor, config, target, scratch)
    except VerificationError as error:
        assert isinstance(error.report, Report)
        name = layout.graph_name(PurePosixPath(error.report.source), config)
        report = replace(error.report, source=preprocessor.folder.name)
        raise VerificationError(FolderReport({name: report})) from error


def _with_half_io(config: OptimizationConfig, graph: GraphFile) -> OptimizationConfig:
    """What one step hands to the next is fp16 on both sides, so that no token pays for casting it."""
    handed_on = [f"{PAST}.*", f"{PRESENT}.*"] if config.fp16 else []
    if config.output_dtype == config.half_type:
        handed_on.append("encoder_hidden_states")
    return replace(config, half_io=(*config.half_io, *matching(handed_on, graph.inputs + graph.outputs)))
