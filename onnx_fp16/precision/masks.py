"""Decides whether a large constant is a mask, and how large a value may stand in for it.

This must be known from the graph, since unpadded samples never show a mask. A constant is one if all of these hold:

1. It is selected: a Where, a product with flags or the like puts it at some positions and not at others. A constant
   that is compared with a value as it stands, or added to all of it, is a threshold or an offset.
2. It is only moved, added, and multiplied by known factors, until a Softmax or the like absorbs it.
3. Some stand-in is finite after those sums and factors, and is still far from all real scores.

For example, in `Softmax(Where(ok, scores, -1e9) / 0.5)` the mask is doubled, so -30000 is the largest stand-in that
leaves room for the scores. At a temperature of 0.07 there is none, and those three nodes stay in fp32.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import COMPARISONS, CONTROL, MOVES, SIZES, ops
from onnx_fp16.precision.facts import Facts
from onnx_fp16.storage import tensors
from onnx_fp16.storage.stats import MASK_MAGNITUDE

LARGEST_SUM = 60000.0
"""What masks may add up to. The rest of fp16's range is for the scores."""

_STRONGEST, _WEAKEST = 30000.0, 10000.0  # Stand-ins.
FAR = 1000.0  # However it is scaled, a mask must stay beyond this, and what it is compared with below.

_ADDING = ops("Add Sub Sum")
_BOUNDING = ops("Min Max Clip")
_CARRIERS = MOVES | _ADDING | _BOUNDING | ops("Neg Mul Div ReduceMax ReduceMin MaxPool GlobalMaxPool")
_SELECTING = ops("Where Trilu Pad Concat Scatter ScatterND ScatterElements")
_PREFERRING_THE_LOWEST = ops("Neg Min ReduceMin ArgMin")
_ABSORBERS = ops(
    """Softmax Exp Sigmoid Tanh ArgMax ArgMin ReduceLogSumExp IsInf IsNaN Attention
    ms.Attention ms.MultiHeadAttention ms.GroupQueryAttention ms.BiasSoftmax"""
)


@dataclass(frozen=True)
class _Reach:
    """The magnitudes that the large elements of a value can have."""

    least: float
    most: float
    is_selected: bool
    """Whether the value may have ordinary elements beside them."""


def carriers(facts: Facts, sources: Iterable[str]) -> list[Step]:
    """The steps whose results are large where the constants are."""

    def carries(step: Step, value: str) -> bool:
        if step.op == "Cast":
            return bool(step.writes)
        if step.op not in _CARRIERS or value not in step.data:
            return False
        if step.op in ("Clip", "Div"):
            return value == step.inputs[0]
        # Times an activation it is a real weight, and the product may be of any size.
        return step.op != "Mul" or all(name == value or name not in facts.activations for name in step.inputs)

    return facts.flow.downstream(sources, carries)


def stand_in(
    facts: Facts, sources: list[str], steps: list[Step], values: Collection[str], taken: float
) -> float | None:
    """The magnitude that serves as well as the sources' own. None unless they are a mask.

    `steps` and `values` are all that the sources reach. Smaller masks have `taken` some of the range there.
    """
    if any(facts.stats[name].ordinary_peak > facts.half.largest for name in sources):
        return None
    if not facts.flow.outputs.isdisjoint(values) or _are_ranked(facts, sources, steps):
        return None
    carrying = {step for step in steps if step.writes and all(port.value in values for port in step.writes)}
    reaches = _follow(facts, {name: _Reach(1, 1, _has_ordinary_elements(facts, name)) for name in sources}, carrying)
    if not reaches.keys() >= set(values) or not all(
        step in carrying or _absorbs(facts, step, reaches) for step in steps
    ):
        return None
    magnitude = min(_STRONGEST, (LARGEST_SUM - taken) / max(reach.most for reach in reaches.values()))
    is_strong_enough = magnitude >= _WEAKEST and magnitude * min(reach.least for reach in reaches.values()) >= FAR
    return magnitude if is_strong_enough else None


def reach_of_masks_that_fit(facts: Facts) -> dict[str, float]:
    """For masks such as -1e4, which need no stand-in: how large each value that holds them can get."""
    sources = {}
    for name, stats in facts.stats.items():
        if stats.peak < facts.half.largest and name not in facts.flow.inputs and _has_one_large_value(facts, name):
            sources[name] = _Reach(stats.peak, stats.peak, _has_ordinary_elements(facts, name))
    reaches = _follow(facts, sources, set(carriers(facts, sources)))
    return {name: reach.most for name, reach in reaches.items() if reach.is_selected}


def masks_that_fit(facts: Facts) -> list[str]:
    """The constants, such as -1e4, that the graph shows to be masks and that need no stand-in."""
    found = []
    for name in facts.stats:
        if name in facts.flow.inputs or facts.reaches_the_limit(name) or not _has_one_large_value(facts, name):
            continue
        carrying = carriers(facts, [name])
        values = {name, *(port.value for step in carrying for port in step.writes)}
        readers = {step for value in values for step in facts.flow.readers.get(value, ()) if step.op not in SIZES}
        if stand_in(facts, [name], list(readers), values, 0.0):
            found.append(name)
    return found


def masks_by_value(facts: Facts) -> dict[str, set[float]]:
    """The magnitudes, of 1e9 or more, that the graph writes into each value at some positions and not at others."""
    by_size: dict[float, dict[str, _Reach]] = defaultdict(dict)
    for name, stats in facts.stats.items():
        if name not in facts.flow.inputs and _has_one_large_value(facts, name):
            by_size[stats.peak][name] = _Reach(stats.peak, stats.peak, _has_ordinary_elements(facts, name))
    found: dict[str, set[float]] = defaultdict(set)
    for sources in by_size.values():
        for name, reach in _follow(facts, sources, set(carriers(facts, sources))).items():
            if reach.is_selected:
                found[name] |= {size for size in (reach.least, reach.most) if size >= MASK_MAGNITUDE}
    return found


def is_stored_mask(facts: Facts, name: str) -> bool:
    """Whether the tensor holds one large value among ordinary ones."""
    return _has_one_large_value(facts, name) and _has_ordinary_elements(facts, name)


def _has_one_large_value(facts: Facts, name: str) -> bool:
    peak = facts.stats[name].peak
    return peak >= FAR and bool(np.abs(_large_elements(facts, name)).min() > 0.9 * peak)


def _follow(facts: Facts, sources: Mapping[str, _Reach], carrying: set[Step]) -> dict[str, _Reach]:
    """The reach of each value. Those after a step that treats the constant as no mask are left out."""
    reaches = dict(sources)
    steps = [step for step in facts.flow.steps if step in carrying and step.key not in sources]
    # A loop's body comes before the step that feeds it, so it takes a sweep for each such step, and one to confirm.
    for _ in range(sum(step.op in CONTROL for step in steps) + 2):
        before = dict(reaches)
        for step in steps:
            reach = _after(facts, step, reaches)
            for port in step.writes:
                if reach:
                    reaches[port.value] = reach
                else:
                    reaches.pop(port.value, None)
        if reaches == before:
            return reaches
    return dict(sources)  # A loop keeps adding to it.


def _after(facts: Facts, step: Step, reaches: Mapping[str, _Reach]) -> _Reach | None:
    masked = [reaches[name] for name in step.data if name in reaches]
    others = [name for name in step.data if name not in reaches]
    if not masked:
        return None
    least, most = min(reach.least for reach in masked), max(reach.most for reach in masked)
    is_selected = any(reach.is_selected for reach in masked)

    if step.op in ("Mul", "Div"):
        if len(others) != 1:
            return None
        if step.op == "Mul" and holds_flags(facts, others[0]):
            return _Reach(least, most, True)
        factor = abs(facts.flow.scalar(others[0]) or 0)
        if not 0 < factor < math.inf:
            return None
        factor = factor if step.op == "Mul" else 1 / factor
        return _Reach(least * factor, most * factor, is_selected)
    if step.op in _ADDING:
        if not all(reach.is_selected for reach in masked):
            return None
        return _Reach(least, sum(reach.most for reach in masked), True)
    if step.op in _BOUNDING and (not is_selected or any(_is_far(facts, name) for name in others)):
        return None
    return _Reach(least, most, is_selected or step.op in _SELECTING)


def _absorbs(facts: Facts, step: Step, reaches: Mapping[str, _Reach]) -> bool:
    """Whether the step gives the same for any value that is far enough out."""
    masked = [reaches[name] for name in step.inputs if name in reaches]
    others = [name for name in step.inputs if name not in reaches]
    if step.op == "Cast":
        return facts.flow.types.get(step.key) == "tensor(bool)"
    if not any(reach.is_selected for reach in masked):
        return False
    if step.op not in COMPARISONS:
        return step.op in _ABSORBERS
    if others:
        return others[0] in facts.stats and not _is_far(facts, others[0])
    if any(math.isinf(facts.flow.scalar(name) or 0) for name in step.inputs):
        return True
    # Exporters look for the masked positions with `mask == lowest`.
    return step.op == "Equal" and masked[0].least == masked[1].least


def _is_far(facts: Facts, name: str) -> bool:
    return name in facts.stats and facts.stats[name].peak >= FAR


def holds_flags(facts: Facts, value: str) -> bool:
    """Whether the graph shows that the value holds only zeros and ones, or their negatives."""
    flow = facts.flow
    pending, seen = [value], set()
    while pending:
        name = pending.pop()
        step = flow.producer.get(name)
        if name in seen or flow.types.get(name) == "tensor(bool)":
            continue
        seen.add(name)
        if name in flow.inputs:
            is_flags = "mask" in name.lower()
        elif name in flow.stored:
            chunks = tensors.value_chunks(flow.stored[name].tensor)
            is_flags = all(np.isin(chunk, (-1, 0, 1)).all() for chunk in chunks)
        elif step is None:
            is_flags = False
        elif step.op == "ConstantOfShape":
            fill = walk.attribute(step.node, "value")
            is_flags = fill is None or tensors.to_array(fill).item() in (-1, 0, 1)
        elif step.op in MOVES or step.op in ("Cast", "Mul", "Neg", "Abs", "Min", "Max"):
            is_flags = True
            pending += step.data
        else:  # `1 - x` is how a mask is inverted, whatever `x` is called.
            is_inverted = step.op == "Sub" and 1 in map(flow.scalar, step.inputs) and name not in facts.activations
            is_flags = is_inverted or step.op in ("Sign", "EyeLike")
        if not is_flags:
            return False
    return True


def _are_ranked(facts: Facts, sources: list[str], steps: list[Step]) -> bool:
    """Whether constants of several sizes can compete for a maximum. One stand-in for all would make them tie."""
    large = np.concatenate([_large_elements(facts, name, facts.half.largest) for name in sources])
    if not large.size or np.abs(large).min() > 0.99 * np.abs(large).max():
        return False
    return bool((large > 0).any()) or any(step.op in _PREFERRING_THE_LOWEST for step in steps)


def _chunks(facts: Facts, source: str) -> Iterable[np.ndarray]:
    return tensors.value_chunks(facts.constants[source])


def _large_elements(facts: Facts, source: str, bound: float = FAR) -> np.ndarray:
    """The distinct finite elements of a constant from this magnitude on."""
    found = [np.unique(chunk[np.isfinite(chunk) & (np.abs(chunk) >= bound)]) for chunk in _chunks(facts, source)]
    return np.concatenate([np.zeros(0), *found])


def _has_ordinary_elements(facts: Facts, source: str) -> bool:
    is_sparse = source in facts.flow.stored and facts.flow.stored[source].sparse is not None
    return is_sparse or any((np.abs(chunk) < FAR).any() for chunk in _chunks(facts, source))
