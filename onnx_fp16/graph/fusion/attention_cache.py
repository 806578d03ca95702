"""What a decoder does to its keys and values before attention: it appends them to a cache, and repeats their heads."""

from __future__ import annotations

from typing import NamedTuple

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion.attention_match import AS_IT_IS, Attention, Operand, trace_operand
from onnx_fp16.graph.fusion.size_reads import places_to_read
from onnx_fp16.graph.fusion.view import View


class Cache(NamedTuple):
    """Each field has the keys first, and then the values."""

    new: list[str]
    """As [batch, length, width]."""
    past: list[str]
    present: list[str]

    @property
    def length(self) -> list[tuple[str, int]]:
        """The values and axes whose sizes add up to the number of keys."""
        return [(self.past[0], 2), (self.new[0], 1)]


def without_repeats(view: View, operands: tuple[Operand, Operand]) -> tuple[tuple[Operand, Operand], int]:
    """The keys and values before each head is repeated, and how many queries' heads share one of theirs."""
    key, value = (_repeated(view, operand) for operand in operands)
    if key is None or value is None or key[1] != value[1]:
        return operands, 1
    return (key[0], value[0]), key[1]


def _repeated(view: View, operand: Operand) -> tuple[Operand, int] | None:
    """Exporters repeat heads as Reshape(Expand(Unsqueeze(x, 2)))."""
    merge = view.producer(operand.source, "Reshape") if operand.perm == AS_IT_IS else None
    expand = view.producer(merge.input[0], "Expand") if merge else None
    unsqueeze = view.producer(expand.input[0], "Unsqueeze") if expand else None
    if expand is None or unsqueeze is None:
        return None
    source = unsqueeze.input[0]
    own, opened, grown, merged = (
        view.shape(name) or () for name in (source, unsqueeze.output[0], expand.output[0], operand.source)
    )
    if len(own) != 4 or len(grown) != 5 or opened != (*own[:2], 1, *own[2:]):
        return None
    heads, groups = own[1], grown[2]
    if not isinstance(heads, int) or not isinstance(groups, int) or grown[1] != heads:
        return None
    if merged[1] != heads * groups or merged[3] != own[3]:
        return None
    inner = trace_operand(view, source, AS_IT_IS, may_scale=False)
    return inner._replace(scale=operand.scale, flat_scale=operand.scale), groups


def find_cache(view: View, found: Attention, operands: tuple[Operand, Operand]) -> Cache | None:
    """The cache, if the fused operator can append to it in the Concats' place."""
    cache = Cache([], [], [])
    for operand in operands:
        concat = view.producer(operand.source, "Concat") if operand.perm == AS_IT_IS else None
        if concat is None or len(concat.input) != 2 or walk.attribute(concat, "axis") not in (2, -2):
            return None
        flat = trace_operand(view, concat.input[1], AS_IT_IS, may_scale=False).flat
        if not flat or operand.source in cache.present:
            return None
        cache.new.append(flat)
        cache.past.append(concat.input[0])
        cache.present.append(operand.source)
    return None if _is_needed_earlier(view, found, cache.present) else cache


def _is_needed_earlier(view: View, found: Attention, present: list[str]) -> bool:
    """Whether the operator's own inputs depend on the cache, as a mask does that takes its length from there."""
    needed = {term.value for term in found.scores.terms} | {found.operands[0].source}
    if found.scores.terms:
        needed.update(name for name, _ in places_to_read(view, found.lengths[0]))
    # Nothing that comes of the scores can be needed for them.
    later = view.flow.downstream(present, lambda step, _: step.op != "Softmax" and step.key != found.weighted.output[0])
    return not needed.isdisjoint([*present, *(name for step in later for name in step.outputs)])
