"""Finds feeds that a model accepts.

A graph seldom declares all that it needs of its inputs' sizes. So feeds are made from a list of recipes, the
likeliest first, and the fp32 model itself decides: the first recipe that it runs is then varied.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx_fp16.errors import CannotBeRun, InputError, RunError, suggestion
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.interface.decoding import next_feed
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel
from onnx_fp16.samples.cost import cost_of, predicts_its_length
from onnx_fp16.samples.synthetic.feeds import Recipe, axis_names, distinct_feeds, make_feed, shapes_of
from onnx_fp16.samples.synthetic.signals import scales_of
from onnx_fp16.targets.half import FLOAT16

SAMPLE_COUNT = 4
_FEWEST_ON_A_SCALE = 2
_SHORT_PHRASE = 12
_LOW_IMAGE, _WIDE = 64, 8
_AFFORDABLE = 0.75  # Nominal seconds for one sample.


class Accepted(NamedTuple):
    """A feed that the fp32 model takes."""

    recipe: Recipe
    feed: Feed
    outputs: Outputs


class Synthesiser:
    def __init__(self, flow: Flow, interface: Interface, shapes: Mapping[str, int]) -> None:
        self.flow, self.interface, self.inputs, self.shapes = flow, interface, interface.inputs, shapes
        self.first_error = ""
        self._costs: dict[object, float] = {}
        known = axis_names(self.inputs)
        for name in shapes:
            if name not in known:
                listed = f"It has: {', '.join(sorted(known)[:12])}." if known else "All its axes are fixed."
                raise InputError(
                    f"--shape: the model's inputs have no dynamic axis {name!r}.{suggestion(name, known)} {listed}"
                )

    @property
    def has_noise_for_signals(self) -> bool:
        """Whether noise stands in for measurements that are no images or sound, such as a spectrogram."""
        shapes = shapes_of(self.inputs, _recipes(self.inputs)[0], self.shapes)
        return any(len(spec.shape) > 1 and not scales_of(spec, shapes[spec.name]) for spec in _signals(self.inputs))

    def scale_names(self, first: Accepted) -> list[str]:
        """For each scale that images and sound are tried on, such as "'x' from 0 to 255". There is at least one."""
        scales = {spec.name: scales_of(spec, first.feed[spec.name].shape) for spec in self.interface.tensors.values()}
        name = max(scales, key=lambda name: len(scales[name]), default="")
        return [f"{name!r} from {low:g} to {high:g}" for low, high in scales.get(name, ())] or [""]

    def first(self, run: RunModel) -> Accepted:
        recipes = _recipes(self.inputs)
        if predicts_its_length(self.flow):
            recipes.insert(0, Recipe(1, _SHORT_PHRASE))
        first = self._first_accepted(run, self._affordable_first(recipes))
        if first is None:
            make_feed(self.inputs, recipes[0], self.shapes)  # If it is too large, that is the cause to name.
            raise CannotBeRun(
                f"No synthetic sample runs on this model: {self.first_error}. "
                "Give real inputs with --samples, or the sizes of dynamic axes with --shape."
            )
        return first

    def on_scale(self, run: RunModel, first: Accepted, scale: int) -> Iterator[Accepted]:
        """Samples like the first, which is among those on scale 0. There are none if the model refuses the scale."""
        if not scale:
            yield first
        if not self.inputs:
            return
        count = max(SAMPLE_COUNT // len(self.scale_names(first)), _FEWEST_ON_A_SCALE)
        latest, cache = first, self.interface.cache
        for variant in range(max(scale * count, 1), (scale + 1) * count):
            if cache and variant % 2:  # Every other sample of a decoder is the step after the one before.
                feed = next_feed(self.interface, cache, latest.feed, latest.outputs)
                if (outputs := self._outputs(run, feed)) is not None:
                    yield Accepted(latest.recipe, feed, outputs)
                    continue
            if found := self._first_accepted(run, self._varied(replace(first.recipe, variant=variant, scale=scale))):
                latest = found
                yield found

    def _varied(self, recipe: Recipe) -> Iterator[Recipe]:
        """At other sizes if the model takes those."""
        wide = replace(recipe, stretch=_WIDE)
        shapes = shapes_of(self.inputs, recipe, self.shapes)
        is_low = recipe.length <= _LOW_IMAGE and any(spec.image_axes(shapes[spec.name]) for spec in self.inputs)
        if is_low and self._seconds(wide) <= _AFFORDABLE:
            yield wide  # A model that takes only low images reads lines of text.
        if recipe.variant % SAMPLE_COUNT > 1:
            length = max(recipe.length * (3 + recipe.variant % SAMPLE_COUNT) // 4, 1)
            yield replace(recipe, batch=min(1 + recipe.variant % 3, recipe.batch + 1), length=length)
        yield recipe

    def _affordable_first(self, recipes: Sequence[Recipe]) -> Iterator[Recipe]:
        """A VAE decoder takes minutes on a latent as large as an image. So costly recipes come last."""
        if not any(spec.is_dynamic(axis) for spec in _signals(self.inputs) for axis in range(1, len(spec.shape))):
            yield from recipes
            return
        costly = []
        for recipe in recipes:
            for batch in dict.fromkeys((recipe.batch, 1)):
                if self._seconds(replace(recipe, batch=batch)) <= _AFFORDABLE:
                    yield replace(recipe, batch=batch)
                    break
            else:
                costly.append(recipe)
        yield from sorted(costly, key=self._seconds)

    def _seconds(self, recipe: Recipe) -> float:
        """What the recipe's sizes add to the cost of a run."""
        shapes = shapes_of(self.inputs, recipe, self.shapes)
        key = tuple(shapes.values())
        if key not in self._costs:
            self._costs[key] = cost_of(self.flow, FLOAT16, shapes).growing
        return self._costs[key]

    def _first_accepted(self, run: RunModel, recipes: Iterable[Recipe]) -> Accepted | None:
        for recipe, feed in distinct_feeds(self.inputs, recipes, self.shapes):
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


def _signals(inputs: Sequence[Input]) -> list[Input]:
    return [spec for spec in inputs if spec.is_data and (spec.dtype.kind == "f" or spec.dtype == "uint8")]


def _recipes(inputs: Sequence[Input]) -> list[Recipe]:
    """The likeliest sizes first."""
    open_ended = [spec for spec in _signals(inputs) if spec.shape and spec.is_dynamic(len(spec.shape) - 1)]
    planes = [spec for spec in _signals(inputs) if len(spec.shape) == 4 and spec.is_dynamic(2)]
    planes += [spec for spec in open_ended if len(spec.shape) == 4]
    if planes:
        channels = planes[0].hints.get(1, planes[0].shape[1])
        is_latent = isinstance(channels, int) and channels > 3 and planes[0].is_dynamic(3)
        lengths = [32, 16, 64, 8, 224] if is_latent else [224, 128, 48, 32, 64, 256, 640, 8]
    elif any(spec.role is Role.AUDIO for spec in open_ended):
        lengths = [max(16000, 4 * max(spec.window for spec in open_ended)), 512, 4000, 64, 256, 8]
    elif any(len(spec.shape) == 2 for spec in open_ended):
        lengths = [512, 16000, 64, 256, 8]
    else:
        lengths = [64, 16, 8, 512, 3000, 4]
    plain = [Recipe(2, length, unnamed_is_batch=state) for length in lengths for state in (False, True)]
    unusual = [Recipe(1, lengths[0]), Recipe(2, 16, past=4), Recipe(2, 1, past=4), Recipe(8, 8), Recipe(1, 1)]
    orders = (False, True) if sum(spec.is_setting and bool(spec.compared_range) for spec in inputs) > 1 else (False,)
    return [
        replace(recipe, positive=positive, descending=descending)
        for recipe in plain + unusual
        for positive in (False, True)
        for descending in orders
    ]
