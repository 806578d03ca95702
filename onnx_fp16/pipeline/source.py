"""The first stage: whatever the user gave becomes an fp32 ONNX graph, and the reference to judge by."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig, by_glob, refuse_unknown_names
from onnx_fp16.errors import InputError, RunError, warn
from onnx_fp16.graph import edit
from onnx_fp16.graph.canonical import Canonical, canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.io import listed_weights
from onnx_fp16.graph.outputs import keep_outputs
from onnx_fp16.graph.types import infer_types, spell
from onnx_fp16.pipeline.four_bits import count_matrices, with_four_bits
from onnx_fp16.pipeline.torch_sources import as_onnx
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.census import half_type_of
from onnx_fp16.precision.io_types import half_io
from onnx_fp16.precision.widen import widen
from onnx_fp16.report.data import Quantisation
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.custom_operators import declare_outputs
from onnx_fp16.runtime.external import refuse_other_than_tensors
from onnx_fp16.samples.given import SampleSource, named_paths, read_samples
from onnx_fp16.samples.lazy_feeds import Origin
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.recipes import Recipes
from onnx_fp16.storage.reader import Loaded, load
from onnx_fp16.targets.half import FLOAT16
from onnx_fp16.verification.evidence import gather
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.quantisation import with_cost


@dataclass(frozen=True)
class Source:
    """The model that is to be converted."""

    loaded: Loaded
    canonical: Canonical
    samples: Sequence[tuple[Origin, OnDisk]] = ()
    """The user's, each with its origin. They are read only if the model is to be run."""
    sample_files: Sequence[Path] = ()
    half_io: tuple[str, ...] = ()
    """The inputs and outputs that had the half type before the model was widened."""
    notes: tuple[str, ...] = ()
    is_widened: bool = False
    unquantised: ModelProto | None = None
    """What `canonical` was before its matrices were quantised."""
    unlisted: frozenset[str] = frozenset()
    """The weights that the file lists as inputs, and `canonical` does not."""


def export(workspace: Workspace, model: Any, samples: SampleSource | None) -> Source:
    """Export `model` if it is a torch module, and load it. It may also be `Loaded` already."""
    config, named = workspace.config, named_paths(samples)
    model, samples = as_onnx(workspace, model, samples)
    with workspace.stage("load"):
        loaded = model if isinstance(model, Loaded) else load(model, workspace.scratch)
        source = (widened(workspace, loaded, config) if config.reconvert else None) or as_it_is(loaded, config)
        _refuse_other_half_types(workspace, source)
        needs_samples = config.verify or listed_weights(source.canonical.model)  # They may feed such a weight.
        source = prepared(workspace, replace(source, sample_files=named), samples if needs_samples else None)
    if cause := workspace.target.refusal(source.canonical.model):
        raise InputError(f"{workspace.target.label} cannot take {loaded.name}: {cause}.")
    return quantised(workspace, source)


def quantised(workspace: Workspace, source: Source) -> Source:
    """With 4-bit matrices, if the settings ask for them and it has none."""
    canonical = source.canonical
    if workspace.config.weights_precision != "int4" or count_matrices(canonical.model):
        return source
    with workspace.stage("quantise"):
        model = with_four_bits(canonical.model, canonical.selection.blocked, workspace.scratch)
    if model is None:
        return replace(source, notes=(*source.notes, "Nothing was quantised: no layer has a matrix of its own."))
    return replace(
        source, canonical=replace(canonical, model=model, types=infer_types(model)), unquantised=canonical.model
    )


def quantisation_of(workspace: Workspace, source: Source, judge: Judge | None) -> Quantisation | None:
    if not (matrices := count_matrices(source.canonical.model)):
        return None
    with workspace.stage("quantise"), suppress(RunError):
        if judge and source.unquantised:
            return with_cost(Quantisation(matrices), judge, source.unquantised)
    return Quantisation(matrices)


def as_it_is(loaded: Loaded, config: OptimizationConfig | None = None) -> Source:
    return Source(loaded, canonicalise(loaded, config))


def prepared(workspace: Workspace, source: Source, samples: SampleSource | None) -> Source:
    """The source with the types of its custom nodes, only the outputs that are to be kept, and its samples."""
    config, canonical = workspace.config, source.canonical
    graph = canonical.model.graph
    refuse_unknown_names(config, [value.name for value in graph.input], [value.name for value in graph.output])
    unused_inputs: list[str] = []
    if config.op_libraries or config.keep_outputs:
        model = edit.copy(canonical.model)
        if config.keep_outputs:
            unused_inputs = keep_outputs(model, config.keep_outputs)
        if config.op_libraries:
            declare_outputs(model, config.op_libraries)
        canonical = replace(canonical, model=model, types=infer_types(model))
    if config.runner:
        refuse_other_than_tensors(canonical.model)
    feeds, files = [], list(source.sample_files)
    recipes = Recipes.of_file(source.loaded, lambda: Flow(canonical.model), config)
    for given in () if samples is None else read_samples(samples, canonical.model, recipes, unused_inputs):
        feeds.append((given.origin, OnDisk(given.feed, workspace.scratch)))
        files += [Path(given.origin.file)] if given.origin.file else []
    source = replace(source, canonical=canonical, samples=feeds, sample_files=list(dict.fromkeys(files)))
    return _without_listed_weights(replace(source, notes=(*source.notes, *recipes.notes)), config)


def _without_listed_weights(source: Source, config: OptimizationConfig) -> Source:
    fed = {name for _, feed in source.samples for name in feed.names}
    listed = listed_weights(source.canonical.model)
    weights = frozenset(name for name in listed if name not in fed and not by_glob(config.input_roles, name, ""))
    if not weights:
        return source
    model = edit.copy(source.canonical.model)
    edit.retain(model.graph.input, lambda value: value.name not in weights)
    note = (
        f"The source lists nearly every stored tensor as an input. {len(weights)} of them, such as {min(weights)!r}, "
        "were taken for weights, which cannot be fed. To keep one as an input, give --input-role NAME=data."
    )
    return replace(
        source, canonical=replace(source.canonical, model=model), unlisted=weights, notes=(*source.notes, note)
    )


def _refuse_other_half_types(workspace: Workspace, source: Source) -> None:
    """A model that computes in float16 cannot be simulated as one in bfloat16."""
    if workspace.target.half is not FLOAT16 and FLOAT16.tensor_type in source.canonical.types.values():
        label = workspace.target.half.label
        raise InputError(f"{source.loaded.name} has fp16 values. To convert it to {label}, add --reconvert.")


def widened(workspace: Workspace, loaded: Loaded, config: OptimizationConfig | None = None) -> Source | None:
    """The model with all its half-precision values in fp32. None if it has none."""
    half = half_type_of(loaded.model) or workspace.target.half
    label = half.label
    found = widen(loaded.model, half, workspace.scratch)
    if found is None:
        return None
    if found.damaged:
        listed = "; ".join(f"{name!r} {damage}" for name, damage in list(found.damaged.items())[:3])
        more = f"; and {len(found.damaged) - 3} more" if len(found.damaged) > 3 else ""
        warn(f"Widening cannot recover what an earlier conversion lost: {listed}{more}. Only the fp32 model has that.")
    note = f"The reference is the model itself, widened to fp32. Its weights stay as they were rounded to {label}."
    canonical = canonicalise(replace(loaded, model=found.model), config)
    return Source(loaded, canonical, half_io=found.half_io, notes=(note,), is_widened=True)


def make_judge(workspace: Workspace, source: Source, backend: Backend, converted: ModelProto | None = None) -> Judge:
    """Run the source on its samples, so that candidates can be held against it. Without `converted`, for a search."""
    with workspace.stage("reference"):
        reference = Flow(source.canonical.model)
        if converted is None:
            in_half = {*half_io(reference, workspace.config), *source.half_io}
        else:
            in_half = {
                each.name for each in converted.graph.input if spell(each.type) == backend.target.half.tensor_type
            }
        half_inputs = in_half & reference.inputs
        evidence = gather(reference, source.samples, workspace.config, backend, converted is None, half_inputs)
        is_the_file = not (source.is_widened or source.unquantised)
        return Judge(reference, evidence, workspace.config, backend, source.loaded if is_the_file else None)
