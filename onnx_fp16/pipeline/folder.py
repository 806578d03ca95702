"""A checkpoint, or a folder of ONNX graphs, to a folder of converted graphs, and the check of such a folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx_fp16 import files
from onnx_fp16.config import OptimizationConfig, for_each_graph
from onnx_fp16.errors import InputError, collect_warnings
from onnx_fp16.export import layout
from onnx_fp16.export.genai import write_genai_config
from onnx_fp16.export.work_list import Job, refuse_what_cannot_be_exported, work_list
from onnx_fp16.pipeline.answer import compare_answers
from onnx_fp16.pipeline.picture import compare_pictures
from onnx_fp16.pipeline.plans import Plans
from onnx_fp16.pipeline.provenance import digests_of_files
from onnx_fp16.pipeline.stages import Converted, compare_graphs, convert_graph
from onnx_fp16.pipeline.workspace import open_workspace
from onnx_fp16.progress import Stopwatch, advance
from onnx_fp16.report import FolderReport, Report
from onnx_fp16.samples.conversations import PARTS
from onnx_fp16.samples.given import GivenForFolder, for_a_folder, named_paths
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.storage import hub
from onnx_fp16.storage.companions import named_after
from onnx_fp16.storage.fetch import converted_graphs, is_folder_source, open_converted, open_folder
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.reader import check_unchanged, stamps_of
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.storage.staging import OUTPUT, publish_folder, reserve_all, staged


def optimize_folder(source: str, out: Path, plans: Plans, samples: Any, force: bool) -> FolderReport:
    """Export `source` if it is a checkpoint, convert each graph, and write the folder `out`."""
    config = plans.config
    _check_out(out, Path(source).expanduser(), force)
    with staged(out, "onnx") as staging, _exported(source, config, samples, out) as export:
        folder = export.folder
        for job in export.jobs:
            files.reserve(out / job.name, OUTPUT)
        layout.refuse_leftovers(out, folder, [job.name for job in export.jobs])
        export.jobs[0].notes.extend(layout.note_on_what_is_left_behind(folder))
        converted = {job.name: _convert(job, staging, plans) for job in export.jobs}
        result = export.folder_report({name: each.report for name, each in converted.items()})
        result = export.with_all_together(result, {name: staging / name for name in converted}, config)
        if result.verdict != "failed" or config.keep_failed:
            layout.write_companions(folder, staging, list(converted), config)
            if len({job.unquantised or job.path for job in export.jobs}) == 1 and folder.config:
                name, only = next(iter(result.graphs.items()))
                write_genai_config(folder, staging, name, only.serving)
            for job in export.jobs:
                for file in named_after(job.path):
                    shutil.copyfile(file, staging / f"{job.name}{file.suffix}")
            reserve_all(staging, out, OUTPUT)  # Before anything at all is replaced.
            plans.save({name: each.plan for name, each in converted.items()})
            publish_folder(staging, out, OUTPUT)
            written = {name: replace(report, output=str(out / name)) for name, report in result.graphs.items()}
            result = replace(result, graphs=written)
    return result


def verify_folder(reference: Any, candidate: Any, config: OptimizationConfig, samples: Any) -> FolderReport:
    """Judge each graph in the folder `candidate` against the graph of `reference` that it was made from."""
    if candidate is None:
        return _verify_alone(os.fspath(reference), config, samples)
    if not (is_folder_source(reference) and is_folder_source(candidate)):
        raise InputError("A folder is verified against a folder or a Hugging Face id, and a file against a file.")
    converted = open_converted(os.fspath(candidate))
    with _exported(os.fspath(reference), config, samples) as export:
        found = {job.name: _counterparts(job, converted, [each.name for each in export.jobs]) for job in export.jobs}
        jobs = [replace(job, name=name) for job in export.jobs for name in found[job.name]]
        reports = {job.name: _compare(job, converted.path / job.name) for job in jobs}
        for path in converted.all_graphs():
            if (name := path.relative_to(converted.path).as_posix()) not in reports:
                export.warnings.append(f"{name} stands for no graph of {export.folder.name}, and was not checked.")
        result = replace(export, jobs=jobs).folder_report(reports)
        return export.with_all_together(
            result, {name: converted.path / first for name, names in found.items() for first in names[:1]}, config
        )


@dataclass
class _Export:
    """The fp32 graphs of a folder, and what all their reports have in common."""

    folder: ModelFolder
    jobs: list[Job]
    given: GivenForFolder | None
    sample_files: list[Path]
    warnings: list[str]
    seconds: dict[str, float]

    def folder_report(self, by_job: Mapping[str, Report]) -> FolderReport:
        digests = self._digests() if any(report.sha256 for report in by_job.values()) else {}
        reports: dict[str, Report] = {}
        for job in self.jobs:
            report = by_job[job.name]
            reports[job.name] = replace(
                report,
                source=job.label,
                samples="synthetic" if job.synthetic and report.samples else report.samples,
                are_samples_built_in=report.samples == "given" and not job.synthetic and self.given is None,
                unseen=None if job.synthetic else report.unseen,
                revision=hub.revision_of(self.folder.path),
                sha256=report.sha256 | digests,
                notes=[*job.notes, *report.notes],
                warnings=[*self.warnings, *report.warnings],
                seconds=({} if reports else self.seconds) | report.seconds,  # Shared stages are counted once.
            )
        return FolderReport(reports)

    def with_all_together(
        self, result: FolderReport, graphs: Mapping[str, Path], config: OptimizationConfig
    ) -> FolderReport:
        if result.verdict != "passed":
            return result
        by_stem = {job.path.stem.removesuffix(layout.FOUR_BITS): job for job in self.jobs if job.name in graphs}
        if by_stem.keys() >= set(PARTS):
            parts = [(by_stem[stem].path, graphs[by_stem[stem].name]) for stem in PARTS]
            return replace(result, answer=compare_answers(self.folder, parts, _for_file(config, parts[-1][1])))
        if not self.folder.is_pipeline:
            return result
        return replace(result, picture=compare_pictures(self.folder, graphs, config, self.given))

    def _digests(self) -> dict[str, dict[str, str]]:
        """Of the user's own files, in place of the export and the feeds that were made from them."""
        by_role = {
            "source": self.folder.weight_files() if self.folder.has_checkpoint else [],
            "samples": self.sample_files,
        }
        return {role: digests_of_files(paths) for role, paths in by_role.items() if paths}


@contextmanager
def _exported(source: str, config: OptimizationConfig, samples: Any, out: Path | None = None) -> Iterator[_Export]:
    """`out` is the folder that is to be written."""
    sample_files, stopwatch = named_paths(samples), Stopwatch()
    with scratch_space() as scratch:
        given = None if samples is None else for_a_folder(samples, config, scratch)
        with collect_warnings() as warnings:
            with stopwatch("fetch"):
                folder = open_folder(source, config.revision, partial(refuse_what_cannot_be_exported, config))
            folder.note_as_source()
            if out:
                layout.refuse_leftovers(out, folder, layout.expected_graphs(folder, config))
                layout.refuse_too_small_a_disk(out, folder, config)
            weights = stamps_of(folder.weight_files() if folder.has_checkpoint else [])
            with stopwatch("export"):
                jobs = work_list(folder, config, given, scratch)
            check_unchanged(weights)
        yield _Export(folder, jobs, given, sample_files, warnings, stopwatch.seconds)


def _verify_alone(source: str, config: OptimizationConfig, samples: Any) -> FolderReport:
    """Each graph against itself widened to fp32."""
    if samples is not None:
        raise InputError(f"To verify {source} on samples, name its fp32 source too: verify SOURCE {source}")
    graphs, reports = {name: GraphFile(path) for name, path in converted_graphs(source).items()}, {}
    configs = for_each_graph(config, [(graph.inputs, graph.outputs) for graph in graphs.values()])
    for (name, graph), own in zip(graphs.items(), configs, strict=True):
        with open_workspace(own) as workspace:
            reports[name] = compare_graphs(workspace, graph.path, None, None)
    return FolderReport(reports)


def _counterparts(job: Job, converted: ModelFolder, others: Collection[str]) -> list[str]:
    """Every file that a library may load in this graph's place, unless it stands for one of the `others`."""
    names = [name for name in dict.fromkeys(layout.possible_names(job.name)) if (converted.path / name).is_file()]
    if not names and not job.unquantised:  # A 4-bit graph need not have been converted beside its fp32 form.
        raise InputError(
            f"{converted.name} has no {job.name}, which {job.label} converts to. Was it made from that model?"
        )
    return [name for name in names if name == job.name or name not in others]


def _compare(job: Job, path: Path) -> Report:
    advance(f"graph {job.name}")
    with open_workspace(_for_file(job.config, path)) as workspace:
        return compare_graphs(workspace, job.path, path, job.feeds or None)


def _for_file(config: OptimizationConfig, converted: Path) -> OptimizationConfig:
    """A file with 4-bit weights is judged against its source with the same."""
    return replace(config, weights_precision="int4") if converted.stem.endswith(layout.Q4F16) else config


def _check_out(out: Path, source: Path, force: bool) -> None:
    if out.suffix.lower() == ".onnx" or (out.exists() and not out.is_dir()):
        raise InputError(f"A model folder or a Hugging Face id converts to a folder, but {out} names a file.")
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{out} is in the source folder, which is never changed. Choose a folder outside it.")
    if not force and any(out.glob("[!.]*")):
        raise InputError(f"{out} already exists. Use --force (force=True) to replace the files that this writes.")


def _convert(job: Job, staging: Path, plans: Plans) -> Converted:
    advance(f"graph {job.name}")
    path = staging / job.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_workspace(job.config) as workspace:
        return convert_graph(workspace, job.path, job.feeds or None, path, plans.saved(job.name), job.unquantised)
