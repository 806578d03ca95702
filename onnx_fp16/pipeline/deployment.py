"""The checks of a passed file that depend on how its target will run it: TF32, and building a TensorRT engine."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import ValueInfoProto

from onnx_fp16.errors import InputError, warn
from onnx_fp16.graph.flow import Flow
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.report import Engine
from onnx_fp16.runtime import engine
from onnx_fp16.simulation.tf32 import fp32_products
from onnx_fp16.storage.writer import write
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.verdict import Verdict


@dataclass(frozen=True)
class Deployment:
    needs_tf32_off: bool = False
    engine: Engine | None = None
    failures: list[str] = field(default_factory=list)


def check_deployment(workspace: Workspace, source: Source, judge: Judge | None, verdict: Verdict | None) -> Deployment:
    if judge is None or verdict is None or verdict.flow is None or verdict.failures(None):
        return Deployment()
    needs_tf32_off = _needs_tf32_off(workspace, judge, verdict.flow)
    if not workspace.target.builds_engine:
        return Deployment(needs_tf32_off)
    with workspace.stage("build engine"):
        return Deployment(needs_tf32_off, *_build_engine(workspace, source, judge, verdict))


def _needs_tf32_off(workspace: Workspace, judge: Judge, flow: Flow) -> bool:
    """The verdict holds for fp32 products with all their digits. By default a GPU gives them only 10 bits."""
    target = workspace.target
    if not target.uses_tf32 or judge.backend.method == "webgpu" or not (products := list(fp32_products(flow))):
        return False
    with workspace.stage("verify"):
        outcome = judge.with_tf32().compare(flow.model, judge.evidence.samples, give_up_above=1)
    if outcome.score <= 1:
        return False
    cause = outcome.fault or "Output {0.output!r} then fails: {0.cause}.".format(outcome.exceeded(binding=True)[0])
    warn(
        f"The model is within tolerance only with TF32 off. By default a GPU gives its {len(products)} fp32 products "
        f"only 10 bits. {cause} {target.tf32_remedy}."
    )
    return True


def _build_engine(workspace: Workspace, source: Source, judge: Judge, verdict: Verdict) -> tuple[Engine, list[str]]:
    profiles = engine.profiles_of(sample.feed.load() for sample in judge.evidence.samples)

    def described(profile: engine.Profile, built_with: str | None) -> Engine:
        varying = [value.name for value in source.canonical.model.graph.input if _has_free_axis(value)]
        return Engine(built_with, {name: profile.shapes[name] for name in varying if name in profile.shapes})

    version = engine.builder_version()
    if version is None:
        return described(profiles[0], None), []
    assert verdict.file
    result = engine.build(verdict.file, profiles, workspace.scratch)
    if isinstance(result, engine.Profile):
        return described(result, f"TensorRT for RTX {version}"), []

    in_fp32 = workspace.scratch.folder / "source.onnx"
    write(source.canonical.model, in_fp32)
    if isinstance(cause := engine.build(in_fp32, profiles, workspace.scratch), str):
        raise InputError(f"TensorRT cannot take {source.loaded.name}, even in fp32: {cause}.")
    return described(profiles[0], None), [f"TensorRT builds no engine from the converted model: {result}."]


def _has_free_axis(value: ValueInfoProto) -> bool:
    return any(axis.dim_value <= 0 for axis in value.type.tensor_type.shape.dim)
