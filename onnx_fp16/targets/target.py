"""What the package needs to know about a place where converted models run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto

from onnx_fp16.graph.edit import Builder
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.fusion import Fusion
from onnx_fp16.graph.shapes import Shape
from onnx_fp16.report.data import Serving
from onnx_fp16.targets.accumulation import HalfSums
from onnx_fp16.targets.half import HalfType
from onnx_fp16.targets.kernel import Kernel

Fault = Callable[[Step, Mapping[str, Shape]], str | None]
"""From a step and the shapes of all values, how its kernel fails in the half type. None if it does not."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """A runtime, together with the half type that it is to compute in."""

    name: str
    label: str
    """As messages spell it."""
    half: HalfType
    backends: tuple[str, ...]
    """Those of `runtime/backends.py` that can check a file for it, the best first. The last is a simulation."""
    uses_tf32: bool = False
    """Whether fp32 products get only 10 bits by default."""
    tf32_remedy: str = ""
    """How users turn that off."""
    has_tensor_cores: bool = True
    """Whether a product in the half type is several times as fast as one in fp32."""
    refusal: Callable[[ModelProto], str | None] = lambda _: None
    """Why the runtime cannot take a model in any precision, if it cannot."""

    half_kernel: Callable[[str, int], list[str]]
    """For an operator and its revision, the type variables that the kernel takes in the half type.

    Empty if there is no such kernel.
    """
    unstable: Mapping[str, str]
    """Operators that have a kernel, but go wrong in it too easily, each with the reason."""
    fusions: Sequence[Fusion]
    """In the order in which they are applied. The later one comes, the sooner it is dropped if verification fails."""

    broken: Mapping[str, Fault] = field(default_factory=dict)
    """Operators whose kernel in the half type may not run, or be wrong in a way that is not simulated."""
    half_sums: HalfSums | None = None
    """None if every running sum is fp32."""

    inner_rounding: Mapping[str, Callable[[Kernel], str]]
    """Operators whose kernel holds an intermediate in the half type, spelled out far enough to round it.

    Each function adds the nodes that compute the operator's first output, and returns that value.
    """
    spelled_out: Mapping[str, Callable[[Builder, NodeProto], str]] = field(default_factory=dict)
    """Operators that the target has and the CPU provider lacks. Each function adds nodes that compute the same."""
    inner_values: Mapping[str, Callable[[Builder, NodeProto], list[str]]] = field(default_factory=dict)
    """For fused operators: adds nodes that compute those intermediates in fp32, so that their range can be measured."""

    folded_scale: Callable[[Flow, Step], tuple[float, list[Step]]] = lambda *_: (1.0, [])
    """The factor that the runtime hands to a product in the half type, and the steps that it folds into that factor."""
    guard_against_rewrites: Callable[[ModelProto, HalfType], None] = lambda *_: None
    """Edits a converted model, so that what the runtime rewrites as it loads still loads."""
    finish: Callable[[ModelProto], None] = lambda _: None
    """Edits a converted model last of all, just before it is written."""
    fault_in_any_type: Callable[[ModelProto], str | None] = lambda _: None
    """A sentence on a node of a finished model that the runtime gets wrong, though it is not in the half type."""
    serving: Callable[[ModelProto, str], Serving | None] = lambda *_: None
    """What a server needs for a file. It is also given the installed version of onnxruntime."""
