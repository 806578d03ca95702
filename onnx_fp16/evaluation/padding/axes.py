"""Finds the sequence axes of a feed: those along which a mask or lengths tell data from padding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.interface import Interface, names_target
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed

Place = tuple[str, int]
"""An input and one of its axes."""

Wanted = str | int | Iterable[str | int] | Mapping[str, int | Iterable[int]]
"""Axes by name or number, or numbers by input."""


@dataclass(frozen=True)
class Axis:
    """One length, and the places in the feed that have it and must grow together."""

    places: tuple[Place, ...]
    size: int

    def __str__(self) -> str:
        return "axis {1} of {0!r}".format(*self.places[0])


def sequence_axes(interface: Interface, feed: Feed, wanted: Wanted | None) -> list[Axis]:
    axes = _dynamic_axes(interface, feed)
    if wanted is None:
        return [axis for axis in axes if _is_guarded(axis, interface, feed)]
    chosen = [axis for places in _places(wanted, interface) for axis in _holding(places, axes)]
    return list(dict.fromkeys(chosen))


def may_hold_lengths(spec: Input) -> bool:
    """Lengths go by many names, so any integers that are not looked up in a table may be; the check decides."""
    other = (
        spec.rows
        or spec.role in (Role.MASK, Role.POSITIONS)
        or (names_target(spec.name) and spec.role is not Role.LENGTH)
    )
    return spec.dtype.kind in "iu" and not other


def _dynamic_axes(interface: Interface, feed: Feed) -> list[Axis]:
    """Exporters often name one length differently in each input, so an equal position joins axes too."""
    groups: list[tuple[int, set[object], list[Place]]] = []
    for name, spec in interface.tensors.items():
        for index, declared in enumerate(spec.shape[: np.ndim(feed.get(name, 0))]):
            if isinstance(declared, int) or index == interface.batch_axis(spec) or _is_class_axis(spec, index):
                continue
            size = feed[name].shape[index]
            marks = {declared, None if spec.role is Role.CACHE else index} - {None}
            group = next((group for group in groups if group[0] == size and group[1] & marks), None)
            if group is None:
                groups.append(group := (size, set(), []))
            group[1].update(marks)
            group[2].append((name, index))
    return [Axis(tuple(places), size) for size, _, places in groups if size]


def _is_class_axis(spec: Input, index: int) -> bool:
    holds_scores = names_target(spec.name) and spec.dtype.kind == "f" and spec.role is not Role.MASK
    return names_target(spec.shape[index]) or (holds_scores and index == len(spec.shape) - 1)


def _is_guarded(axis: Axis, interface: Interface, feed: Feed) -> bool:
    specs = [interface.tensors[name] for name, _ in axis.places]
    data = [spec for spec in specs if spec.role not in (Role.MASK, Role.CACHE)]
    if not data:
        return False
    if any(spec.role is Role.MASK or spec.pad_id is not None for spec in specs):
        return True
    rank = max(len(spec.shape) for spec in data)
    lengths = [
        feed[name]
        for name, spec in interface.tensors.items()
        if name in feed and may_hold_lengths(spec) and len(spec.shape) < rank and spec not in specs
    ]
    return any(values.size and values.min() >= 0 and 0 < values.max() <= axis.size for values in lengths)


def _places(wanted: Wanted, interface: Interface) -> list[list[Place]]:
    """For each thing asked for, the places that it may mean."""
    shapes = {name: spec.shape for name, spec in interface.tensors.items()}
    every = [(name, index) for name, shape in shapes.items() for index in range(len(shape))]

    def numbered(number: object, names: Iterable[str]) -> list[Place]:
        if not isinstance(number, Integral):
            raise InputError(f"axes takes names of axes, numbers, or numbers by input; not {number!r}.")
        return [(n, at) for n, at in every if n in names and int(number) in (at, at - len(shapes[n]))]

    found: dict[str, list[Place]] = {}
    if isinstance(wanted, Mapping):
        for name, numbers in wanted.items():
            if name not in shapes:
                raise InputError(f"axes: the model has no input {name!r}.{suggestion(str(name), shapes)}")
            found |= {f"{number} in {name!r}": numbered(number, [name]) for number in _listed(numbers)}
    else:
        for item in _listed(wanted):
            named = [(name, index) for name, index in every if shapes[name][index] == item]
            found[repr(item)] = named if isinstance(item, str) else numbered(item, shapes)
    for text, places in found.items():
        if not places:
            names = sorted({size for shape in shapes.values() for size in shape if isinstance(size, str)})
            raise InputError(f"axes: there is no axis {text}. The named ones are: {', '.join(names) or 'none'}.")
    return list(found.values())


def _listed(items: object) -> list[object]:
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def _holding(places: list[Place], axes: list[Axis]) -> list[Axis]:
    found = [axis for axis in axes if set(places).intersection(axis.places)]
    if not found:
        name, index = places[0]
        raise InputError(f"axes: axis {index} of {name!r} is a batch, class or fixed axis, and those are never padded.")
    return found
