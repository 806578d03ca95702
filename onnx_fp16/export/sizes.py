"""Finds out, by running torch, at which sizes a model works, and so which axes of its graph can be dynamic."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from onnx_fp16.errors import InputError
from onnx_fp16.export.axes import Axes, varying_axes
from onnx_fp16.export.symbolic_ints import symbolic_ints
from onnx_fp16.export.tracing import Computation, Exported, trace
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.samples.lazy_feeds import Feeds

# Torch reads a size of 0 or 1 as a constant.
_SMALLEST_DYNAMIC = 2
_PICTURE_SIZES_TRIED = 4


@dataclass(frozen=True)
class PictureSizes:
    """The heights and widths that a model is tried at: its own, cut to `largest`, plus each of the `steps`.

    Odd steps come first. A trace at such a size records the padding that a model skips at a round one.
    """

    largest: int
    steps: tuple[tuple[int, int], ...]


PIXELS = PictureSizes(224, ((35, 67), (32, 64), (28, 56), (64, 32), (13, 6), (128, 256)))
LATENTS = PictureSizes(8, ((5, 11), (8, 16), (16, 8), (2, 6)))


def trace_with_free_picture(
    computation: Computation, example: Feed, axes: Axes, picture: str, sizes: PictureSizes = PIXELS
) -> Exported:
    """Trace with the height and width of the input `picture` dynamic, if torch takes other ones.

    A model may still branch on them. So the result names feeds to check it on, and the plain trace to fall back to.
    """

    def plain() -> Exported:
        return trace(computation, example, axes)

    if picture not in example or example[picture].ndim < 4:
        return plain()
    height, width = example[picture].shape[-2:]
    free = {name: dict(axes.get(name, {})) for name in example}
    for name, values in example.items():
        if values.ndim > 2 and values.shape[-2:] == (height, width):
            free[name] |= {values.ndim - 2: "height", values.ndim - 1: "width"}

    def at(more_rows: int, more_columns: int) -> Feed:
        taller = _resized(example, free, "height", min(height, sizes.largest) + more_rows)
        return _resized(taller, free, "width", min(width, sizes.largest) + more_columns)

    resized = (at(*step) for step in sizes.steps)
    others = (feed for feed in resized if feed[picture].shape != example[picture].shape)
    taken = list(islice((feed for feed in others if runs(computation, feed)), _PICTURE_SIZES_TRIED))
    if not taken:
        return plain()
    try:
        with symbolic_ints(computation):
            exported = trace(computation, taken[0], free)
    except InputError:
        return plain()
    return replace(exported, other_feeds=[*taken[1:], example], fallback=plain)


def example_and_axes(computation: Computation, feeds: Feeds) -> tuple[Feed, Axes]:
    """A sample to trace with, and its axes that the module takes at more than one size."""
    axes = varying_axes(feeds)
    example = max(feeds, key=lambda feed: sum(size >= _SMALLEST_DYNAMIC for size in _sizes(feed, axes).values()))
    fixed = set()
    for label, size in _sizes(example, axes).items():
        other = next(_at_other_sizes(computation, example, axes, label), None)
        if other is not None and size < _SMALLEST_DYNAMIC:
            example = other
        elif other is None and all(_sizes(feed, axes)[label] == size for feed in feeds):
            fixed.add(label)
    return example, {name: {i: a for i, a in named.items() if a not in fixed} for name, named in axes.items()}


def other_sizes(computation: Computation, graph: GraphFile, feed: Feed) -> Iterator[Feed]:
    """`feed` with each of the graph's dynamic axes in turn at other sizes."""
    axes = {n: {i: d for i, d in enumerate(graph.shape(n)) if isinstance(d, str)} for n in graph.inputs}
    for label in _sizes(feed, axes):
        yield from _at_other_sizes(computation, feed, axes, label)


def _at_other_sizes(computation: Computation, feed: Feed, axes: Axes, label: str) -> Iterator[Feed]:
    """`feed` with one axis larger and smaller, as far as the module runs on that."""
    size = _sizes(feed, axes)[label]
    for other in sorted({size + 3, max(size // 2, 1)} - {size}, reverse=True):
        resized = _resized(feed, axes, label, other)
        if runs(computation, resized):
            yield resized


def _sizes(feed: Feed, axes: Axes) -> dict[str, int]:
    return {label: feed[name].shape[axis] for name, named in axes.items() for axis, label in named.items()}


def _resized(feed: Feed, axes: Axes, label: str, size: int) -> Feed:
    resized = dict(feed)
    for name, named in axes.items():
        for axis in (axis for axis, other in named.items() if other == label and feed[name].shape[axis]):
            resized[name] = resized[name].take(range(size), axis=axis, mode="wrap")
    return resized


def runs(computation: Computation, feed: Feed) -> bool:
    try:
        computation.run(feed)
    except Exception:  # A module may refuse a size with any exception.
        return False
    return True
