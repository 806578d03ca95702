"""Operators that the target does not run in the half type, or that mean something else in it."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import QUANTISERS
from onnx_fp16.graph.types import is_integer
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


def integer_products(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """Dynamic quantisation: a sum of int8 products becomes a float, and is multiplied by two tiny scales."""
    flow, half = facts.flow, facts.half
    reason = f"a sum of int8 products passes {half.largest:g}, and its scale is below {half.smallest_normal:.1e}"
    keep = Keep("quantisation", reason, exact=True)
    products = [step.key for step in flow.steps if step.op in ("MatMulInteger", "ConvInteger")]
    casts = flow.downstream(
        products, lambda step, read: step.op in ("Cast", "Add") and is_integer(flow.types.get(read))
    )
    scalings = [step for cast in casts for step in flow.readers.get(cast.key, ()) if step.op == "Mul"]
    scales = [flow.producer.get(name) for step in scalings for name in step.inputs]
    return ((step, keep) for step in (*scalings, *filter(None, scales)))


def quantisers(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    reason = f"rounding its scale by {facts.half.rounding_text} would move the quantisation grid"
    keep = Keep("quantisation", reason, exact=True)
    return ((step, keep) for step in facts.flow.steps if step.op in QUANTISERS)
