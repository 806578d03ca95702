"""Sums whose terms can cancel on their way into a root or a logarithm.

A squared distance is often spelled |x|² − 2x·c + |c|². Near a centre, rounding takes that below zero, and its root
is NaN. That happens on one row in thousands, so samples seldom show it.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import CONTROL, MOVES, PRODUCTS, ops
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep
from onnx_fp16.storage import tensors

_PASSING = (MOVES - CONTROL) | ops("Cast")
_ADDING = ops("Add Sub Sum ReduceSum ReduceMean CumSum AveragePool GlobalAveragePool")
_MULTIPLYING = PRODUCTS | ops("Einsum")
_GUARDS = ops("Relu Max Clip Abs")
_NEVER_NEGATIVE = ops("Abs Relu Exp Sqrt Sigmoid HardSigmoid Softmax Softplus ReduceSumSquare ReduceL1 ReduceL2")
_KEEPING_THE_SIGN = (
    _PASSING | _MULTIPLYING | (_ADDING - {"Sub"}) | ops("Mul Div Pow Min ReduceMax ReduceMin MaxPool Reciprocal Resize")
)


def cancelling_sums(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    roots = [step for step in flow.steps if _is_root(flow, step)]
    never_negative = _never_negative(flow, [step.inputs[0] for step in roots])

    def may_cancel(step: Step) -> bool:
        return step.op in _ADDING | _MULTIPLYING and step.key not in never_negative

    def is_difference_of_squares(step: Step) -> bool:
        """Or of like values. A layer with its bias is none, as in log(1 + relu(x·w + b))."""
        is_sum = step.op in ("Add", "Sub", "Sum") and may_cancel(step)
        return is_sum and not never_negative.isdisjoint(flow.computed(step))

    reason = f"its terms can cancel on their way into a root or a logarithm, and {facts.half.label} may end below zero"
    keep = Keep("cancels before a root", reason, exact=True, all_digits=True)
    for root in roots:
        way = _way_to(flow, root)
        # A guard such as Relu prevents the NaN, but not the loss of all digits.
        is_guarded = root.inputs[0] in never_negative
        if any(map(is_difference_of_squares if is_guarded else may_cancel, way)):
            yield from ((step, keep) for step in way)


def _is_root(flow: Flow, step: Step) -> bool:
    if step.op == "Pow":
        return not float(flow.scalar(step.inputs[1]) or 0).is_integer()
    return step.op in ("Sqrt", "Log")


def _is_square(flow: Flow, step: Step) -> bool:
    if step.op == "Pow":
        return flow.scalar(step.inputs[1]) in (2, 4)
    return step.op == "Mul" and step.inputs[0] == step.inputs[1]


def _way_to(flow: Flow, root: Step) -> list[Step]:
    """The steps that add up the root's argument, back to those that make its terms."""

    def links(step: Step) -> list[str]:
        if _is_square(flow, step):  # The square of a mean needs that mean's digits.
            return [
                name for name in step.inputs if name in flow.producer and flow.producer[name].op.startswith("Reduce")
            ]
        is_scaling = step.op in ("Mul", "Div") and len(flow.computed(step)) == 1
        if step.op.startswith("Reduce") and any(_is_square(flow, reader) for reader in flow.readers.get(step.key, ())):
            return []
        return step.data if is_scaling or step.op in _PASSING | _ADDING | _GUARDS | {"Neg"} else []

    return flow.upstream(root.inputs[:1], lambda step: bool(step.writes), links)


def _never_negative(flow: Flow, values: list[str]) -> set[str]:
    """Among these values and those that they are made of, the ones that the graph shows to be zero or more."""
    found: set[str] = set()

    def links(step: Step) -> list[str]:
        """Nothing before a square or the like matters."""
        return [] if _is_square(flow, step) or step.op in _NEVER_NEGATIVE - _GUARDS else step.data

    def holds(value: str) -> bool:
        if value in found or not flow.is_constant(value):
            return value in found
        return all((chunk >= 0).all() for chunk in tensors.value_chunks(flow.stored[value].tensor))

    relevant = set(flow.upstream(values, lambda step: bool(step.writes), links))
    for step in filter(relevant.__contains__, flow.steps):
        if step.op in _NEVER_NEGATIVE or _is_square(flow, step):
            is_shown = True
        elif step.op == "Max":
            is_shown = any(map(holds, step.inputs))
        elif step.op == "Clip":
            is_shown = walk.attribute(step.node, "min", -1) >= 0 or any(map(holds, step.inputs[:2]))
        else:
            factors = (walk.attribute(step.node, name, 1) for name in ("alpha", "beta"))
            operands = step.inputs[:1] if step.op in ("Pow", "Resize") else [port.value for port in step.reads]
            operands = sorted(operands, key=flow.is_constant)  # A weight is read only if all else holds.
            is_shown = (
                step.op in _KEEPING_THE_SIGN and min(factors) >= 0 and bool(operands) and all(map(holds, operands))
            )
        if is_shown:
            found.update(step.outputs)
    return found
