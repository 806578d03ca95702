"""onnxruntime-web's two WebGPU providers, the native one and JSEP. A file must be right on the worse of them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from onnx import ModelProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import ops
from onnx_fp16.graph.shapes import Shape, certain_shapes
from onnx_fp16.targets import accumulation, common
from onnx_fp16.targets.cuda import load_time
from onnx_fp16.targets.half import HalfType
from onnx_fp16.targets.target import Fault, Target
from onnx_fp16.targets.webgpu import dequantising, shaders

_TABLE = Path(__file__).with_name("kernels.json")  # Made by tools/webgpu_kernel_table.py.

_EXACT_COORDINATES = 1024  # fp16 counts to 2048, and the shader also needs the fractions that a stride leaves.


def _counts_in_half(step: Step, shapes: Mapping[str, Shape]) -> str | None:
    sizes = shapes.get(step.key, (None,) * 3)[2:]
    if all(isinstance(size, int) and size <= _EXACT_COORDINATES for size in sizes):
        return None
    return f"its shader computes coordinates in fp16, and its result may be wider than {_EXACT_COORDINATES}"


def _always(fault: str) -> Fault:
    return lambda *_: fault


_BROKEN = {
    **dict.fromkeys(("Clip", "Pad"), _always("Firefox cannot compile the native provider's shader for it")),
    **dict.fromkeys(
        ops("Sinh Cosh Asinh Atanh"), _always("drivers compute it from exponentials that cancel or overflow")
    ),
    "ConvTranspose": _counts_in_half,
    "GridSample": _always("JSEP's shader for it does not compile, and no error says so"),
    "ReduceLogSumExp": _always("its shader does not take the maximum off first, and so overflows"),
    "Resize": _always("JSEP computes its coordinates in fp16, which counts only to 2048"),
    "ThresholdedRelu": _always("the native provider's shader for it does not compile"),
}


def target(half: HalfType) -> Target:
    return Target(
        name="webgpu",
        label="WebGPU",
        half=half,
        has_tensor_cores=False,
        backends=("webgpu", "simulated"),
        half_kernel=partial(common.kernel_in_table, _TABLE),
        unstable=common.unstable_operators(half, "WebGPU") | common.unswept(_TABLE, half, "WebGPU"),
        broken=_BROKEN,
        fusions=common.STANDARD_FUSIONS,
        half_sums=accumulation.HalfSums(accumulation.EVERY_KIND, longest=accumulation.LONGEST_OF_LIKE_TERMS),
        inner_rounding=shaders.INNER_ROUNDING,
        guard_against_rewrites=_guard,
        finish=dequantising.avoid_faults,
        fault_in_any_type=dequantising.first_fault,
    )


def _guard(model: ModelProto, half: HalfType) -> None:
    """JSEP refuses a convolution that leaves its attributes to their defaults, unless it names its kernel's shape."""
    load_time.guard_against_rewrites(model, half)
    bare = [
        node for node in walk.nodes(model.graph) if node.op_type == "Conv" and not walk.attribute(node, "kernel_shape")
    ]
    shapes = certain_shapes(model) if bare else {}
    for node in bare:
        if (kernel := shapes.get(node.input[1], ())[2:]) and all(isinstance(size, int) for size in kernel):
            edit.set_attribute(node, "kernel_shape", kernel)
