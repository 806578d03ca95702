"""Tells what is left to convert in a model that already has fp16 values.

Nothing in a file says that it was converted, so the graph must: an fp32 region is still to do only if
it has matrix work or a table that is not enclosed by fp16 nodes, before and after. The other regions
are islands, kept for a reason that may no longer be visible.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import MATRIX, SIZES
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep

LEFT = Keep("already converted", "an fp32 island in a model that is already fp16", exact=True)


def islands(facts: Facts, kept: Mapping[str, Keep]) -> dict[str, Keep]:
    flow = facts.flow
    if facts.half.tensor_type not in flow.types.values():
        return {}
    halves = [step for step in flow.steps if _computes_in_half(facts, step)]
    after = flow.downstream([name for step in halves for name in step.outputs], lambda *_: True)
    before = flow.upstream([name for step in halves for name in step.inputs], lambda _: True, lambda s: s.inputs)
    enclosed = set(after).intersection(before)

    def is_to_do(step: Step) -> bool:
        is_work = step.op in MATRIX or facts.is_layer(step)
        return is_work and step in facts.flexible and step.key not in kept and step not in enclosed

    regions = flow.regions((step for step in flow.steps if step.reads or step.writes), flow.float_links)
    left: dict[str, Keep] = {}
    for region in regions:
        if not any(map(is_to_do, region)):
            left |= {step.key: LEFT for step in region if step in facts.flexible}
    return left


def _computes_in_half(facts: Facts, step: Step) -> bool:
    passive = step.op == "Cast" or step.op in SIZES
    return not passive and any(map(facts.is_half, (*step.inputs, *step.outputs)))
