"""Sums, and the small and large numbers around them, as in every spelled-out normalisation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from onnx_fp16.graph import einsum, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import MOVES, SUMS, ops
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.partial_sums import possible_parts
from onnx_fp16.precision.plan import Keep

_GUARDS = ops("Add Max Clip Sum")
_TO_A_DIVISOR = MOVES | _GUARDS | ops("Sqrt Pow Reciprocal Div Mul")
_ADDING = ops("Add Sub Sum Identity")
_SCATTERS = ops("ScatterND ScatterElements")


def unstable_operators(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    for step in facts.flow.steps:
        if reason := facts.target.unstable.get(step.op):
            yield step, Keep("unstable operator", reason)


def accumulating_scatters(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    keep = Keep("unstable operator", f"accumulates in the type of its output; {facts.half.stall_text}")
    return ((step, keep) for step in facts.flow.steps if _accumulates(step))


def long_sums(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """Where the target adds up in the half type, those that even in parts are too long, or cannot be simulated."""
    longest = facts.target.half_sums and facts.target.half_sums.longest
    for step, terms in facts.terms.items():
        is_too_long = longest and (terms is None or terms > longest * possible_parts(facts, step)[-1])
        if is_too_long or (step.op == "Einsum" and terms != 1 and not einsum.as_matmul(step.node)):
            yield step, sum_in_fp32(facts, step)


def sum_in_fp32(facts: Facts, step: Step) -> Keep:
    """The weights are still stored in the half type."""
    terms = facts.terms[step]
    count = "as many terms as the input has" if terms is None else f"{terms} terms"
    return Keep("long sum", f"adds up {count}, which {facts.target.label} may do in {facts.half.label}")


def running_totals(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """A value that a loop carries and adds to: a pooled sum, or a counter."""
    flow = facts.flow
    keep = Keep("unstable operator", f"a total that a loop keeps adding to; {facts.half.stall_text}")
    for step in flow.steps:
        if step.op not in ("Loop", "Scan"):
            continue
        carried = [port.value for port in step.writes if port.info]
        returned = [port.value for port in step.reads if port.info]
        update = set(flow.upstream(returned, lambda inner: inner.op in _ADDING))
        adding = [inner for inner in flow.downstream(carried, lambda inner, _: inner.op in _ADDING) if inner in update]
        if any(inner.op != "Identity" for inner in adding):
            yield from ((kept, keep) for kept in (step, *adding))


def powers_into_sums(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    if facts.half.has_wide_range:
        return iter(())
    flow = facts.flow
    summed = [step.inputs[0] for step in flow.steps if step.op in SUMS]
    path = flow.upstream(summed, lambda step: _is_power(step) or _only_passes(flow, step), _unless_power)
    powers = [step for step in path if _is_power(step)]
    between = set(path)
    after = flow.downstream([step.key for step in powers], lambda step, _: step in between)
    root, logarithm = math.sqrt(facts.half.largest), math.log(facts.half.largest)
    reason = f"in {facts.half.label} a square overflows from {root:.3g} on, and Exp from {logarithm:.3g} on"
    keep = Keep("power into a sum", reason)
    return ((step, keep) for step in powers + after)


def sums_until_divided(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    if facts.half.has_wide_range:
        return iter(())
    flow = facts.flow
    sums = [
        step.key
        for step in flow.steps
        if (step.op in SUMS or _accumulates(step)) and (step.op != "ReduceMean" or _of_powers(flow, step))
    ]
    keep = Keep("sum before its division", f"a sum can be beyond {facts.half.largest:g} until it is divided")
    return ((step, keep) for step in _until_division(flow, sums))


def epsilons(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    guards: dict[Step, float] = {}
    for step in flow.steps:
        if step.op not in _GUARDS:
            continue
        constants = [facts.stats[name].peak for name in step.inputs if name in facts.stats]
        constants.append(walk.attribute(step.node, "min", 0.0))  # Where Clip had its bound before opset 11.
        tiny = [size for size in constants if 0 < size < facts.half.smallest_normal]
        if tiny:
            guards[step] = tiny[0]
    # All guards of one size are followed together, so that a long chain of them is walked once.
    by_size: dict[str, list[Step]] = defaultdict(list)
    for step, size in guards.items():
        by_size[f"{size:.0e}"].append(step)
    for size_text, steps in by_size.items():
        reason = f"an epsilon of {size_text} guards a division, root or logarithm; {facts.half.underflow_text}"
        path = dict.fromkeys(_until_division(flow, [step.key for step in steps]))
        for step in steps:
            if any(reader in path for reader in flow.readers.get(step.key, ())):
                yield step, Keep("epsilon", reason, exact=True)
        yield from ((later, Keep("epsilon", reason)) for later in path)


def logs_of_probabilities(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    keep = Keep(
        "logarithm of a probability", f"a probability below {facts.half.largest_zero:.0e} is zero in {facts.half.label}"
    )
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
