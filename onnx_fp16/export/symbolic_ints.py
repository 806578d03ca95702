"""Keeps sizes symbolic in models that pass them through `int()`.

While torch traces a model, a dynamic height is a symbol. Code such as `int(patch_rows * patch_size)` turns the symbol
into the example's number, and the graph then gives the example's size for every picture. So for the time of a trace,
the Python modules that define the model's layers get an `int` that lets symbols through.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch


class _LikeInt(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)

    def __call__(cls, *arguments: Any) -> Any:
        if len(arguments) == 1 and isinstance(arguments[0], torch.SymInt | torch.SymFloat):
            return torch.sym_int(arguments[0])
        return int(*arguments)


class _SymbolicInt(metaclass=_LikeInt):
    """Stands in for `int`, in calls and in `isinstance`."""


@contextmanager
def symbolic_ints(model: torch.nn.Module) -> Iterator[None]:
    names = {type(layer).__module__ for layer in model.modules()}
    with ExitStack() as stack:
        for name in names:
            if name in sys.modules and not name.startswith(("torch.", "onnx_fp16.")):
                stack.enter_context(patch.object(sys.modules[name], "int", _SymbolicInt, create=True))
        yield
