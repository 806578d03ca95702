"""Traces one layer of each kind, and copies its nodes for the others. A trace's time grows with the nodes that it sees.

In the trace, the first layer of a kind stands between two marks, and every later one is a single node:

    x → First(x, weights 0) → the layer's own nodes → Last → Same(x, weights 1) → Same(x, weights 2) → …

`copying.py` then puts a copy of the nodes between the marks in the place of each `Same`, with that layer's weights.

Two layers are of one kind only if all their attributes and arguments agree, apart from their weights and their number.
The number is hidden while the first is traced, so a layer that computes with it raises, and the model is traced whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

from onnx_fp16.export.copying import DOMAIN

_NUMBERS = ("layer_idx", "layer_id", "layer_index", "layer_number")
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.SymInt)

_copied: ContextVar[list[str] | None] = ContextVar("copied", default=None)


@contextmanager
def allowing_copies() -> Iterator[list[str]]:
    """Traces within this copy layers. The list gets their names, and the caller must then hold the graph to torch."""
    names: list[str] = []
    token = _copied.set(names)
    try:
        yield names
    finally:
        _copied.reset(token)


@contextmanager
def marking_repeats(computation: torch.nn.Module) -> Iterator[None]:
    firsts: dict[Hashable, _First] = {}
    with ExitStack() as stack:
        if (names := _copied.get()) is not None:
            stack.enter_context(computation.register_forward_pre_hook(lambda *_: firsts.clear()))
            for name, layer, kind in _repeated_layers(computation, ""):
                names.append(name)
                forward = partial(_traced, firsts, name, layer, kind, layer.forward)
                stack.enter_context(patch.object(layer, "forward", forward))
        yield


# Finding the layers


def _repeated_layers(module: torch.nn.Module, path: str) -> list[tuple[str, torch.nn.Module, Hashable]]:
    children = [(f"{path}{name}", child) for name, child in module.named_children()]
    if isinstance(module, torch.nn.ModuleList):
        kinds = [_kind(child, at) for at, (_, child) in enumerate(children)]
        counts = Counter(kinds)
        if found := [(*each, kind) for each, kind in zip(children, kinds, strict=True) if counts[kind] > 2]:
            return [each for each in found if any(each[1].children())]
    return [each for name, child in children for each in _repeated_layers(child, f"{name}.")]


def _kind(layer: torch.nn.Module, at: int) -> Any:
    def described(name: str, value: object) -> Hashable:
        if name in _NUMBERS and value == at:
            return "its number"
        if name == "forward":  # Experts get one of ours.
            return type(value).__name__
        if isinstance(value, dict | list | tuple):
            return tuple(described("", each) for each in (value.items() if isinstance(value, dict) else value))
        if isinstance(value, torch.nn.Module) and not _weights(value) and not any(value.children()):
            return _kind(value, at)  # transformers wraps a function in a module of each layer's own.
        return repr(value) if isinstance(value, _PLAIN) else id(value)

    parts = tuple(
        (path, type(part), *((n, described(n, v)) for n, v in vars(part).items() if n not in _OF_EVERY_MODULE))
        for path, part in layer.named_modules()
    )
    return parts, tuple((each.shape, each.dtype) for each in _weights(layer))


def _weights(layer: torch.nn.Module) -> list[torch.Tensor]:
    named = chain(layer.named_parameters(remove_duplicate=False), layer.named_buffers(remove_duplicate=False))
    return [weight for _, weight in named]


# Tracing them


@dataclass(frozen=True)
class _First:
    """What the first layer of a kind returned, with the keys and values that it left in the cache."""

    name: str
    results: list[Any]
    structure: pytree.TreeSpec


class _HiddenNumber:
    def __eq__(self, other: object) -> bool:
        raise TypeError("the layer depends on its number")

    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return self == 0


class _OwnCache:
    """All of a cache that a layer which is to be copied may use."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.held = (keys, values)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, ...]:
        self.held = (torch.cat([self.held[0], keys], dim=-2), torch.cat([self.held[1], values], dim=-2))
        return self.held


def _traced(
    firsts: dict[Hashable, _First],
    name: str,
    layer: torch.nn.Module,
    kind: Hashable,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = (args, kwargs)
    leaves, structure = pytree.tree_flatten(given, lambda each: each is not kwargs and isinstance(each, dict | list))
    others = [each for each in leaves if not isinstance(each, (torch.Tensor, *_PLAIN))]
    cached = _cached_for(layer, others[0]) if len(others) == 1 else None
    if others and cached is None:
        return forward(*args, **kwargs)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    inputs = [*tensors, *((cached.keys, cached.values) if cached else ())]
    key = (kind, str(structure), *(str((each.shape, each.dtype) if torch.is_tensor(each) else each) for each in leaves))

    if first := firsts.get(key):
        outputs = _mark("Same", [*inputs, *_weights(layer)], first.results, first=first.name, layer=name)
    else:
        marked = iter(_mark("First", [*inputs, *_weights(layer)], inputs, layer=name))
        leaves = [next(marked) if torch.is_tensor(each) else each for each in leaves]
        cache = _OwnCache(*marked) if cached else None
        args, kwargs = pytree.tree_unflatten(
            [cache if others and each is others[0] else each for each in leaves], structure
        )
        with ExitStack() as hidden:
            for part, number in ((part, number) for part in layer.modules() for number in _NUMBERS):
                if isinstance(vars(part).get(number), int):
                    hidden.enter_context(patch.object(part, number, _HiddenNumber()))
            returned = forward(*args, **kwargs)
        first = firsts[key] = _First(name, *pytree.tree_flatten((returned, cache.held if cache else ())))
        outputs = _mark("Last", [each for each in first.results if torch.is_tensor(each)], first.results, layer=name)
    returned, held = pytree.tree_unflatten(outputs, first.structure)
    if cached:
        cached.keys, cached.values = held
    return returned


def _cached_for(layer: torch.nn.Module, cache: Any) -> Any:
    """The layer's own part of a plain key-value cache. None for any other argument."""
    numbers: set[Any] = {part.layer_idx for part in layer.modules() if isinstance(vars(part).get("layer_idx"), int)}
    if type(cache).__name__ != "DynamicCache" or len(numbers) != 1 or max(numbers) >= len(cache.layers):
        return None
    own = cache.layers[numbers.pop()]
    return own if type(own).__name__ == "DynamicLayer" else None


def _mark(op: str, inputs: Sequence[torch.Tensor], like: Sequence[Any], **attributes: str) -> list[Any]:
    """A node with an output for each tensor in `like`. All else in that is passed on."""
    tensors = [each for each in like if torch.is_tensor(each)]
    dtypes, shapes = [each.dtype for each in tensors], [list(each.shape) for each in tensors]
    made = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op}", inputs, dict(attributes), dtypes=dtypes, shapes=shapes, version=1
    )
    outputs = iter(made)
    return [next(outputs) if torch.is_tensor(each) else each for each in like]
