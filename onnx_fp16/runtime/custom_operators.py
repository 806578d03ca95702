"""Operators that come from a user's library. No schema is known for them, so onnxruntime is asked for their types."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx.parser
from onnx import ModelProto, NodeProto, helper

from onnx_fp16.errors import InputError, RunError
from onnx_fp16.graph import types, walk
from onnx_fp16.graph.schemas import Signatures
from onnx_fp16.runtime.executor import Executor
from onnx_fp16.runtime.portable import Portable

_ANY_MODEL = '<ir_version: 8, opset_import: ["": 17]> any (float x) => (float y) { y = Neg(x) }'


def checked_libraries(paths: Sequence[str]) -> tuple[str, ...]:
    """The absolute paths of libraries that onnxruntime can load."""
    found = tuple(dict.fromkeys(str(Path(path).expanduser().absolute()) for path in paths))
    for path in found:
        if not Path(path).is_file():
            raise InputError(f"--op-library: there is no file {path}.")
        model = Portable(onnx.parser.parse_model(_ANY_MODEL).SerializeToString())
        try:
            Executor(op_libraries=(path,)).open(model).close()
        except RunError as error:
            raise InputError(f"--op-library: onnxruntime cannot take operators from {path}: {error}.") from None
    return found


def declare_outputs(model: ModelProto, op_libraries: Sequence[str]) -> None:
    """Write down the type of each output of a custom node, so that the nodes after it can be converted."""
    executor, signatures = Executor(op_libraries=checked_libraries(op_libraries)), Signatures(model)
    graphs = {name: graph for graph in walk.graphs(model.graph) for node in graph.node for name in node.output}
    declared = {
        value.name
        for graph in walk.graphs(model.graph)
        for value in (*graph.value_info, *graph.output)
        if types.spell(value.type)
    }

    def declare(node: NodeProto, known: dict[str, str]) -> None:
        if signatures(node) or walk.subgraphs(node) or not all(name in known for name in node.input if name):
            return
        # If the libraries lack the operator, loading the whole model says so.
        with suppress(RunError), executor.open(_alone(node, known, model)) as session:
            for name, spelled in session.output_types().items():
                if name not in declared:
                    known[name] = spelled
                    graphs[name].value_info.append(helper.make_value_info(name, types.parse(spelled)))

    types.infer_types(model, declare)


def _alone(node: NodeProto, known: dict[str, str], like: ModelProto) -> Portable:
    inputs = [helper.make_value_info(name, types.parse(known[name])) for name in dict.fromkeys(node.input) if name]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "alone", inputs, outputs)
    return Portable(
        ModelProto(ir_version=like.ir_version, opset_import=like.opset_import, graph=graph).SerializeToString()
    )
