"""What the nodes that read an input show of its purpose, its sizes and its values."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import COMPARISONS, MOVES, PRODUCTS, ops
from onnx_fp16.storage import tensors

_ARITHMETIC = ops("Add Sub Mul Div")
_KEEPING_THE_SHAPE = _ARITHMETIC | ops("Cast Identity Clip Relu Sqrt Neg Abs Tanh Sigmoid Dropout")
_LOGIC = MOVES | ops("Cast Not And Or Equal Sub")
_WEAKEST_MASK = 1e4
_LENGTHS_AT = {"LSTM": 4, "GRU": 4, "RNN": 4, "ReverseSequence": 1}
"""The position of the input that gives each sequence's length."""
_FULL_SCALES = (255.0, 32768.0)  # Of 8-bit pixels and of 16-bit audio.


def table_rows(flow: Flow, ids: str) -> int:
    """Of the smallest table that the input is looked up in. 0 if there is none."""
    found = (_rows(flow, step, value) for step, value in _uses(flow, ids, MOVES | {"Cast"}))
    return min(filter(None, found), default=0)


def compared_constants(flow: Flow, name: str) -> tuple[int, ...]:
    comparisons = [step for step, _ in _uses(flow, name, MOVES | {"Cast"}) if step.op == "Equal"]
    constants = (flow.scalar(operand) for step in comparisons for operand in step.inputs)
    return tuple(dict.fromkeys(int(constant) for constant in constants if constant is not None))


def compared_range(flow: Flow, name: str) -> tuple[float, float, float] | None:
    """The least, the middle and the greatest of the stored values that the input is held against."""
    for step, value in _uses(flow, name, MOVES | {"Cast"}):
        others = set(step.inputs) - {value} if step.op in COMPARISONS - {"Equal"} else ()
        moved = (source for each in flow.upstream(others, lambda each: each.op in MOVES) for source in each.data)
        for other in filter(flow.is_constant, (*others, *moved)):
            values = tensors.to_array(flow.stored[other].tensor)
            if (ordered := np.sort(values[np.isfinite(values)], axis=None)).size:
                return float(ordered[0]), float(ordered[ordered.size // 2]), float(ordered[-1])
    return None


def pad_id(flow: Flow, ids: str) -> int | None:
    """The id that the graph leaves out, if it makes its own mask from the ids."""
    if compared := compared_constants(flow, ids):
        return compared[0]
    for step in flow.readers.get(ids, ()):
        is_test = step.op == "Cast" and walk.attribute(step.node, "to") == TensorProto.BOOL
        if is_test or step.op == "Sign" or (step.op == "Greater" and flow.scalar(step.inputs[1]) == 0):
            return 0
    return None


def switches_scores_off(flow: Flow, name: str) -> bool:
    """Whether the input decides where a huge constant is written, as an attention mask does."""
    for step, value in _uses(flow, name, _LOGIC):
        is_switch = step.op == "Mul" or (step.op == "Where" and value == step.inputs[0])
        if is_switch and any(abs(flow.scalar(other) or 0) >= _WEAKEST_MASK for other in step.inputs):
            return True
    return False


def bounds_a_sequence(flow: Flow, name: str) -> bool:
    """Whether it is compared with a count along an axis, or tells a recurrent operator where to stop."""
    for step, value in _uses(flow, name, MOVES | {"Cast"}):
        if step.op in _LENGTHS_AT and walk.input_at(step.node, _LENGTHS_AT[step.op]) == value:
            return True
        if step.op in COMPARISONS - {"Equal"}:
            others = flow.upstream(set(step.inputs) - {value}, lambda earlier: earlier.op in MOVES | {"Cast", "Range"})
            if any(earlier.op == "Range" for earlier in others):
                return True
    return False


def becomes_an_angle(flow: Flow, name: str) -> bool:
    """As rotary and sinusoidal positions do."""
    return any(step.op in ("Sin", "Cos") for step, _ in _uses(flow, name, MOVES | ops("Cast Mul MatMul")))


def meets_weights(flow: Flow, name: str) -> bool:
    """Whether a layer reads the input, so that its values are data."""
    return any(
        step.op in PRODUCTS and value == step.inputs[0] and step.inputs[1] in flow.stored
        for step, value in _uses(flow, name, _KEEPING_THE_SHAPE)
    )


def dictated_sizes(flow: Flow, name: str, rank: int) -> dict[int, int]:
    """By axis, the sizes that a weight or a broadcast constant leaves no choice about."""
    found: dict[int, int] = {}
    for step, value in _uses(flow, name, _KEEPING_THE_SHAPE):
        others = [flow.stored[other].dims for other in step.inputs[:2] if other in flow.stored]
        if not others:
            continue
        dims, is_first = others[0], value == step.inputs[0]
        if step.op in _ARITHMETIC and len(dims) <= rank:
            found |= {rank - len(dims) + axis: size for axis, size in enumerate(dims) if size > 1}
        elif step.op == "Conv" and is_first and len(dims) > 2:
            found[1] = dims[1] * walk.attribute(step.node, "group", 1)
        elif step.op in ("ConvTranspose", "BatchNormalization", "InstanceNormalization") and is_first and dims:
            found[1] = dims[0]
        elif step.op in ("MatMul", "Gemm") and is_first and len(dims) == 2:
            found[rank - 1] = dims[bool(walk.attribute(step.node, "transB"))]
        elif step.op in ("LayerNormalization", "RMSNormalization", "LSTM", "GRU", "RNN") and is_first and dims:
            found[rank - 1] = dims[-1]
    return found


def longest_window(flow: Flow, name: str) -> int:
    longest = 0
    for step, _ in _uses(flow, name, MOVES | _KEEPING_THE_SHAPE):
        if step.op == "Conv" and step.inputs[1] in flow.stored:
            longest = max(longest, flow.stored[step.inputs[1]].dims[-1])
        elif step.op == "STFT":
            window, length = (walk.input_at(step.node, at) for at in (2, 3))
            longest = max(longest, flow.stored[window].size if window in flow.stored else int(flow.scalar(length) or 0))
    return longest


def full_scale(flow: Flow, name: str) -> float | None:
    """255 if the input is divided by about that or has a mean of about 128 taken off, and likewise 32768."""
    for step, _ in _uses(flow, name, MOVES | {"Cast"}):
        constants = [flow.stored[other].small_value() for other in step.inputs if other in flow.stored]
        if step.op not in _ARITHMETIC or not constants or constants[0] is None or not constants[0].size:
            continue
        typical = float(abs(constants[0]).mean())
        if step.op == "Mul" and typical:
            typical = 1 / typical
        for scale in _FULL_SCALES:
            if 0.35 * scale < typical < 1.01 * scale:
                return scale
    return None


def _uses(flow: Flow, name: str, through: frozenset[str]) -> Iterator[tuple[Step, str]]:
    """Each step that reads the input, as it is or after these operators, with the value that it reads."""

    def passes(step: Step, value: str) -> bool:
        has_other_data = step.op in _ARITHMETIC and any(other not in flow.stored for other in set(step.data) - {value})
        return step.op in through and value in step.data and not has_other_data

    for value in (name, *(output for step in flow.downstream([name], passes) for output in step.outputs)):
        yield from ((step, value) for step in flow.readers.get(value, ()))


def _rows(flow: Flow, step: Step, indices: str) -> int:
    if step.node.op_type == "EmbedLayerNormalization" and indices in step.inputs[:2]:
        table, axis = step.inputs[2 if indices == step.inputs[0] else 4], 0
    elif step.node.op_type in ("Gather", "GatherBlockQuantized") and indices == step.inputs[1]:
        table, axis = step.inputs[0], walk.attribute(step.node, "axis", 0)
    else:
        return 0
    while table in flow.producer and flow.producer[table].op in ("Identity", "Cast", "DequantizeLinear"):
        table = flow.producer[table].inputs[0]
    dims = flow.stored[table].dims if table in flow.stored else []
    return dims[axis] if -len(dims) <= axis < len(dims) else 0
