"""Probes for measured inputs: audio, series and features at other levels, images in other light, and all larger."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import MATRIX, ops
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.cost import predicts_its_length
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.probes.change import Change, Proposal
from onnx_fp16.samples.probes.sources import Sources

_LEVELS = (0.001, 4.0, 0.03)  # The most telling first.
_LEVELS_OF_FEATURES = (4.0, 0.25)  # A spectrogram or a latent has been normalised, and never falls silent.
_MOST_TRACKS = 32
_ANY_LEVEL = 1000.0  # For a model that normalises its input itself, and so claims to take any.
_DARKER, _BRIGHTER = 0.1, 0.25  # The share of its contrast that an image keeps.
_MOST_GROWTH = 16
_MOST_ELEMENTS = 2**22
_MOST_SIGNALS = 4
_NORMALISERS = ops("InstanceNormalization MeanVarianceNormalization LpNormalization")


def levels(sources: Sources) -> Iterator[Proposal]:
    for spec in _signals(sources):
        sizes = [_size(values) for values in sources.values(spec)]
        varied = [(sample, size) for sample, size in zip(sources.samples, sizes, strict=True) if size]
        if not varied:
            continue
        sample, own_size = varied[0]
        if spec.image_axes(sample.shapes[spec.name]):
            yield _proposal(sources, sample, Change(spec.name, f"with {spec.name!r} darker", "darker"), _darker)
            yield _proposal(sources, sample, Change(spec.name, f"with {spec.name!r} brighter", "brighter"), _brighter)
            continue
        for level in _levels_for(sources.flow, spec, sample.shapes[spec.name]):
            # A level is counted from the quietest sample, or from the loudest.
            factor = level * (min if level < 1 else max)(size for _, size in varied) / own_size
            change = Change(spec.name, f"with {spec.name!r} at {level:g}× its level", "", level, is_margin=level > 1)
            yield _proposal(sources, sample, change, _times(factor))


def sizes(sources: Sources) -> Iterator[Proposal]:
    """The largest sample, repeated along the dynamic axes of its first signal or of its tokens."""
    sample = sources.samples[-1]
    if predicts_its_length(sources.flow):
        return
    for spec in (*_signals(sources), *sources.with_role(Role.IDS)):
        shape = sample.shapes[spec.name]
        axes = [
            axis for axis in spec.image_axes(shape) or range(1, len(shape)) if spec.is_dynamic(axis) and shape[axis] > 1
        ]
        if not axes or spec.hints.keys() >= set(axes):
            continue
        axes = [axis for axis in axes if axis not in spec.hints]
        affordable = []
        for repeats in (16, 8, 4, 3, 2):
            growth = repeats ** len(axes)
            is_small = growth <= _MOST_GROWTH and growth * math.prod(shape[1:]) <= _MOST_ELEMENTS
            if is_small and sources.seconds_of_part(sample, growth) <= sources.budget:
                affordable.append(repeats)
        if affordable:
            seconds = sources.seconds_of_part(sample, affordable[0] ** len(axes))
            yield Proposal(_repeated(sources, sample, spec, axes, affordable), seconds)
        return


def _signals(sources: Sources) -> list[Input]:
    """The inputs that hold measurements, the largest first. Not settings, flags, or what another model computed."""
    shapes, has_tokens = sources.samples[0].shapes, any(len(spec.shape) > 1 for spec in sources.with_role(Role.IDS))
    found = []
    for spec in (spec for spec in sources.changeable if spec.is_data):
        is_image = bool(spec.image_axes(shapes[spec.name]))
        is_measured = spec.dtype.kind == "f" or spec.dtype == np.int16 or (spec.dtype == np.uint8 and is_image)
        has_length = any(spec.is_dynamic(axis) for axis in range(1, len(spec.shape)))
        is_other = spec.is_setting or spec.is_embedding or (has_tokens and not is_image and not has_length)
        if (is_other or not is_measured) and not (spec.is_declared and spec.role in (Role.IMAGE, Role.AUDIO)):
            continue
        if not all(np.isin(values, (0, 1)).all() for values in sources.values(spec)):
            found.append(spec)
    return sorted(found, key=lambda spec: -math.prod(shapes[spec.name]))[:_MOST_SIGNALS]


def _levels_for(flow: Flow, spec: Input, shape: tuple[int, ...]) -> tuple[float, ...]:
    if _is_normalised(flow, spec.name):
        return (*_LEVELS, _ANY_LEVEL)
    has_many_channels = len(shape) > 2 and sorted(shape[1:])[-2] > _MOST_TRACKS
    return _LEVELS_OF_FEATURES if has_many_channels and spec.role is not Role.AUDIO else _LEVELS


def _size(values: np.ndarray) -> float:
    """The root mean square, or zero if the values are all the same."""
    finite = values[np.isfinite(values)].astype(np.float64)
    return float(np.sqrt(np.mean(finite**2))) if finite.size and finite.min() < finite.max() else 0.0


def _proposal(sources: Sources, sample: OnDisk, change: Change, alter: Callable[[np.ndarray], np.ndarray]) -> Proposal:
    def choices() -> Iterator[tuple[Change, Feed]]:
        for feed in sources.parts(sample):
            dtype = feed[change.input].dtype
            altered = alter(feed[change.input].astype(np.float64))
            limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
            altered = np.where(np.isfinite(altered), np.clip(altered, limits.min, limits.max), altered)
            yield change, feed | {change.input: (altered if dtype.kind == "f" else altered.round()).astype(dtype)}

    return Proposal(choices(), sources.seconds_of_part(sample))


def _times(factor: float) -> Callable[[np.ndarray], np.ndarray]:
    """A row that is quieter than its sample gets only as quiet as the probe's name says."""

    def scaled(values: np.ndarray) -> np.ndarray:
        if factor >= 1 or values.ndim < 2:
            return values * factor
        sizes = np.array([_size(row) or math.inf for row in values])
        factors = np.clip(factor * _size(values) / sizes, factor, 1)
        return values * factors.reshape(-1, *[1] * (values.ndim - 1))

    return scaled


def _darker(image: np.ndarray) -> np.ndarray:
    """Its own extremes stand for black and white, however it was normalised."""
    return np.nanmin(image) + _DARKER * (image - np.nanmin(image))


def _brighter(image: np.ndarray) -> np.ndarray:
    return np.nanmax(image) - _BRIGHTER * (np.nanmax(image) - image)


def _repeated(
    sources: Sources, sample: OnDisk, leader: Input, axes: list[int], choices: list[int]
) -> Iterator[tuple[Change, Feed]]:
    """Each axis of another input that runs along the leader's is repeated too."""
    lengths = {sample.shapes[leader.name][axis] for axis in axes}
    for repeats in choices:
        for feed in sources.parts(sample):
            larger = dict(feed)
            for spec in sources.inputs:
                values = feed.get(spec.name)
                if not isinstance(values, np.ndarray) or values.ndim != len(spec.shape) or spec.role is Role.CACHE:
                    continue
                along = [
                    axis for axis in range(1, values.ndim) if spec.is_dynamic(axis) and values.shape[axis] in lengths
                ]
                along = axes if spec is leader else along
                larger[spec.name] = np.tile(values, [repeats if axis in along else 1 for axis in range(values.ndim)])
                if spec.role is Role.LENGTH:
                    larger[spec.name] = np.asarray(values * repeats)
                elif spec.role is Role.POSITIONS and along:
                    larger[spec.name][...] = np.arange(larger[spec.name].shape[-1])
            size = "×".join(str(larger[leader.name].shape[axis]) for axis in axes)
            span = f"up to {size}" if len(axes) > 1 else f"a length of up to {size}"
            yield (
                Change(leader.name, f"with {leader.name!r} repeated to a size of {size}", span, is_margin=True),
                larger,
            )


def _is_normalised(flow: Flow, name: str) -> bool:
    """Whether the input is divided by a statistic of its own before any matrix product reads it."""
    before_products = flow.downstream([name], lambda step, value: value in step.data and step.op not in MATRIX)
    own = {output for step in before_products for output in step.outputs}

    def normalises(step: Step) -> bool:
        return step.op in _NORMALISERS or (
            step.op == "Div" and step.inputs[1] in own and step.inputs[0] in own | {name}
        )

    raw = flow.downstream([name], lambda step, value: value in step.data and not normalises(step))
    # In a residual network each block divides the stream, and none of them is meant for the input.
    return 0 < sum(map(normalises, before_products)) <= 4 and not any(step.op in MATRIX for step in raw)
