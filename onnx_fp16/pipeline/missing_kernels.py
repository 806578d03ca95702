"""Says how much matrix work stayed in fp32 for want of a kernel, and which opset has one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

import onnx.defs

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision.work import estimate_work, in_half, matrix_steps
from onnx_fp16.report.text import share_text
from onnx_fp16.targets import Target


def missing_kernel_notes(result: Flow, target: Target, measured_work: Mapping[str, float] | None) -> Iterator[str]:
    half, opset = target.half, walk.opset(result.model)
    steps = matrix_steps(result, half)
    in_fp32 = [step for step in steps if not in_half(result, step, half) and onnx.defs.has(step.op)]
    lacking = [step for step in in_fp32 if opset and not _has_kernel(target, step.op, opset)]
    if not lacking or opset is None:
        return
    work = measured_work or estimate_work(result, half)
    by_operator: Counter[str] = Counter()
    for step in lacking:
        by_operator[step.op] += round(work.get(step.key, 0))
    total = sum(work.get(step.key, 0) for step in steps) or 1
    for op, amount in by_operator.most_common():
        later = range(opset + 1, onnx.defs.onnx_opset_version() + 1)
        helpful = next((each for each in later if _has_kernel(target, op, each)), None)
        remedy = f"--opset {helpful} would help" if helpful else "No later opset would help"
        yield (
            f"{share_text(amount / total)} of the matrix work stayed in fp32, because {target.label} has no "
            f"{half.label} kernel for {op} at opset {opset}. {remedy}."
        )


def _has_kernel(target: Target, op: str, opset: int) -> bool:
    schema = onnx.defs.get_schema(op, opset)
    allows = any(target.half.tensor_type in each.allowed_type_strs for each in schema.type_constraints)
    return allows and bool(target.half_kernel(op, schema.since_version))
