"""Tells what is left to convert in a model that already has fp16 values.

Nothing in a file says that it was converted, so the graph must: an fp32 region is still to do only if
it has matrix work or a table that is not enclosed by fp16 nodes, before and after. The other regions
are islands, kept for a reason that may no longer be visible.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnx_fp16.graph.types import HALF
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.precision.operators import MATRIX, SIZES
from onnx_fp16.precision.plan import Keep

LEFT = Keep("already converted", "an fp32 island in a model that is already fp16", exact=True)


def islands(facts: Facts, kept: Mapping[str, Keep]) -> dict[str, Keep]:
    flow = facts.flow
    if HALF not in flow.types.values():
        return {}
    halves = [step for step in flow.steps if _computes_in_half(flow, step)]
    after = flow.downstream([name for step in halves for name in step.outputs], lambda *_: True)
    before = flow.upstream([name for step in halves for name in step.inputs], lambda _: True, lambda s: s.inputs)
    enclosed = set(after).intersection(before)

    def is_to_do(step: Step) -> bool:
        is_work = step.op in MATRIX or facts.is_layer(step)
        return is_work and step.flexible and step.key not in kept and step not in enclosed

    regions = flow.regions((step for step in flow.steps if step.reads or step.writes), flow.float_links)
    return {step.key: LEFT for region in regions if not any(map(is_to_do, region)) for step in region if step.flexible}


def _computes_in_half(flow: Flow, step: Step) -> bool:
    passive = step.op == "Cast" or step.op in SIZES
    return not passive and any(flow.types.get(name) == HALF for name in (*step.inputs, *step.outputs))
