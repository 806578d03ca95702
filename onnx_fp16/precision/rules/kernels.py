"""Operators that CUDA does not run in fp16, or that mean something else in it."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flow import Step
from onnx_fp16.precision.operators import QUANTISERS, half_kernel
from onnx_fp16.precision.plan import Keep


def without_half_kernel(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    for step in facts.flow.steps:
        if step.signature and step.flexible and not half_kernel(step.op, step.signature.version):
            reason = f"CUDA has no fp16 kernel for {step.op} as opset {step.signature.version} defines it"
            yield step, Keep("no fp16 kernel on CUDA", reason)


def quantisers(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    keep = Keep("quantisation", "rounding its scale by 5e-4 would move the quantisation grid", exact=True)
    return ((step, keep) for step in facts.flow.steps if step.op in QUANTISERS)
