"""Stores an fp32 tensor exactly, as a sum of half-precision parts.

Each part holds the leading digits of what the earlier ones left, times a power of two of its own. In fp16 three parts
hold all 24 bits. The graph widens them and adds them up, which a runtime does once, as it loads the model.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import numpy as np
from onnx import ModelProto, TensorProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.order import sort_scopes
from onnx_fp16.graph.stored import Stored, stored_tensors
from onnx_fp16.storage import tensors
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import HalfType

_MOST_PARTS = 8  # Enough for masks of -3e38 beside ordinary values.


def split_tensors(model: ModelProto, names: Collection[str], half: HalfType, scratch: Scratch) -> None:
    """Replace each of these tensors, if the model still has it in fp32, by its parts and the nodes that add them up."""
    if not names:
        return
    build = edit.Builder(model)
    for name, stored in stored_tensors(model).items():
        if name not in names or stored.tensor.data_type != TensorProto.FLOAT:
            continue
        terms = []
        for part, exponent in _parts(tensors.to_array(stored.tensor), half):
            tensor = scratch.tensor(part, build.names.fresh(f"{name}_part"))
            edit.add_initializer(model, stored.graph, tensor)
            widened = build("Cast", tensor.name, to=TensorProto.FLOAT)
            terms.append(build("Mul", widened, build.constant(2.0**exponent, name=f"two_to_{exponent}")))
        _remove(stored)
        build("Sum", *terms, output=name)
        stored.graph.node.extend(build.take())
    sort_scopes(model)


def _parts(values: np.ndarray, half: HalfType) -> Iterator[tuple[np.ndarray, int]]:
    """Each part, with the power of two that it is to be multiplied by."""
    rest = values.astype(np.float64)
    for _ in range(_MOST_PARTS):
        is_finite = np.isfinite(rest)
        peak = float(np.abs(rest[is_finite]).max(initial=0))
        exponent = max(math.frexp(peak)[1] - math.frexp(half.largest)[1] + 1, -126)  # The factor must be normal.
        scaled = np.ldexp(rest, -exponent)
        part = scaled.astype(half.dtype)
        # Rounding towards zero makes each partial sum a prefix of the value's bits, so fp32 adds them exactly.
        part = np.where(np.abs(part) > np.abs(scaled), np.nextafter(part, half.dtype.type(0)), part)
        yield part, exponent
        rest = np.subtract(rest, np.ldexp(part.astype(np.float64), exponent), np.zeros_like(rest), where=is_finite)
        if not rest.any():
            return


def _remove(stored: Stored) -> None:
    for declared in (stored.graph.initializer, stored.graph.input):
        edit.retain(declared, lambda item: item.name != stored.name)
    edit.remove_nodes(stored.graph, [stored.name])
