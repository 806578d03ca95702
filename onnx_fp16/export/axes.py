"""Which axes of a graph's inputs and outputs are dynamic, and what they are called."""

from __future__ import annotations

import re
from collections.abc import Mapping

import onnx_ir as ir

from onnx_fp16.samples.lazy_feeds import Feeds

Axes = Mapping[str, Mapping[int, str]]
"""For an input or an output, the name of each dynamic axis."""

BATCH = "batch_size"
SEQUENCE = "sequence_length"

_TOKEN = re.compile(r"\w+|//|\*\*|\S")


def varying_axes(feeds: Feeds) -> dict[str, dict[int, str]]:
    """The batch axis, the length of token inputs, and every axis whose size differs between `feeds`.

    Axes that have the same size in every feed, and the same position, share a name.
    """
    axes: dict[str, dict[int, str]] = {}
    named: dict[tuple[int, tuple[int, ...]], str] = {}
    for name, first in feeds[0].items():
        axes[name] = {}
        for axis in range(first.ndim):
            sizes = tuple(feed[name].shape[axis] for feed in feeds)
            is_tokens = first.ndim == 2 and first.dtype.kind in "iub"
            if axis == 0 or is_tokens or len(set(sizes)) > 1:
                label = _usual_name(axis, first.ndim)
                unique = f"{name}_{axis}" if label in named.values() else label
                axes[name][axis] = named.setdefault((axis, sizes), unique)
    return axes


def _usual_name(axis: int, rank: int) -> str:
    if axis == 0:
        return BATCH
    return ("num_channels", "height", "width")[axis - 1] if rank == 4 else SEQUENCE


def name_axes(graph: ir.Graph, axes: Axes) -> None:
    """Replace torch's symbols with the names in `axes`, so that outputs' sizes derive from the inputs'."""
    names: dict[str, str] = {}
    for value in graph.inputs:
        for axis, name in axes.get(value.name or "", {}).items():
            symbol = str(_dims(value)[axis])
            if symbol.isidentifier():
                names.setdefault(symbol, name)
    inner = (output for node in graph.all_nodes() for output in node.outputs)
    for value in (*graph.inputs, *inner):
        if value.shape is not None:
            value.shape = ir.Shape([_renamed(dim, names) for dim in value.shape])
    for value in graph.outputs:
        set_axes(value, axes.get(value.name or "", {}))


def set_axes(value: ir.Value, names: Mapping[int, str]) -> None:
    if names:
        value.shape = ir.Shape([names.get(axis, dim) for axis, dim in enumerate(_dims(value))])


def _dims(value: ir.Value) -> list[int | ir.SymbolicDim]:
    return list(value.shape or ())


def _renamed(dim: int | ir.SymbolicDim, names: Mapping[str, str]) -> int | ir.SymbolicDim:
    if isinstance(dim, int) or dim.value is None:
        return dim
    if dim.value in names:
        return ir.SymbolicDim(names[dim.value])
    # optimum splits an axis name at spaces, fills in the sizes and evaluates the rest as Python.
    tokens = (names.get(token, token) for token in _TOKEN.findall(dim.value))
    spelled = (f"( {t} )" if " " in t else t.lower() if t in ("Max", "Min") else t for t in tokens)
    return ir.SymbolicDim(" ".join(spelled))
