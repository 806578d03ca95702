"""Removes what only the exporter needed from a fresh graph, and changes none of its arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

from onnx_fp16.export.borrowing import mark_transposed
from onnx_fp16.export.copying import SCOPES, expand_repeats
from onnx_fp16.export.reshapes import copy_unchanged_axes

# Where `Computation` keeps the model, which torch puts before every weight's and module's name.
_PREFIX = "model."


def tidy(model: ir.Model, output_names: Sequence[str]) -> None:
    common.InlinePass()(model)
    # Resolves CastLike and sequences of tensors, which have no place in a finished model.
    fold_constants(model, should_fold=_may_fold)
    copy_unchanged_axes(model.graph)
    expand_repeats(model)
    common.RemoveUnusedNodesPass()(model)
    _shorten_weight_names(model.graph)
    _store_weights_transposed(model.graph)
    common.RemoveUnusedOpsetsPass()(model)
    _name_outputs(model.graph, output_names)
    _name_nodes_by_module(model.graph)
    common.NameFixPass()(model)
    # The metadata holds stack traces, with this machine's paths.
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
        value.metadata_props.clear()


def _may_fold(node: ir.Node) -> bool | None:
    """Leave weights alone, so that a tied one is stored once and all keep their names."""
    if node.op_type == "CastLike":
        return None
    return False if any(value is not None and value.is_initializer() for value in node.inputs) else None


def _shorten_weight_names(graph: ir.Graph) -> None:
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    for name, weight in list(graph.initializers.items()):
        short = name.removeprefix(_PREFIX)
        if short not in taken and short not in graph.initializers:
            weight.name = short


def _store_weights_transposed(graph: ir.Graph) -> None:
    """Let a linear layer's MatMul read its weight directly, as fusion and rescaling expect."""
    for weight in list(graph.initializers.values()):
        readers = weight.consumers()
        stored = weight.const_value
        if stored is None or len(stored.shape) < 2 or weight.is_graph_output() or not readers:
            continue
        if not all(_swaps_last_axes(node, len(stored.shape)) and node.graph is graph for node in readers):
            continue
        *stack, rows, columns = stored.shape.numpy()
        weight.shape = ir.Shape([*stack, columns, rows])
        weight.const_value = _transposed(stored, weight.shape)
        mark_transposed(weight)
        for node in readers:
            node.outputs[0].replace_all_uses_with(weight)
            graph.remove(node, safe=True)


def _swaps_last_axes(node: ir.Node, rank: int) -> bool:
    order = list(node.attributes.get_ints("perm", list(reversed(range(rank)))))
    is_swap = node.op_type == "Transpose" and order == [*range(rank - 2), rank - 1, rank - 2]
    return is_swap and not node.outputs[0].is_graph_output()


def _transposed(tensor: ir.TensorProtocol, shape: ir.Shape) -> ir.LazyTensor:
    """Computed when it is written, so that the model is never in memory twice."""
    return ir.LazyTensor(
        lambda: ir.Tensor(np.ascontiguousarray(tensor.numpy().swapaxes(-1, -2))), tensor.dtype, shape, name=tensor.name
    )


def _name_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    """A value has one name, so an output that is an input, a weight or another output gets a copy."""
    for index, (name, value) in enumerate(zip(names, list(graph.outputs), strict=True)):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy]))
            graph.outputs[index] = copy
        else:
            value.name = name


def _name_nodes_by_module(graph: ir.Graph) -> None:
    """Names such as `/encoder/layer/0/output/dense/MatMul`, for reports and for `--block-node`."""
    seen: Counter[str] = Counter()
    for node in graph.all_nodes():
        # The value reads "['', 'model', 'model.encoder', 'linear_3']": the modules, then torch's own name.
        scopes = node.metadata_props.get(SCOPES, "").split("'")[1::2]
        module = scopes[-2].split(".")[1:] if len(scopes) > 1 else []
        name = "/".join(["", *module, node.op_type])
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
