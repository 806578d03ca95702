"""Tells what is left to convert in a model that already computes in fp16.

Nothing in a file says that it was converted, so the graph must: an fp32 region is still to do only if
it has matrix work or a table to convert and is not enclosed by fp16. The rest are islands, kept for
a reason that may no longer be visible.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnx_fp16.graph.types import HALF
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.precision.operators import MATRIX, SIZES
from onnx_fp16.precision.plan import Keep

LEFT = Keep("already converted", "an fp32 island in a model that is already fp16", exact=True)


def computes_in_half(flow: Flow, step: Step) -> bool:
    passive = step.op == "Cast" or step.op in SIZES
    return not passive and any(flow.types.get(name) == HALF for name in (*step.inputs, *step.outputs))


def has_half_matrix_work(flow: Flow) -> bool:
    return any(step.op in MATRIX and computes_in_half(flow, step) for step in flow.steps)


def islands(facts: Facts, kept: Mapping[str, Keep]) -> dict[str, Keep]:
    flow = facts.flow
    if HALF not in flow.types.values() or not any(computes_in_half(flow, step) for step in flow.steps):
        return {}
    enclosing = has_half_matrix_work(flow)
    left = {}
    for region in flow.regions((step for step in flow.steps if step.reads or step.writes), flow.float_links):
        has_work = any(
            (step.op in MATRIX or facts.is_layer(step)) and step.flexible and step.key not in kept for step in region
        )
        at_the_edge = any(
            not flow.inputs.isdisjoint(step.inputs) or not flow.outputs.isdisjoint(port.value for port in step.writes)
            for step in region
        )
        if not has_work or (enclosing and not at_the_edge):
            left.update({step.key: LEFT for step in region if step.flexible})
    return left
