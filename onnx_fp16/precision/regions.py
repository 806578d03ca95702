"""Makes fp32 regions few and whole, since every Cast is a kernel launch and a pass over memory.

A cheap step whose inputs are to be had in fp32, and whose readers all want fp32, would need a Cast on each side
only to run in the half type. Such steps join the fp32 region beside them. They are found in two sweeps: a forward
one collects the steps that can get their inputs in fp32, and a backward one drops those with a half-precision reader.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx_fp16.graph.flow import Flow, Port, Step
from onnx_fp16.graph.operators import CONTROL, MATRIX, SIZES
from onnx_fp16.precision.facts import FEW_WEIGHTS, Facts
from onnx_fp16.precision.plan import Keep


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
    flow, flexible = facts.flow, facts.flexible

    def is_fp32(step: Step, port: Port) -> bool:
        return step.key in kept or port not in flexible

    written_in_fp32 = set(rescaled)
    read_in_fp32: set[str] = set()
    for step in flow.steps:
        if not facts.widens(step):
            written_in_fp32.update(port.value for port in step.writes if is_fp32(step, port))
        if not reads_any_precision(step):
            read_in_fp32.update(port.value for port in step.reads if is_fp32(step, port))

    available = written_in_fp32 | read_in_fp32 | flow.inputs.difference(half_io)
    joined: dict[Step, None] = {}
    for step in flow.steps:
        is_free = step in flexible and step.key not in kept and step.key not in pinned_half
        if is_free and _is_cheap(facts, step) and available.issuperset(flow.computed(step)):
            joined[step] = None
            available.update(step.outputs)

    def has_half_reader(value: str) -> bool:
        for reader in flow.readers.get(value, ()):
            if reader in joined or reads_any_precision(reader):
                continue
            if any(port.value == value and not is_fp32(reader, port) for port in reader.reads):
                return True
        return value in half_io

    for step in reversed(list(joined)):
        # Joining a last layer saves nothing, since its weights would need a cast instead.
        is_last_layer = not flow.outputs.isdisjoint(step.outputs) and _largest_weight(flow, step) > 1
        if is_last_layer or any(has_half_reader(port.value) for port in step.writes):
            del joined[step]

    def touches_fp32_step(step: Step) -> bool:
        return not written_in_fp32.isdisjoint(flow.computed(step)) or not read_in_fp32.isdisjoint(step.outputs)

    keep = Keep("joins an fp32 region", f"it lies between fp32 nodes, so {facts.half.label} would only add casts")
    result: dict[str, Keep] = {}
    for region in flow.regions(joined, flow.float_links):
        # A region that lies only between the model's inputs and outputs is to be converted.
        if any(map(touches_fp32_step, region)):
            result |= {step.key: keep for step in region}
    return result


def _is_cheap(facts: Facts, step: Step) -> bool:
    if step.op in MATRIX or step.op in CONTROL or facts.is_layer(step) or step in facts.quantised.weights:
        return False
    if reads_any_precision(step) or facts.widens(step):
        return False
    return _largest_weight(facts.flow, step) <= FEW_WEIGHTS


def _largest_weight(flow: Flow, step: Step) -> int:
    return max((flow.stored[port.value].size for port in step.reads if port.value in flow.stored), default=0)
