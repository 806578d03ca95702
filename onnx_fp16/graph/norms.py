"""Finds the steps of a spelled-out division by a root mean square. A LayerNorm is one, after its mean is taken off."""

from __future__ import annotations

from typing import NamedTuple

from onnx_fp16.graph.flow import Flow, Step


class SpelledOutNorm(NamedTuple):
    source: str
    square: Step
    guard: Step
    """It adds the epsilon."""
    epsilon: str
    statistics: list[Step]
    """All steps from the square up to the division. Nothing else reads what they write."""
    division: Step


def spelled_out_norm(flow: Flow, square: Step) -> SpelledOutNorm | None:
    """The normalisation that starts with this step, if one does."""
    is_power = square.op == "Pow" and flow.scalar(square.inputs[1]) == 2
    if not is_power and not (square.op == "Mul" and square.inputs[0] == square.inputs[1]):
        return None
    source = square.inputs[0]
    chain: list[Step] = [square]
    while len(chain) < 6 and chain[-1].key not in flow.outputs:
        readers = flow.readers.get(chain[-1].key, [])
        if len(readers) != 1:
            break
        chain.append(readers[0])
        if source in readers[0].inputs:
            break
    statistics, division = chain[:-1], chain[-1]
    if [step.op for step in statistics[1:4]] != ["ReduceMean", "Add", "Sqrt"] or source not in division.inputs:
        return None
    epsilon = next((name for name in statistics[2].inputs if flow.scalar(name) is not None), None)
    if len(statistics) == 4:
        divides = division.op == "Div" and division.inputs[0] == source
    else:
        inverse = statistics[4]
        divides = division.op == "Mul" and (
            inverse.op == "Reciprocal" or (inverse.op == "Div" and flow.is_constant(inverse.inputs[0]))
        )
    return SpelledOutNorm(source, square, statistics[2], epsilon, statistics, division) if epsilon and divides else None
