"""Turns the arguments of onnxconverter-common's functions into settings, and converts with those."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from onnx import ModelProto
from onnxconverter_common.float16 import DEFAULT_OP_BLOCK_LIST

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, suggestion, warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.io import cache_pairs, feedable_inputs
from onnx_fp16.pipeline.stages import convert_graph
from onnx_fp16.pipeline.workspace import Workspace, open_workspace
from onnx_fp16.report import Report
from onnx_fp16.storage.reader import Loaded, ModelSource, load
from onnx_fp16.storage.writer import in_memory
from onnx_fp16.targets.half import FLOAT16


def require_proto(model: object) -> None:
    if not isinstance(model, ModelProto):
        raise InputError(
            f"Expected an onnx.ModelProto, not {type(model).__name__}. "
            "For a file, use onnx.load or convert_float_to_float16_model_path."
        )


@contextmanager
def opened(
    model: ModelSource,
    keep_io_types: bool | Iterable[str],
    ops: Iterable[str] | None = None,
    nodes: Iterable[str] | None = None,
    check_fp16_ready: bool = True,
) -> Iterator[tuple[Workspace, Loaded]]:
    """A workspace that is set up as the library's arguments ask, and its source."""
    with open_workspace(OptimizationConfig(optimization_level=0)) as workspace:
        source = load(model, workspace.scratch)
        flow = Flow(canonicalise(source).model)
        if check_fp16_ready and FLOAT16.tensor_type in map(flow.types.get, walk.defined_names(flow.model.graph)):
            raise InputError("The model is already converted to float16. To convert the rest: check_fp16_ready=False.")
        config = _with_blocks(_with_io(workspace.config, flow, keep_io_types), source.model, ops, nodes)
        yield replace(workspace, config=config), source


def _with_io(config: OptimizationConfig, flow: Flow, keep: bool | Iterable[str]) -> OptimizationConfig:
    if not isinstance(keep, Iterable):
        return replace(config, keep_io_types=bool(keep))
    inputs, outputs = (
        [value.name for value in values] for values in (feedable_inputs(flow.model), flow.model.graph.output)
    )
    kept = {keep} if isinstance(keep, str) else set(keep)
    for name in sorted(kept.difference(inputs, outputs)):
        warn(f"keep_io_types: the model has no input or output {name!r}.{suggestion(name, inputs + outputs)}")
    kept.update(*(pair for pair in cache_pairs(flow).items() if not kept.isdisjoint(pair)))
    return replace(config, half_io=[glob.escape(name) for name in inputs + outputs if name not in kept])


def _with_blocks(
    config: OptimizationConfig, model: ModelProto, ops: Iterable[str] | None, nodes: Iterable[str] | None
) -> OptimizationConfig:
    given = OptimizationConfig(
        op_block_list=DEFAULT_OP_BLOCK_LIST if ops is None else ops,  # type: ignore[arg-type]
        node_block_list=() if nodes is None else nodes,  # type: ignore[arg-type]
    )
    held = walk.all_nodes(model)
    unused = set(DEFAULT_OP_BLOCK_LIST).difference(node.op_type for node in held)  # No typing mistakes, these.
    names = set(given.node_block_list)
    names.update([walk.label(node) for node in held if not node.name] if "" in names else ())
    return replace(
        config,
        op_block_list=[op for op in given.op_block_list if op not in unused],
        node_block_list=sorted(map(glob.escape, names - {""})),
    )


def converted_in_memory(
    workspace: Workspace, source: Loaded, feed: Mapping[str, Any] | None = None
) -> tuple[ModelProto, Report]:
    path = workspace.scratch.folder / "converted.onnx"
    report = convert_graph(workspace, source, None if feed is None else [feed], path).report
    return in_memory(load(path, workspace.scratch).model), report


def advice(keep_io_types: object) -> str:
    return "" if keep_io_types is True else " Rounding the inputs and outputs can be enough: try keep_io_types=True."
