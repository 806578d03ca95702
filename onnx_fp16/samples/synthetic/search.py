"""Finds feeds that a model accepts.

A graph seldom declares all that it needs of its inputs' sizes. So feeds are made from a list of recipes, the
likeliest first, and the fp32 model itself decides: the first recipe that it runs is then varied.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx_fp16.errors import InputError, RunError, suggestion
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.interface import cache_pairs
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel
from onnx_fp16.samples.scenario import decoding_of
from onnx_fp16.samples.synthetic.feeds import Recipe, axis_names, make_feed
from onnx_fp16.samples.synthetic.roles import Input, Role, describe_inputs

SAMPLE_COUNT = 4
PROBE_LENGTH = 512


class Accepted(NamedTuple):
    """A feed that the fp32 model takes."""

    recipe: Recipe
    feed: Feed
    outputs: Outputs


class Synthesiser:
    def __init__(self, flow: Flow, shapes: Mapping[str, int]) -> None:
        self.flow, self.shapes = flow, shapes
        self.inputs = describe_inputs(flow)
        self.first_error = ""
        known = axis_names(self.inputs)
        for name in shapes:
            if name not in known:
                listed = f"It has: {', '.join(sorted(known)[:12])}." if known else "All its axes are fixed."
                raise InputError(
                    f"--shape: the model's inputs have no dynamic axis {name!r}.{suggestion(name, known)} {listed}"
                )

    @property
    def has_noise_for_signals(self) -> bool:
        """Whether noise stands in for what may be images or audio."""
        return any(spec.role is Role.OTHER and spec.dtype.kind == "f" and len(spec.shape) > 1 for spec in self.inputs)

    def samples(self, run: RunModel) -> Iterator[tuple[Feed, Outputs]]:
        """Each sample's feed, with what the model gives for it."""
        first = self._first_accepted(run, _recipes(self.inputs))
        if first is None:
            raise InputError(
                f"No synthetic sample runs on this model: {self.first_error}. "
                "Give real inputs with --samples, or the sizes of dynamic axes with --shape."
            )
        yield first.feed, first.outputs
        if not self.inputs:
            return
        has_cache = any(spec.role is Role.CACHE for spec in self.inputs)
        latest = first
        for variant in range(1, SAMPLE_COUNT):
            if has_cache and variant % 2:  # Every other sample of a decoder is the step after the one before.
                decoding = decoding_of(
                    self.inputs, cache_pairs(latest.feed, latest.outputs), latest.feed, latest.outputs
                )
                feed = decoding.next_feed(latest.feed, latest.outputs)
                if (outputs := self._outputs(run, feed)) is not None:
                    yield feed, outputs
                    continue
            recipes = [replace(first.recipe, variant=variant)]
            if variant > 1:
                length = max(first.recipe.length * (3 + variant) // 4, 1)
                recipes.insert(0, replace(recipes[0], batch=1 + variant % 3, length=length))
            if found := self._first_accepted(run, recipes):
                latest = found
                yield found.feed, found.outputs

    def probes(self, run: RunModel, like: Feed) -> Iterator[tuple[str, Feed, Outputs]]:
        """Each probe's name, feed and outputs. Inputs that do not run along the tokens come from the feed `like`.

        Samples are narrower than traffic: one unseen token can raise a peak 70 times.
        """
        ids = next((spec for spec in self.inputs if spec.role is Role.IDS and spec.shape), None)
        if ids is None:
            return
        # A table of positions sets the model's limit, and some models skip its first two rows.
        table_rows = {stored.dims[0] for stored in self.flow.stored.values() if len(stored.dims) == 2}
        limits = {PROBE_LENGTH, 256, 128, 64, 32, 8, 1} | table_rows | {rows - 2 for rows in table_rows}
        lengths = sorted((length for length in limits if 0 < length <= PROBE_LENGTH), reverse=True)
        long = self._first_accepted(run, [Recipe(1, length, filled=(1.0,), variant=7) for length in lengths], like)
        if long is None:
            return
        yield f"the probe of {long.feed[ids.name].shape[-1]} random tokens", long.feed, long.outputs

        # A full row, a half-padded one and one that is all padding: in one batch, if the model takes three rows.
        batches: list[tuple[float, ...]] = [(1.0, 0.5, 0.0)]
        if isinstance(ids.shape[0], int) and ids.shape[0] < 3:
            batches = [(0.5,), (0.0,)]
        for filled in batches:
            padded = Recipe(3, min(long.recipe.length, 32), filled=filled, variant=8)
            if found := self._first_accepted(run, [padded, replace(padded, filled=(0.5,))], like):
                yield "the probe with padded rows", found.feed, found.outputs

    def _first_accepted(self, run: RunModel, recipes: Sequence[Recipe], like: Feed | None = None) -> Accepted | None:
        tried = set()
        for recipe in recipes:
            try:
                feed = make_feed(self.inputs, recipe, {} if like else self.shapes, like)
            except InputError:  # The feed would be too large. For the likeliest sample, the user must hear of that.
                if recipe is recipes[0] and not like:
                    raise
                continue
            # Where axes are fixed, many recipes come to the same.
            outline = (recipe.positive, recipe.filled, *(getattr(value, "shape", None) for value in feed.values()))
            if outline in tried:
                continue
            tried.add(outline)
            if (outputs := self._outputs(run, feed)) is not None:
                return Accepted(recipe, feed, outputs)
        return None

    def _outputs(self, run: RunModel, feed: Feed) -> Outputs | None:
        """None if the model refuses the feed."""
        try:
            return run(feed)
        except RunError as error:
            self.first_error = self.first_error or str(error)
            return None


def _recipes(inputs: Sequence[Input]) -> list[Recipe]:
    """The likeliest sizes first."""
    signals = [spec for spec in inputs if spec.role is Role.OTHER and spec.dtype.kind == "f"]
    if any(len(spec.shape) == 4 and not isinstance(spec.shape[-1], int) for spec in signals):
        lengths = [224, 48, 32, 64, 256, 640, 8]
    elif any(len(spec.shape) == 2 and not isinstance(spec.shape[-1], int) for spec in signals):
        lengths = [512, 16000, 64, 256, 8]
    else:
        lengths = [64, 16, 8, 512, 3000, 4]
    plain = [Recipe(2, length, unnamed_is_batch=state) for length in lengths for state in (False, True)]
    unusual = [Recipe(1, lengths[0]), Recipe(2, 16, past=4), Recipe(2, 1, past=4), Recipe(8, 8), Recipe(1, 1)]
    return [replace(recipe, positive=positive) for recipe in plain + unusual for positive in (False, True)]
