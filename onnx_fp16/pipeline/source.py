"""The first stage: whatever the user gave becomes an fp32 ONNX graph, and the reference to judge by."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import warn
from onnx_fp16.graph.canonical import Canonical, canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.widen import widen
from onnx_fp16.runtime.providers import choose_backend
from onnx_fp16.samples.given import SampleSource, named_paths
from onnx_fp16.storage.reader import Loaded, load
from onnx_fp16.verification.evidence import gather
from onnx_fp16.verification.judge import Judge


@dataclass(frozen=True)
class Source:
    """The model that is to be converted."""

    loaded: Loaded
    canonical: Canonical
    samples: SampleSource | None
    half_io: tuple[str, ...] = ()
    """The inputs and outputs that had the half type before the model was widened."""
    notes: tuple[str, ...] = ()

    @property
    def files(self) -> list[Path]:
        """The user's files, which no output may replace."""
        return [*self.loaded.files, *named_paths(self.samples)]


def export(workspace: Workspace, model: Any, samples: SampleSource | None) -> Source:
    """Export `model` if it is a torch module, and load it. It may also be `Loaded` already."""
    if is_torch_module(model):
        from onnx_fp16.export import export_module

        with workspace.stage("export"):
            model, samples = export_module(model, samples, workspace.scratch.folder, verify=workspace.config.verify)
    with workspace.stage("load"):
        loaded = model if isinstance(model, Loaded) else load(model, workspace.scratch)
        wide = widened(workspace, loaded, samples, workspace.config) if workspace.config.reconvert else None
        return wide or Source(loaded, canonicalise(loaded, workspace.config), samples)


def widened(
    workspace: Workspace, loaded: Loaded, samples: SampleSource | None, config: OptimizationConfig | None = None
) -> Source | None:
    """The model with all its half-precision values in fp32. None if it has none."""
    label = workspace.target.half.label
    found = widen(loaded.model, workspace.target.half, workspace.scratch)
    if found is None:
        return None
    if found.damaged:
        listed = "; ".join(f"{name!r} {damage}" for name, damage in list(found.damaged.items())[:3])
        more = f"; and {len(found.damaged) - 3} more" if len(found.damaged) > 3 else ""
        warn(f"Widening cannot recover what an earlier conversion lost: {listed}{more}. Only the fp32 model has that.")
    note = f"The reference is the model itself, widened to fp32. Its weights stay as they were rounded to {label}."
    canonical = canonicalise(replace(loaded, model=found.model), config)
    return Source(loaded, canonical, samples, found.half_io, (note,))


def is_torch_module(model: object) -> bool:
    """Torch is slow to import, and whoever has a module has imported it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def make_judge(workspace: Workspace, source: Source, with_probes: bool) -> Judge:
    """Run the source on its samples, so that candidates can be held against it."""
    config, target, scratch = workspace.config, workspace.target, workspace.scratch
    with workspace.stage("reference"):
        backend = choose_backend(config.provider, target)
        reference = Flow(source.canonical.model)
        evidence = gather(reference, source.samples, config, backend, target, scratch, with_probes)
        return Judge(reference, evidence, config, backend, target, scratch)
