"""Makes fp32 regions few and whole, since every Cast is a kernel launch and a pass over memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx_fp16.graph.types import HALF
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.precision.operators import CONTROL, MATRIX, SIZES
from onnx_fp16.precision.plan import Keep

_CHEAP_WEIGHTS = 1023  # Elements. More are worth a Cast to hold in fp16.

_JOINED = Keep("joins an fp32 region", "it lies between fp32 nodes, so fp16 would only add casts")


def reads_any_precision(step: Step) -> bool:
    """Whether the step takes its input as it comes."""
    return step.op in SIZES or (step.op == "Cast" and not step.writes)


def join_regions(
    facts: Facts,
    kept: Mapping[str, Keep],
    rescaled: Collection[str],
    pinned_half: Collection[str],
    half_io: Collection[str],
) -> dict[str, Keep]:
    """The cheap steps that get their inputs in fp32 and whose every reader wants fp32."""
    flow = facts.flow

    def is_wide(step: Step, flexible: bool) -> bool:
        return step.key in kept or not flexible

    anchors = {
        port.value
        for step in flow.steps
        for port in step.writes
        if is_wide(step, port.flexible) and not _widens(flow, step)
    }
    anchors.update(rescaled)
    wanted = {
        port.value
        for step in flow.steps
        for port in step.reads
        if is_wide(step, port.flexible) and not reads_any_precision(step)
    }
    at_hand = anchors | wanted | {name for name in flow.inputs if name not in half_io}
    joined: dict[Step, None] = {}
    for step in flow.steps:
        free = step.flexible and step.key not in kept and step.key not in pinned_half
        if free and not facts.is_layer(step) and _is_cheap(flow, step) and at_hand.issuperset(flow.computed(step)):
            joined[step] = None
            at_hand.update(step.outputs)

    def has_half_reader(value: str) -> bool:
        return value in half_io or any(
            port.value == value and not is_wide(reader, port.flexible)
            for reader in flow.readers.get(value, ())
            if reader not in joined and not reads_any_precision(reader)
            for port in reader.reads
        )

    for step in reversed(list(joined)):
        # Joining a last layer saves nothing, since its weights would need a cast instead.
        ends_model = not flow.outputs.isdisjoint(step.outputs) and _weights(flow, step) > 1
        if ends_model or any(has_half_reader(port.value) for port in step.writes):
            del joined[step]
    # What lies only between the model's inputs and outputs is to be converted.
    return {
        step.key: _JOINED
        for region in flow.regions(joined, flow.float_links)
        if any(not anchors.isdisjoint(flow.computed(step)) or not wanted.isdisjoint(step.outputs) for step in region)
        for step in region
    }


def _widens(flow: Flow, step: Step) -> bool:
    return step.op == "Cast" and flow.types.get(step.inputs[0]) == HALF


def _is_cheap(flow: Flow, step: Step) -> bool:
    if step.op in MATRIX or step.op in CONTROL or reads_any_precision(step) or _widens(flow, step):
        return False
    return _weights(flow, step) <= _CHEAP_WEIGHTS


def _weights(flow: Flow, step: Step) -> int:
    return max((flow.stored[port.value].size for port in step.reads if port.value in flow.stored), default=0)
