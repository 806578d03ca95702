"""Lets a lookup in a huge table cost only the memory of its rows.

onnxruntime maps a table from its file, but Linux then brings in up to 2 MB round each row that is
touched, so a few thousand ids make gigabytes resident. The model therefore runs on a sparse copy: a file
of the table's size that is all holes, and so costs neither disk nor memory.

The invariant is that every row that a run reads has been copied before that run. To know those rows, the
part of the model that computes the indices is cut out as a model of its own and is run first. For
`Gather(table, Add(ids, 2))` and the ids [7, 40], that part gives [9, 42], and those two rows are copied.

A table gets no copy unless all its uses are such lookups, with indices that the main graph computes.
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
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import MOVES, SIZES
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.stored import stored_tensors
from onnx_fp16.graph.types import is_integer
from onnx_fp16.runtime.executor import Executor
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.runtime.portable import portable
from onnx_fp16.storage import tensors
from onnx_fp16.storage.scratch import Scratch

HUGE_BYTES = 2**28

_FEW_ROWS = 1024


@dataclass
class _SparseCopy:
    source: tensors.Span
    rows: int
    index_values: list[str]
    """Values of the main graph that hold every index that can be looked up."""
    path: Path
    copied: set[int] = field(default_factory=set)

    def copy_rows(self, indices: np.ndarray) -> bool:
        """Returns whether any of the rows were new."""
        new_rows = set(np.unique(indices % self.rows).tolist()) - self.copied
        width = self.source.length // self.rows
        with Path(self.source.path).open("rb") as source, self.path.open("r+b") as copy:
            for row in new_rows:
                data = os.pread(source.fileno(), width, self.source.offset + row * width)
                os.pwrite(copy.fileno(), data, row * width)
        self.copied |= new_rows
        return bool(new_rows)


class SparseTables:
    """Points the model's huge tables at sparse copies. Call `fill` before each run."""

    def __init__(self, model: ModelProto, executor: Executor, scratch: Scratch) -> None:
        self._executor = executor
        self._copies: list[_SparseCopy] = []
        lookups = _foreseeable_lookups(model) if sys.platform == "linux" and executor.provider == "cpu" else {}
        self.names = set(lookups)
        if not lookups:
            return
        self._index_model = portable(_index_model(model, lookups), scratch)
        scratch.settle(model)
        stored = stored_tensors(model)
        for name, index_values in lookups.items():
            source = tensors.span(stored[name].tensor)
            with tempfile.NamedTemporaryFile(dir=scratch.folder, delete=False) as stream:
                stream.truncate(source.length)
            tensors.refer(stored[name].tensor, tensors.Span(stream.name, 0, source.length))
            self._copies.append(_SparseCopy(source, stored[name].dims[0], index_values, Path(stream.name)))

    def fill(self, feed: Feed) -> bool:
        """Copy the rows that the feed looks up. Returns whether any were new, and so the model must be loaded again."""
        if not self._copies:
            return False
        with self._executor.open(self._index_model) as session:
            found = session.run(feed)
        has_new_rows = False
        for copy in self._copies:
            indices = [found[name].astype(np.int64).ravel() for name in copy.index_values]
            # Row 0 is what a Pad inside a subgraph may add to the indices.
            has_new_rows |= copy.copy_rows(np.concatenate([[0], *indices]))
        return has_new_rows

    def close(self) -> None:
        for copy in self._copies:
            copy.path.unlink(missing_ok=True)


def in_first_rows(model: ModelProto, feed: Feed) -> Feed:
    """The feed with its ids into huge tables kept low, for a run that need only show that a file runs.

    A model that computes with its ids may refuse such a feed.
    """
    index_values = [name for names in _foreseeable_lookups(model).values() for name in names]
    if not index_values:
        return feed
    sources = set(index_values)
    for step in Flow(model).upstream(index_values, lambda _: True):
        sources.update(step.data)
    lowered = dict(feed)
    for name in sources.intersection(feed):
        if np.asarray(feed[name]).dtype in (np.int32, np.int64):
            lowered[name] = np.asarray(np.fmod(feed[name], _FEW_ROWS))  # An id of -1 is the last row.
    return lowered


def only_looked_up(model: ModelProto) -> set[str]:
    """The huge tables of which a run reads only a few rows."""
    return set(_foreseeable_lookups(model))


def _index_model(model: ModelProto, lookups: dict[str, list[str]]) -> ModelProto:
    """The part of the model that computes the indices."""
    part = edit.copy(model)
    del part.graph.output[:]
    names = sorted({name for index_values in lookups.values() for name in index_values})
    part.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    prune(part)
    return part


def _foreseeable_lookups(model: ModelProto) -> dict[str, list[str]]:
    """The huge tables that can have a sparse copy, each with the values that hold its indices."""
    huge = []
    for name, stored in stored_tensors(model).items():
        if tensors.borrowed(stored.tensor) and not tensors.is_pending(stored.tensor):
            continue  # Its rows are looked up where they lie.
        if stored.is_fixed and tensors.is_reference(stored.tensor) and tensors.byte_size(stored.tensor) > HUGE_BYTES:
            huge.append(name)
    if not huge:
        return {}
    flow = Flow(model)
    return {name: index_values for name in huge if (index_values := _index_values(flow, name))}


def _index_values(flow: Flow, table: str) -> list[str]:
    """Empty if the table is used in another way, or if a subgraph computes new indices."""
    readers = [step for step in flow.readers.get(table, ()) if step.op not in SIZES]
    only_rows_are_read = all(step.op == "Gather" and not walk.attribute(step.node, "axis") for step in readers)
    if not only_rows_are_read or table in flow.outputs or not flow.types[table].startswith("tensor(float"):
        return []

    def is_in_main_graph(value: str) -> bool:
        return flow.home[value] is flow.model.graph

    def moves_indices_inwards(step: Step) -> bool:
        keeps_values = step.op in MOVES or (step.op == "Cast" and is_integer(flow.types.get(step.inputs[0])))
        if not keeps_values or walk.attribute(step.node, "reduction"):
            return False
        return not all(map(is_in_main_graph, step.outputs))

    # Follow each lookup's indices out of the subgraphs, for as long as they are only moved.
    values = {step.inputs[1] for step in readers}
    path = flow.upstream(values, moves_indices_inwards)
    values.update(value for step in path for value in step.data)
    origins = sorted(values.difference(value for step in path for value in step.outputs))
    return origins if all(map(is_in_main_graph, origins)) else []
