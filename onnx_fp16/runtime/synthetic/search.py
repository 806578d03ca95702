"""Tries sizes until the model accepts a feed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.precision.flow import Flow
from onnx_fp16.runtime.cache import next_step
from onnx_fp16.runtime.session import Feed, Outputs, RunError
from onnx_fp16.runtime.synthetic.feeds import Recipe, axis_names, make_feed
from onnx_fp16.runtime.synthetic.roles import Input, Role, describe_inputs

SAMPLE_COUNT = 4
PROBE_LENGTH = 512

Run = Callable[[Feed], Outputs]
"""Runs the fp32 model, and raises `RunError` if the feed will not do."""


class Synthesiser:
    def __init__(self, flow: Flow, shapes: Mapping[str, int]) -> None:
        self.flow, self.shapes = flow, shapes
        self.inputs = describe_inputs(flow)
        self.last_error = ""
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

    def samples(self, run: Run) -> Iterator[tuple[Feed, Outputs]]:
        found = self._first(run, _recipes(self.inputs))
        if found is None:
            raise InputError(
                f"No synthetic sample runs on this model: {self.last_error}. "
                "Give real inputs with --samples, or the sizes of dynamic axes with --shape."
            )
        recipe, feed, outputs = found
        yield feed, outputs
        cached = any(spec.role is Role.CACHE for spec in self.inputs)
        for variant in range(1, SAMPLE_COUNT if self.inputs else 1):
            if cached and variant % 2 and (step := self._attempt(run, next_step(feed, outputs))):
                yield step
                continue
            same = replace(recipe, variant=variant)
            varied = replace(same, batch=1 + variant % 3, length=recipe.length * (3 + variant) // 4 or 1)
            if found := self._first(run, [varied, same] if variant > 1 else [same]):
                _, feed, outputs = found
                yield feed, outputs

    def probes(self, run: Run, like: Feed) -> Iterator[tuple[str, Feed, Outputs]]:
        """Samples are narrower than traffic: one unseen token can raise a peak 70 times."""
        ids = [spec for spec in self.inputs if spec.role is Role.IDS and spec.shape]
        if not ids:
            return
        tables = {stored.dims[0] for stored in self.flow.stored.values() if len(stored.dims) == 2}
        # A table of positions sets the model's limit, and some models skip its first two rows.
        limits = {PROBE_LENGTH, 256, 128, 64, 32, 8, 1} | {rows - skip for rows in tables for skip in (0, 2)}
        lengths = sorted((length for length in limits if 0 < length <= PROBE_LENGTH), reverse=True)
        long = self._first(run, [Recipe(1, length, filled=(1.0,), variant=7) for length in lengths], like)
        if long is None:
            return
        yield f"the probe of {long[1][ids[0].name].shape[-1]} random tokens", long[1], long[2]
        fixed_batch = isinstance(ids[0].shape[0], int) and ids[0].shape[0] < 3
        for filled in [(0.5,), (0.0,)] if fixed_batch else [(1.0, 0.5, 0.0)]:
            padded = Recipe(3, min(long[0].length, 32), filled=filled, variant=8)
            if found := self._first(run, [padded, replace(padded, filled=(0.5,))], like):
                yield "the probe with padded rows", found[1], found[2]

    def _first(
        self, run: Run, recipes: Sequence[Recipe], like: Feed | None = None
    ) -> tuple[Recipe, Feed, Outputs] | None:
        tried = set()
        for recipe in recipes:
            try:
                feed = make_feed(self.inputs, recipe, {} if like else self.shapes, like)
            except InputError:
                if recipe is recipes[0] and not like:
                    raise
                continue
            sizes = (recipe.positive, recipe.filled, *(getattr(value, "shape", None) for value in feed.values()))
            if sizes not in tried:
                tried.add(sizes)
                if found := self._attempt(run, feed):
                    return recipe, *found
        return None

    def _attempt(self, run: Run, feed: Feed) -> tuple[Feed, Outputs] | None:
        try:
            return feed, run(feed)
        except RunError as error:
            self.last_error = self.last_error or str(error)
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
