"""Operators that the target does not run in the half type, or that mean something else in it."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph.flow import Step
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep


def without_half_kernel(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    target, label = facts.target, facts.half.label
    for step in facts.flow.steps:
        if step.signature and step in facts.flexible and not target.half_kernel(step.op, step.signature.version):
            reason = f"{target.label} has no {label} kernel for {step.op} as opset {step.signature.version} defines it"
            yield step, Keep(f"no {label} kernel on {target.label}", reason)


def with_broken_kernel(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    for step in facts.flow.steps:
        if fault := facts.kernel_fault(step):
            yield step, Keep(f"faulty {facts.half.label} kernel", f"in {facts.half.label}, {fault}")
