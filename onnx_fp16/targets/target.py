"""What the package needs to know about a place where converted models run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto, NodeProto

from onnx_fp16.graph.edit import Builder
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.fusion import Fusion
from onnx_fp16.targets.half import HalfType
from onnx_fp16.targets.kernel import Kernel


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """A runtime, together with the half type that it is to compute in."""

    name: str
    label: str
    """As messages spell it."""
    half: HalfType
    provider: str
    """The onnxruntime provider on which a file is loaded and verified, where that provider works."""

    half_kernel: Callable[[str, int], list[str]]
    """For an operator and its revision, the type variables that the kernel takes in the half type.

    Empty if there is no such kernel.
    """
    unstable: Mapping[str, str]
    """Operators that have a kernel, but go wrong in it too easily, each with the reason."""
    fusions: Sequence[Fusion]
    """In the order in which they are applied. The later one comes, the sooner it is dropped if verification fails."""

    inner_rounding: Mapping[str, Callable[[Kernel], str]]
    """Operators whose kernel holds an intermediate in the half type, spelled out far enough to round it.

    Each function adds the nodes that compute the operator's first output, and returns that value.
    """
    inner_values: Mapping[str, Callable[[Builder, NodeProto], list[str]]]
    """For fused operators: adds nodes that compute those intermediates in fp32, so that their range can be measured."""

    folded_scale: Callable[[Flow, Step], tuple[float, list[Step]]]
    """The factor that the runtime hands to a product in the half type, and the steps that it folds into that factor."""
    guard_against_rewrites: Callable[[ModelProto, HalfType], None]
    """Edits a converted model, so that what the runtime rewrites as it loads still loads."""
