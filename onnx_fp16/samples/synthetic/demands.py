"""What the nodes that read an input demand of its sizes and values."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import MOVES, ops

_ARITHMETIC = ops("Add Sub Mul Div")
_KEEPING_THE_SHAPE = _ARITHMETIC | ops("Cast Identity Clip Relu Sqrt Neg Abs Tanh Sigmoid Dropout")
_FULL_SCALES = (255.0, 32768.0)  # Of 8-bit pixels and of 16-bit audio.


def table_rows(flow: Flow, ids: str) -> int:
    """Of the smallest table that the input is looked up in. 0 if there is none."""
    found = (_rows(flow, step, value) for step, value in _uses(flow, ids, MOVES | {"Cast"}))
    return min(filter(None, found), default=0)


def compared_constants(flow: Flow, name: str) -> tuple[int, ...]:
    comparisons = [step for step, _ in _uses(flow, name, MOVES | {"Cast"}) if step.op == "Equal"]
    constants = (flow.scalar(operand) for step in comparisons for operand in step.inputs)
    return tuple(dict.fromkeys(int(constant) for constant in constants if constant is not None))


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
