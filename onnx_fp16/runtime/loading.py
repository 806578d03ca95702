"""Shows that a file loads and runs as it was written. A simulation would hide one that does not."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from onnx import ModelProto

from onnx_fp16.errors import RunError
from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.report import Engine
from onnx_fp16.runtime.executor import Executor, Session
from onnx_fp16.runtime.failures import lacks_a_kernel
from onnx_fp16.runtime.feeds import Feed, Outputs, declared_types, retyped
from onnx_fp16.runtime.outlines import node_alone, without_weights
from onnx_fp16.runtime.portable import as_written, portable
from onnx_fp16.runtime.segmented import SegmentedSession
from onnx_fp16.runtime.segments import cut, segment_bytes
from onnx_fp16.runtime.tables import in_first_rows, only_looked_up
from onnx_fp16.simulation.adapters import widen_interface
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import Target

# The CPU provider holds each half-precision matrix as it is, widened to fp32, and packed for its kernel.
_GROWTH_ON_CPU = 3
_MISSING_KERNEL = re.compile(r"implementation for (\w+)\((\d+)\)")


@dataclass(frozen=True)
class Loading:
    fault: str | None = None
    note: str | None = None
    """How the check differed from loading the whole file and running it, if it did."""
    engine: Engine | None = None
    outputs: Outputs | None = None
    """What the file gave for the feed, if it was run whole on that."""


def load_as_written(
    file: Loaded, flow: Flow, feed: Feed, executor: Executor, target: Target, scratch: Scratch
) -> Loading:
    """Run the file once. `flow` has its model in canonical form."""
    model, is_on_cpu = flow.model, executor.provider == "cpu"
    if not target.half.is_native:
        widen_interface(model := edit.copy(model), target.half)
    segments = cut(model, only_looked_up(model), _GROWTH_ON_CPU) if is_on_cpu and is_large(file) else None
    doing, note = "load", None
    try:
        session: Session | SegmentedSession
        if segments:
            # The segments are cut from the canonical form, in which some faults of the file have been mended.
            outline = without_weights(file.model)
            replace(executor, as_deployed=False).open(portable(outline, scratch)).close()
            session = SegmentedSession(model, segments, executor, scratch)
            note = "The file is large, so it was loaded and run as written in segments, and never whole."
        elif declared_types(model) == declared_types(flow.model) and model.graph.output == flow.model.graph.output:
            session = executor.open(as_written(file, scratch))
        else:
            session = executor.open(portable(model, scratch))
        with session:
            doing = "run"
            feed, outputs = retyped(feed, declared_types(model)), None
            if is_large(file):
                _run_on_first_rows(session, model, feed)
            else:
                outputs = session.run(feed)
    except RunError as error:
        if is_on_cpu and lacks_a_kernel(error) and _target_has_the_kernel(target, flow, str(error)):
            if step := _first_that_runs_nowhere(flow, executor, target, scratch):
                half, node = target.half.label, f"{walk.label(step.node)!r} ({step.op})"
                cause = f"neither {target.label} nor the CPU has a {half} kernel for the node {node}"
                return Loading(fault=f"The {half} model does not load: {cause}.")
            return Loading(
                note=f"The CPU provider lacks a {target.half.label} kernel that {target.label} has, so the file as "
                "written had its types checked but was not run. Its simulation was."
            )
        cause = str(error).rstrip(".")
        if file.path:  # It may lie in a temporary folder.
            cause = cause.replace(str(file.path), file.path.name)
        return Loading(fault=f"The {target.half.label} model does not {doing}: {cause}.")
    return Loading(note=note, outputs=outputs)


def is_large(file: Loaded) -> bool:
    """Loading takes about four times a half-precision file's size. A smaller one fits wherever a segment does."""
    return 4 * file.size > 2 * segment_bytes()


def _run_on_first_rows(session: Session | SegmentedSession, model: ModelProto, feed: Feed) -> None:
    """Of each table, so that the rest of it need not be read."""
    lowered = in_first_rows(model, feed)
    try:
        session.run(lowered)
    except RunError:
        if lowered is feed or not session.is_alive:
            raise
        session.run(feed)  # Only the sample itself is known to be valid.


def _first_that_runs_nowhere(flow: Flow, executor: Executor, target: Target, scratch: Scratch) -> Step | None:
    """The CPU provider stops at the first kernel that it lacks. So each node that the target lacks is loaded alone."""
    kinds: dict[tuple[str | None, ...], Step] = {}
    for step in flow.steps:
        spelled = [flow.types.get(name) for name in (*step.inputs, *step.outputs)]
        if (
            target.half.tensor_type in spelled
            and step.signature
            and not target.half_kernel(step.op, step.signature.version)
        ):
            kinds.setdefault((step.op, *spelled), step)
    for step in kinds.values():
        try:
            if alone := node_alone(flow, step):
                executor.open(portable(alone, scratch)).close()
        except RunError as error:
            # If the node was expanded, the error names one of the nodes that it consists of.
            part = _MISSING_KERNEL.search(str(error))
            if lacks_a_kernel(error) and not (part and target.half_kernel(part[1], int(part[2]))):
                return step
    return None


def _target_has_the_kernel(target: Target, flow: Flow, message: str) -> bool:
    """Whether the message names an operator that the file has in half precision, and the target too."""
    half, words = target.half.tensor_type, set(re.findall(r"\w+", message))
    named = [
        step
        for step in flow.steps
        if step.node.op_type in words and any(flow.types.get(name) == half for name in (*step.inputs, *step.outputs))
    ]
    return any(step.signature and target.half_kernel(step.op, step.signature.version) for step in named)
