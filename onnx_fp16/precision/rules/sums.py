"""Sums, and the small and large numbers around them, as in every spelled-out normalisation."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph import walk
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.precision.operators import HALF_MIN_NORMAL, MOVES, SUMS, UNSTABLE, ops
from onnx_fp16.precision.plan import Keep

_GUARDS = ops("Add Max Clip Sum")
_TO_A_DIVISOR = MOVES | _GUARDS | ops("Sqrt Pow Reciprocal Div Mul")
_ADDING = ops("Add Sub Sum Identity")
_SCATTERS = ops("ScatterND ScatterElements")


def unstable_operators(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    return ((step, Keep("unstable operator", UNSTABLE[step.op])) for step in facts.flow.steps if step.op in UNSTABLE)


def accumulating_scatters(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    keep = Keep("unstable operator", "accumulates in the type of its output; in fp16 2048 + 1 is 2048")
    return ((step, keep) for step in facts.flow.steps if _accumulates(step))


def running_totals(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """A value that a loop carries and adds to: a pooled sum, or a counter."""
    flow = facts.flow
    keep = Keep("unstable operator", "a total that a loop keeps adding to; in fp16 2048 + 1 is 2048")
    for step in flow.steps:
        carried = {port.value for port in step.writes if port.info} if step.op in ("Loop", "Scan") else set()
        returned = [port.value for port in step.reads if port.info] if carried else []
        update = flow.upstream(returned, lambda inner: inner.op in _ADDING)
        adding = [inner for inner in flow.downstream(carried, lambda inner, _: inner.op in _ADDING) if inner in update]
        if any(inner.op != "Identity" for inner in adding):
            yield from ((kept, keep) for kept in (step, *adding))


def powers_into_sums(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    summed = [step.inputs[0] for step in flow.steps if step.op in SUMS]
    path = flow.upstream(summed, lambda step: _is_power(step) or _only_passes(flow, step), _unless_power)
    powers = [step for step in path if _is_power(step)]
    between = set(path)
    after = flow.downstream([step.key for step in powers], lambda step, _: step in between)
    keep = Keep("power into a sum", "in fp16 a square overflows from 256 on, and Exp from 11.1 on")
    return ((step, keep) for step in powers + after)


def sums_until_divided(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    sums = [
        step.key
        for step in flow.steps
        if (step.op in SUMS or _accumulates(step)) and (step.op != "ReduceMean" or _of_powers(flow, step))
    ]
    keep = Keep("sum before its division", "a sum can be beyond 65504 until it is divided")
    return ((step, keep) for step in _until_division(flow, sums))


def epsilons(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    for step in flow.steps:
        if step.op in _GUARDS:
            constants = [facts.stats[name].peak for name in step.inputs if name in facts.stats]
            floor = walk.attribute(step.node, "min", 0.0)
            epsilon = next((size for size in (*constants, floor) if 0 < size < HALF_MIN_NORMAL), None)
            if epsilon and (path := _until_division(flow, [step.key])):
                reason = (
                    f"an epsilon of {epsilon:.0e} guards a division, root or logarithm; fp16 loses digits below 6.1e-05"
                )
                yield step, Keep("epsilon", reason, exact=True)
                yield from ((later, Keep("epsilon", reason)) for later in path)


def logs_of_probabilities(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    keep = Keep("logarithm of a probability", "a probability below 3e-08 is zero in fp16")
    for step in flow.steps:
        source = flow.producer.get(step.inputs[0]) if step.op == "Log" else None
        if source and source.op in ("Softmax", "Sigmoid", "Exp"):
            yield from ((source, keep), (step, keep))


def _accumulates(step: Step) -> bool:
    return step.op in _SCATTERS and walk.attribute(step.node, "reduction") in (b"add", b"mul")


def _is_power(step: Step) -> bool:
    return step.op in ("Pow", "Exp") or (step.op == "Mul" and step.inputs[0] == step.inputs[1])


def _unless_power(step: Step) -> list[str]:
    return [] if _is_power(step) else step.data


def _of_powers(flow: Flow, step: Step) -> bool:
    source = flow.producer.get(step.inputs[0])
    return source is not None and _is_power(source)


def _only_passes(flow: Flow, step: Step) -> bool:
    return step.op in MOVES or (step.op in ("Mul", "Add") and len(flow.computed(step)) == 1)


def _until_division(flow: Flow, values: list[str]) -> list[Step]:
    """The steps from the values up to a division, root or logarithm, and to the use of a reciprocal."""

    def is_link(step: Step) -> bool:
        return step.op in _TO_A_DIVISOR and len(flow.computed(step)) == 1

    chain = flow.downstream(values, lambda step, value: is_link(step) and value in step.data)
    reached = {*values, *(name for step in chain for name in step.outputs)}
    inverses = [
        step.key
        for step in chain
        if step.op in ("Reciprocal", "Pow") or (step.op == "Div" and step.inputs[1] in reached)
    ]
    members = set(chain)
    inverses += [step.key for step in flow.downstream(inverses, lambda step, _: step in members)]
    ends = [
        step for value in sorted(reached) for step in flow.readers.get(value, ()) if step.op in ("Div", "Log", "Sqrt")
    ]
    ends += [step for value in inverses for step in flow.readers.get(value, ()) if step.op == "Mul"]
    return ends + flow.upstream([name for step in ends for name in step.inputs], members.__contains__)
