"""The graph that a MODEL argument means, with the tokenizer and class names that belong to it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig, for_each_graph
from onnx_fp16.errors import CannotBeRun, InputError, RunError, warn
from onnx_fp16.evaluation.boxes.layouts import Layout, find_layout, may_hold_boxes
from onnx_fp16.export.work_list import work_list
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.census import weight_shares, weights
from onnx_fp16.report.data import HALF_LABELS
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.custom_operators import checked_libraries
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.samples.recipes import Recipes, metadata_of
from onnx_fp16.samples.synthetic.search import Synthesiser
from onnx_fp16.storage.fetch import folders_beside, is_folder_source, open_folder
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.reader import Loaded, load
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.targets import HalfType, target_for

_USUAL_GRAPHS = ("model.onnx", "model_fp16.onnx")
_DECODERS = ("decoder_model_merged", "decoder_model")


@dataclass
class Subject:
    name: str
    loaded: Loaded
    config: OptimizationConfig
    """The call's, with what an export presets."""
    half: HalfType
    home: ModelFolder | None = None
    reference: Subject | None = None
    """The model to compare it with, if it is fp16 and one was given."""
    encoder: Subject | None = None
    """Of a model with two graphs, the subject itself is the decoder."""

    def compare_with(self, reference: Subject) -> None:
        if (self.encoder is None) != (reference.encoder is None):
            raise InputError(f"Of {self.name} and {reference.name}, only one has an encoder and a decoder.")
        self.reference = reference
        if self.encoder:
            self.encoder.reference = reference.encoder

    @cached_property
    def flow(self) -> Flow:
        return Flow(canonicalise(self.loaded).model)

    @cached_property
    def interface(self) -> Interface:
        """Feeds are made for the reference, so that its inputs are not rounded to fp16."""
        return Interface((self.reference or self).flow, self.config.input_roles)

    @cached_property
    def is_half(self) -> bool:
        stored, _ = weight_shares(self.flow, weights(self.flow.model, self.half), self.half)
        return stored > 0

    @cached_property
    def folders(self) -> list[ModelFolder]:
        return self._own_folders() + (self.reference.folders if self.reference else [])

    def _own_folders(self) -> list[ModelFolder]:
        return [self.home] if self.home else folders_beside(self.loaded)

    @cached_property
    def recipes(self) -> Recipes:
        metadata = (metadata_of(self.reference.loaded) if self.reference else {}) | metadata_of(self.loaded)
        return Recipes(lambda: self.interface, self.config, metadata, lambda: self.folders)

    @cached_property
    def box_layout(self) -> Layout | None:
        """How its outputs hold boxes, as one run on a synthetic input shows. None if it is no detector."""
        graph, own = (self.reference or self).flow, self.recipes.ultralytics
        if not may_hold_boxes(self.interface) or (own and own.task not in ("detect", "segment", "pose")):
            return None
        with scratch_space() as scratch, suppress(RunError, CannotBeRun):
            target = target_for("cuda", self.half.name)
            with Backend(target, scratch, checked_libraries(self.config.op_libraries)).open_reference(
                graph.model
            ) as runner:
                feed = Synthesiser(graph, self.interface, self.config.shapes).first(runner.run).feed
                return find_layout(runner.run(feed), own)
        return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its `config.json`, or nothing."""
        try:
            return next((found for folder in self.folders if (found := folder.config)), {})
        except InputError as error:  # Beside a bare graph, the file may be another program's.
            warn(f"The model's class names are unknown: {error}")
            return {}

    @cached_property
    def class_names(self) -> dict[int, str]:
        if self.recipes.ultralytics:
            return self.recipes.ultralytics.class_names
        names = self.settings.get("id2label")
        pairs = names.items() if isinstance(names, dict) else ()
        return {int(number): str(name) for number, name in pairs if number.isdecimal()}


def open_subject(model: Any, workspace: Workspace) -> Subject:
    half = workspace.target.half
    if not is_folder_source(model):
        loaded = model if isinstance(model, Loaded) else load(model, workspace.scratch)
        return Subject(loaded.name, loaded, workspace.config, half)
    folder = open_folder(os.fspath(model), workspace.config.revision)
    if folder.components:
        raise InputError(f"{folder.name} is a diffusers pipeline. `optimize` and `verify` compare its pictures.")
    if folder.has_checkpoint:
        jobs = work_list(folder, workspace.config, None, workspace.scratch)
        parts = [Subject(folder.name, load(job.path, workspace.scratch), job.config, half, folder) for job in jobs]
    else:
        graphs, parts = [GraphFile(path) for path in _encoder_and_decoder(folder) or [_graph_in(folder)]], []
        configs = for_each_graph(workspace.config, [(graph.inputs, graph.outputs) for graph in graphs])
        for graph, config in zip(graphs, configs, strict=True):
            name = f"{folder.name.rstrip('/')}/{graph.path.relative_to(folder.path).as_posix()}"
            parts.append(Subject(name, load(graph.path, workspace.scratch), config, half, folder))
    *encoder, subject = parts
    subject.encoder = encoder[0] if encoder else None
    return subject


def _encoder_and_decoder(folder: ModelFolder) -> list[Path]:
    """Two graphs of one precision, fp32 if the folder has both. None if it holds another kind of model."""
    by_stem = {path.stem: path for path in folder.all_graphs()}
    for suffix in ("", *(f"_{label}" for label in HALF_LABELS.values())):
        for decoder in _DECODERS:
            if {f"encoder_model{suffix}", decoder + suffix} <= by_stem.keys():
                return [by_stem[f"encoder_model{suffix}"], by_stem[decoder + suffix]]
    return []


def _graph_in(folder: ModelFolder) -> Path:
    found = [path for home in (folder.path, folder.path / "onnx") for path in sorted(home.glob("[!.]*.onnx"))]
    found = found or folder.graphs()
    usual = [path for name in _USUAL_GRAPHS for path in found if path.name == name]
    if len(found) > 1 and (not usual or len({path.parent for path in found} - {folder.path}) > 1):
        names = ", ".join(path.relative_to(folder.path).as_posix() for path in found[:6])
        raise InputError(f"{folder.name} holds several graphs ({names}). Name the file to evaluate.")
    return (usual or found)[0]
