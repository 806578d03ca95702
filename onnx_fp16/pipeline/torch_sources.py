"""A torch module or an `ONNXProgram` takes the place of an fp32 file, wherever one is needed."""

from __future__ import annotations

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnx_fp16.errors import InputError
from onnx_fp16.export import export_module
from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.io import required_inputs
from onnx_fp16.graph.outputs import keep_outputs
from onnx_fp16.libraries import explained, quietly
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.samples.lazy_feeds import with_origin_of
from onnx_fp16.storage.reader import Loaded, load


def is_torch_module(model: object) -> bool:
    """Torch is slow to import, and whoever has a module has imported it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def as_onnx(workspace: Workspace, model: Any, samples: Any, like: ModelProto | None = None) -> tuple[Any, Any]:
    """The model and its samples. Those of any other kind of model come back as they are.

    `like` is a graph that someone has exported from the same module. The result then has its names and its fixed axes.
    """
    exporter, config = sys.modules.get("torch.onnx"), workspace.config
    if exporter is not None and isinstance(model, exporter.ONNXProgram):
        path = Path(tempfile.mkdtemp(dir=workspace.scratch.folder), "program.onnx")
        with workspace.stage("export"), explained("The ONNXProgram could not be saved"), quietly():
            model.save(path, external_data=True)
        return replace(load(path, workspace.scratch), name="the ONNXProgram"), samples
    if not is_torch_module(model):
        return model, samples
    with workspace.stage("export"):
        names = [value.name for value in required_inputs(like)] if like else []
        path, feeds = export_module(model, samples, workspace.scratch, config, names)
    loaded = replace(load(path, workspace.scratch), name=f"the module {type(model).__name__}")
    if like is None:
        return loaded, feeds
    loaded, renamed = _with_interface_of(loaded, like)
    return loaded, (with_origin_of(feed, {renamed[name]: feed[name] for name in feed}) for feed in feeds)


def _with_interface_of(exported: Loaded, like: ModelProto) -> tuple[Loaded, dict[str, str]]:
    """Inputs and outputs are paired by name if all names agree, and otherwise by position."""
    model = edit.copy(exported.model)
    wanted = {value.name for value in like.graph.output}
    if wanted < {value.name for value in model.graph.output}:
        keep_outputs(model, sorted(wanted))
    renamed: dict[str, str] = {}
    for kind, own, other in (
        ("inputs", required_inputs(model), required_inputs(like)),
        ("outputs", model.graph.output, like.graph.output),
    ):
        ours, theirs = [value.name for value in own], [value.name for value in other]
        if len(ours) != len(theirs):
            raise InputError(f"The {kind} of {exported.name} are {ours}, and those of the file are {theirs}.")
        renamed |= dict(zip(ours, ours if set(ours) == set(theirs) else theirs, strict=True))
    fresh = edit.Names.of(model)
    taken = {name for graph in walk.graphs(model.graph) for name in walk.defined_names(graph)} - renamed.keys()
    edit.rename(model, {name: fresh.fresh(name) for name in taken.intersection(renamed.values())} | renamed)
    for value in model.graph.output:
        value.name = renamed[value.name]
    declared = {value.name: value.type.tensor_type.shape for value in like.graph.input}
    for value in required_inputs(model):
        for dim, other_dim in zip(value.type.tensor_type.shape.dim, declared[value.name].dim, strict=False):
            if other_dim.HasField("dim_value") and not dim.HasField("dim_value"):
                dim.dim_value = other_dim.dim_value
    return replace(exported, model=model, path=None), renamed
