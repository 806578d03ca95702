"""onnxruntime's CPU provider on an ARM64 chip that has fp16 arithmetic, as phones, Macs and Graviton do.

Which nodes it really runs in fp16 depends on its release and on their neighbours: it widens one that stands alone
among fp32 nodes. So every node for which it has a kernel is taken to run in fp16, which is the worse case.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.shapes import Shape
from onnx_fp16.targets import accumulation, approximations, common
from onnx_fp16.targets.cuda import load_time
from onnx_fp16.targets.cuda.rounding import standard
from onnx_fp16.targets.half import HalfType
from onnx_fp16.targets.target import Target

_TABLE = Path(__file__).with_name("kernels.json")  # Made by tools/kernel_table.py.


_CHANNELS_LAST = {"AveragePool": 11, "GlobalAveragePool": 1, "MaxPool": 12}
"""The provider replaces these fp16 operators by its own, which it has only up to this revision."""


def _lacks_a_kernel_for_channels_last(step: Step, shapes: Mapping[str, Shape]) -> str | None:
    if step.signature and step.signature.version > _CHANNELS_LAST[step.op]:
        return f"the model does not load with {step.op} as opset {step.signature.version} defines it"
    return None


def target(half: HalfType) -> Target:
    return Target(
        name="arm64",
        label="ARM64",
        half=half,
        has_tensor_cores=False,
        backends=("arm64", "simulated"),
        half_kernel=partial(common.kernel_in_table, _TABLE),
        unstable=common.unstable_operators(half, "ARM64") | common.unswept(_TABLE, half, "ARM64"),
        broken=dict.fromkeys(_CHANNELS_LAST, _lacks_a_kernel_for_channels_last),
        fusions=common.STANDARD_FUSIONS,
        half_sums=accumulation.HalfSums(
            accumulation.EVERY_KIND - accumulation.REDUCTIONS,  # It has no fp16 kernel for those.
            starts_from_bias=True,
            longest=accumulation.LONGEST_OF_LIKE_TERMS,
        ),
        inner_rounding={**approximations.INNER_ROUNDING, "Sum": standard.variadic_sum},
        guard_against_rewrites=load_time.guard_against_rewrites,
    )
