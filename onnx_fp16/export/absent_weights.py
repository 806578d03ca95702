"""A torch model whose large weights stay in their checkpoint.

transformers is given a stand-in for each of them: an fp32 tensor whose memory is never touched, and so takes none. It
renames and ties those as it would the weights. A trace needs no more. To compute, each operation reads the weights
that it is given, and forgets them again.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from safetensors import safe_open
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from onnx_fp16.runtime.segments import segment_bytes
from onnx_fp16.storage import tensors
from onnx_fp16.storage.shards import Shelved
from onnx_fp16.storage.tensors import Borrowed

LEAST_ELEMENTS = 2**16
"""A smaller tensor is simply read."""

_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
}
_SOURCE, _IS_ABSENT = "onnx_fp16_source", "onnx_fp16_is_absent"
_MARK = 0.3125  # The first element of a stand-in, which shows whether anything has changed it.
_ELEMENTS_AT_ONCE = 2**22
_OF_THE_SHAPE = frozenset(("__get__", "size", "dim", "numel", "stride", "is_floating_point", "__len__", "__hash__"))
_VALUES = (torch.Tensor.T, torch.Tensor.mT, torch.Tensor.data)

Load = Callable[[dict[str, torch.Tensor]], tuple[Any, Mapping[str, Collection[str]]]]
"""From a state dict to the model, and to what transformers says of its missing and unexpected keys."""


def load_without_weights(shelved: Mapping[str, Shelved], load: Load) -> tuple[Any, Mapping[str, Collection[str]]]:
    """A weight that transformers changes as it loads it, as it does when it stacks experts, is read after all."""
    absent = {name for name, each in shelved.items() if each.weight and math.prod(each.shape) >= LEAST_ELEMENTS}
    while True:
        stand_ins = {name: _stand_in(shelved[name].shape) for name in absent}
        model, loading = load(
            {name: _read_whole(name, each) for name, each in shelved.items() if name not in absent} | stand_ins
        )
        parameters = {(each.data_ptr(), each.shape): each for each in model.parameters() if _is_untouched(each)}
        taken = {name: parameters.get((each.data_ptr(), each.shape)) for name, each in stand_ins.items()}
        used = {name: parameter for name, parameter in taken.items() if parameter is not None}
        unused = absent - used.keys() - set(loading["unexpected_keys"])
        changed = {name for name in unused if not _is_tied_copy(model, name, used, shelved)}
        if not changed:
            break
        absent -= changed
    fits = sum(each.nbytes for each in used.values()) <= 2 * segment_bytes()
    for name, parameter in used.items():
        setattr(parameter, _SOURCE, shelved[name].weight)
        setattr(parameter, _IS_ABSENT, True)
        if fits:
            _fill(parameter)
    return model, loading


def sources(module: torch.nn.Module) -> dict[str, Borrowed]:
    """For each parameter that is just as the checkpoint has it, where that is."""
    named = module.named_parameters(remove_duplicate=False)
    return {name: source for name, each in named if (source := getattr(each, _SOURCE, None))}


def has_absent_weights(module: torch.nn.Module) -> bool:
    return any(map(_is_absent, module.parameters()))


def reading_weights(module: torch.nn.Module) -> AbstractContextManager[object]:
    """Within this, the module computes as if it had its weights."""
    return _Reading() if has_absent_weights(module) else nullcontext()


def own(parameter: torch.Tensor) -> None:
    """Read a weight for good, since it is about to be changed."""
    if _is_absent(parameter):
        _fill(parameter)
    setattr(parameter, _SOURCE, None)


class _Reading(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, attribute = func.__name__, kwargs or {}, getattr(func, "__self__", None)
        is_change = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and name[0] != "_")
        if args and _is_absent(args[0]) and (is_change or attribute is torch.Tensor.data):
            own(args[0])
        if name in _OF_THE_SHAPE and attribute not in _VALUES:
            return func(*args, **kwargs)
        if func is functional.embedding and _is_absent(args[1]) and kwargs.get("max_norm") is None:
            return _looked_up(args[0], args[1])
        if func is functional.linear and _is_absent(args[1]) and not kwargs:
            return _linear(*args)
        args, kwargs = tree_map(lambda each: _rows(each, 0, len(each)) if _is_absent(each) else each, (args, kwargs))
        return func(*args, **kwargs)


def _looked_up(ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    rows, places = ids.unique(return_inverse=True)
    if not ((rows >= 0) & (rows < len(table))).all():
        raise IndexError("index out of range")
    return torch.cat([table[:0], *(_rows(table, row, row + 1) for row in rows.tolist())])[places]


def _linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """A few rows at a time, since the layer that scores a vocabulary can alone take gigabytes."""
    step = max(_ELEMENTS_AT_ONCE // weight.shape[1], 1)
    blocks = (_rows(weight, start, min(start + step, len(weight))) for start in range(0, len(weight), step))
    product = torch.cat([functional.linear(values, block) for block in blocks], dim=-1)
    return product if bias is None else product + (_rows(bias, 0, len(bias)) if _is_absent(bias) else bias)


def _rows(parameter: torch.Tensor, start: int, end: int) -> torch.Tensor:
    source: Borrowed = getattr(parameter, _SOURCE)
    width = source.span.length // len(parameter)
    data = np.fromfile(source.span.path, np.uint8, (end - start) * width, offset=source.span.offset + start * width)
    return torch.from_numpy(data).view(_TYPES[source.element]).float().reshape(-1, *parameter.shape[1:])


def _fill(parameter: torch.Tensor) -> None:
    parameter.data = _rows(parameter, 0, len(parameter))
    setattr(parameter, _IS_ABSENT, False)


def _is_absent(value: object) -> bool:
    return isinstance(value, torch.Tensor) and getattr(value, _IS_ABSENT, False)


def _stand_in(shape: tuple[int, ...]) -> torch.Tensor:
    memory = mmap.mmap(-1, 4 * math.prod(shape), access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Otherwise the mark would take megabytes.
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    values = torch.frombuffer(memory, dtype=torch.float32)
    values[0] = _MARK
    return values.view(shape)


def _is_untouched(parameter: torch.Tensor) -> bool:
    return parameter.numel() > 0 and parameter.is_contiguous() and parameter.data.view(-1)[0].item() == _MARK


def _read_whole(name: str, shelved: Shelved) -> torch.Tensor:
    with safe_open(shelved.file, "pt") as file:
        return file.get_tensor(name).clone()


def _is_tied_copy(model: Any, name: str, used: Mapping[str, torch.Tensor], shelved: Mapping[str, Shelved]) -> bool:
    """Whether the model has tied the weight to another, and the checkpoint holds the same bytes for both."""
    tied = dict(model.named_parameters(remove_duplicate=False)).get(name)
    first, second = shelved[name].weight, next((shelved[other].weight for other in used if used[other] is tied), None)
    return bool(first and second and tensors.have_same_bytes(first.span, second.span))
