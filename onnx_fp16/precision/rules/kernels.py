"""Operators that CUDA does not run in fp16, or that mean something else in it."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph.types import is_integer
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flow import Step
from onnx_fp16.precision.operators import QUANTISERS, half_kernel
from onnx_fp16.precision.plan import Keep


def without_half_kernel(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    for step in facts.flow.steps:
        if step.signature and step.flexible and not half_kernel(step.op, step.signature.version):
            reason = f"CUDA has no fp16 kernel for {step.op} as opset {step.signature.version} defines it"
            yield step, Keep("no fp16 kernel on CUDA", reason)


def integer_products(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """Dynamic quantisation: a sum of int8 products becomes a float, and is multiplied by two tiny scales."""
    flow = facts.flow
    keep = Keep("quantisation", "a sum of int8 products passes 65504, and its scale is below 6.1e-05", exact=True)
    products = [step.key for step in flow.steps if step.op in ("MatMulInteger", "ConvInteger")]
    casts = flow.downstream(
        products, lambda step, read: step.op in ("Cast", "Add") and is_integer(flow.types.get(read))
    )
    scalings = [step for cast in casts for step in flow.readers.get(cast.key, ()) if step.op == "Mul"]
    scales = [flow.producer.get(name) for step in scalings for name in step.inputs]
    return ((step, keep) for step in (*scalings, *filter(None, scales)))


def quantisers(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    keep = Keep("quantisation", "rounding its scale by 5e-4 would move the quantisation grid", exact=True)
    return ((step, keep) for step in facts.flow.steps if step.op in QUANTISERS)
