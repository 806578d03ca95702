"""Probes: samples that are changed in a way that traffic changes, such as in level, size, length or position.

A few samples are narrower than traffic. Each function here yields `Proposal`s, and one becomes a `Probe` if the fp32
model takes one of its feeds. Probes are sized by their cost, so that together they take about what the samples take.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from onnx_fp16.errors import RunError
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.report import Dropped
from onnx_fp16.runtime.feeds import Feed, RunModel, has_nan
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.probes import signals, tokens
from onnx_fp16.samples.probes.change import Change, Probe, Proposal
from onnx_fp16.samples.probes.sources import Sources
from onnx_fp16.targets import HalfType

__all__ = ["Change", "Probe", "make_probes"]

_ALWAYS_MADE = 2  # However costly the model is.


def make_probes(
    flow: Flow,
    half: HalfType,
    interface: Interface,
    run: RunModel,
    samples: Sequence[OnDisk],
    states: Collection[str],
    half_inputs: Collection[str] = (),
) -> Iterator[Probe | Dropped]:
    """`samples` holds the feeds. The inputs named in `states` are left as they are.

    No caller can give the `half_inputs` a value that the half type does not hold, so no probe does.
    """

    def as_callers_give_it(feed: Feed) -> Feed:
        bounded = {name: np.clip(feed[name], -half.largest, half.largest) for name in half_inputs if name in feed}
        return feed | {name: np.asarray(values.astype(half.dtype), values.dtype) for name, values in bounded.items()}

    sources = Sources(flow, half, interface, samples, states)
    made = 0
    # The most telling come first. Sizes come last, and take what is left of the budget.
    for propose in (tokens.long_and_padded, signals.levels, tokens.positions, tokens.other_ids, signals.sizes):
        for proposal in propose(sources):
            price = 0.0 if proposal.is_essential else proposal.seconds
            if made >= _ALWAYS_MADE and price > max(sources.budget, 0.0):
                yield from _dropped(islice(proposal.choices, 1), "it would take longer than the samples do")
                continue
            choices = ((change, as_callers_give_it(feed)) for change, feed in proposal.choices)
            for found in _until_accepted(replace(proposal, choices=choices), run):
                if isinstance(found, Probe):
                    sources.budget -= price
                    made += 1
                yield found


def _until_accepted(proposal: Proposal, run: RunModel) -> Iterator[Probe | Dropped]:
    for change, feed in proposal.choices:
        try:
            outputs = run(feed)
        except RunError:
            yield from _dropped([(change, feed)], "the fp32 model refuses it")
            continue
        if change.rows is not None or not has_nan(outputs):  # A row that is all padding may well give NaN.
            yield Probe(change, feed, outputs, proposal.seconds)
            return
        yield from _dropped([(change, feed)], "the fp32 model gives NaN for it")


def _dropped(choices: Iterable[tuple[Change, Feed]], reason: str) -> Iterator[Dropped]:
    return (Dropped(f"the probe {change.name}", reason) for change, _ in choices)
