"""Lets a lookup in a huge table cost only its rows.

onnxruntime maps a table from its file, but Linux then brings in up to 2 MB round each row that is
touched, and a few thousand ids make gigabytes resident. So the model runs on a sparse file of the same
size, into which the rows that a feed looks up are copied first.
"""

from __future__ import annotations

import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import ModelProto, helper

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.stored import stored_tensors
from onnx_fp16.graph.types import is_integer
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.precision.operators import MOVES, SIZES
from onnx_fp16.runtime.session import Feed, Session, portable
from onnx_fp16.storage import tensors
from onnx_fp16.storage.scratch import Scratch

HUGE_BYTES = 2**28

_FEW_ROWS = 1024


@dataclass
class _Table:
    source: tensors.Span
    rows: int
    indices: list[str]
    """Values of the main graph that hold every index that can be looked up."""
    copy: Path
    copied: set[int] = field(default_factory=set)


class SparseTables:
    """Points the model's huge tables at sparse copies."""

    def __init__(self, model: ModelProto, scratch: Scratch) -> None:
        self._tables: list[_Table] = []
        found = _lookups(model) if sys.platform == "linux" else {}
        if not found:
            return
        finder = edit.copy(model)
        del finder.graph.output[:]
        names = sorted({name for indices in found.values() for name in indices})
        finder.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        prune(finder)
        self._finder = portable(finder, scratch)
        scratch.settle(model)
        for name, stored in stored_tensors(model).items():
            if name in found:
                source = tensors.span(stored.tensor)
                with tempfile.NamedTemporaryFile(dir=scratch.folder, delete=False) as stream:
                    stream.truncate(source.length)
                tensors.refer(stored.tensor, tensors.Span(stream.name, 0, source.length))
                self._tables.append(_Table(source, stored.dims[0], found[name], Path(stream.name)))

    def fill(self, feed: Feed) -> bool:
        """Copy the rows that the feed looks up. Returns whether any were new."""
        if not self._tables:
            return False
        with Session(self._finder) as finder:
            indices = finder.run(feed)
        changed = False
        for table in self._tables:
            wanted = np.concatenate([[0], *(indices[name].astype(np.int64).ravel() for name in table.indices)])
            rows = set(np.unique(wanted % table.rows).tolist()) - table.copied
            width = table.source.length // table.rows
            with Path(table.source.path).open("rb") as source, table.copy.open("r+b") as copy:
                for row in rows:
                    data = os.pread(source.fileno(), width, table.source.offset + row * width)
                    os.pwrite(copy.fileno(), data, row * width)
            table.copied |= rows
            changed |= bool(rows)
        return changed

    def close(self) -> None:
        for table in self._tables:
            table.copy.unlink(missing_ok=True)


def in_first_rows(model: ModelProto, feed: Feed) -> Feed:
    """The feed with its ids into huge tables kept low, for a run that need only show that a file runs."""
    indices = [name for names in _lookups(model).values() for name in names]
    if not indices:
        return feed
    before = Flow(model).upstream(indices, lambda _: True)
    sources = {*indices, *(name for step in before for name in step.data)}
    ids = [name for name in feed if name in sources and np.asarray(feed[name]).dtype in (np.int32, np.int64)]
    return feed | {name: np.asarray(feed[name] % _FEW_ROWS) for name in ids}


def _lookups(model: ModelProto) -> dict[str, list[str]]:
    """The huge tables whose every use is a lookup that can be foreseen, with where their indices are."""
    huge = [
        name
        for name, stored in stored_tensors(model).items()
        if stored.is_fixed and tensors.is_reference(stored.tensor) and tensors.byte_size(stored.tensor) > HUGE_BYTES
    ]
    if not huge:
        return {}
    flow, found = Flow(model), {}

    def is_outer(name: str) -> bool:
        return flow.home[name] is model.graph

    def passes_inwards(step: Step) -> bool:
        moves = step.op in MOVES or (step.op == "Cast" and is_integer(flow.types.get(step.inputs[0])))
        return moves and not all(is_outer(name) for name in step.outputs) and not walk.attribute(step.node, "reduction")

    for name in huge:
        readers = [step for step in flow.readers.get(name, ()) if step.op not in SIZES]
        by_row = all(step.op == "Gather" and not walk.attribute(step.node, "axis") for step in readers)
        if readers and by_row and name not in flow.outputs and flow.types[name].startswith("tensor(float"):
            direct = [step.inputs[1] for step in readers]
            path = flow.upstream(direct, passes_inwards)
            values = {*direct, *(value for step in path for value in step.data)}
            ends = sorted(values.difference(value for step in path for value in step.outputs))
            if ends and all(map(is_outer, ends)):
                found[name] = ends
    return found
