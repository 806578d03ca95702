"""Which releases of onnxruntime serve a file rightly, and with which options of the CUDA provider."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, helper

from onnx_fp16.graph import edit, walk
from onnx_fp16.report.data import Serving

_BY_OPSET = {15: 10, 16: 11, 17: 13, 18: 14, 19: 15, 20: 17, 21: 20, 22: 21, 23: 23, 25: 24, 26: 25}
_BY_IR_VERSION = {8: 10, 9: 16, 10: 18, 11: 23, 13: 24}
"""For the highest number that each takes, the minor version of onnxruntime 1."""

_FOR_OWN_OPERATORS = 23  # The oldest on which the fused operators were tried.
_FOR_A_CACHE = 25
_SINCE_THAT_RELEASE = "com.microsoft.CausalConvWithState"
_GUARD = f"needs_onnxruntime_1_{_FOR_A_CACHE}"
_ATTENTION = ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention")
_WITHOUT_CUDNN = "19"  # The flash, the memory-efficient and the unfused kernel.


def serving(model: ModelProto, installed: str) -> Serving:
    """From Hopper on, onnxruntime prefers cuDNN's attention, which builds a plan for each new length."""
    operators = {walk.op(node) for node in walk.all_nodes(model)}
    needs = [_release_for(_BY_OPSET, walk.opset(model)), _release_for(_BY_IR_VERSION, model.ir_version)]
    needs += [_FOR_OWN_OPERATORS] * any(op.startswith("com.microsoft.") for op in operators)
    needs += [_FOR_A_CACHE] * (_SINCE_THAT_RELEASE in operators)
    oldest = installed if None in needs else f"1.{max(filter(None, needs))}"
    return Serving(oldest, {} if operators.isdisjoint(_ATTENTION) else {"sdpa_kernel": _WITHOUT_CUDNN})


def _release_for(table: dict[int, int], number: int) -> int | None:
    return next((release for highest, release in table.items() if number <= highest), None)


def refuse_old_releases(model: ModelProto) -> None:
    """Up to 1.24, MultiHeadAttention appends as many keys to its cache as it has queries, and raises nothing.

    Where the queries were rearranged, those numbers differ. So the file gets a node that such a release does not know.
    It computes one number, which nothing reads.
    """
    nodes = list(walk.nodes(model.graph))
    makers = {name: node for node in nodes for name in node.output}
    caching = (node for node in nodes if walk.op(node) == _ATTENTION[1] and walk.input_at(node, 6))

    def is_rearranged(value: str) -> bool:
        maker = makers.get(value)
        is_passed_on = maker is not None and maker.op_type in ("Reshape", "Cast", "Identity")
        return maker is not None and (is_rearranged(maker.input[0]) if is_passed_on else maker.op_type == "Gather")

    if any(is_rearranged(node.input[0]) for node in caching) and all(node.name != _GUARD for node in nodes):
        build = edit.Builder(model)
        one, (domain, _, op) = (
            build.constant(np.ones((1, 1, 1)), name=_GUARD + "_one"),
            _SINCE_THAT_RELEASE.rpartition("."),
        )
        outputs = [build.names.fresh(f"{_GUARD}_unused") for _ in range(2)]
        model.graph.node.append(helper.make_node(op, [one, one], outputs, _GUARD, domain=domain))
