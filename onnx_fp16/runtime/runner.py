"""Runs a model for judging: on the backend, in real or simulated fp16, and with its noise fixed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from onnx import ModelProto, NodeProto

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.passes.duplicates import RANDOM_OPS
from onnx_fp16.runtime.session import Feed, Outputs, Session, portable
from onnx_fp16.runtime.simulation import simulate
from onnx_fp16.runtime.tables import SparseTables
from onnx_fp16.storage.scratch import Scratch


class Runner:
    """Takes feeds of the reference's types, whatever the model's own are."""

    def __init__(
        self,
        model: ModelProto,
        provider: str,
        scratch: Scratch,
        *,
        as_deployed: bool = False,
        seeds: Mapping[str, int] | None = None,
        instrument: Callable[[ModelProto], None] | None = None,
    ) -> None:
        """`instrument` may edit the graph that is about to run, in which values still have their names."""
        self._declared = declared_types(model)
        self._half_outputs = {value.name for value in model.graph.output if types.spell(value.type) == types.HALF}
        prepared = simulate(model) if provider == "cpu" else edit.copy(model)
        self._is_random = _fix_noise(prepared, seeds or {})
        if instrument:
            instrument(prepared)
        self._actual = declared_types(prepared)
        self._tables = SparseTables(prepared, scratch) if provider == "cpu" else None
        self._arguments = (portable(prepared, scratch), provider, as_deployed and provider == "cuda")
        self._session, self._used = Session(*self._arguments), False
        self.cpu_nodes = self._session.cpu_nodes

    def run(self, feed: Feed, names: list[str] | None = None, timeout: float | None = None) -> Outputs:
        feed = retyped(retyped(feed, self._declared), self._actual)
        has_new_rows = self._tables is not None and self._tables.fill(feed)
        # A generator moves on with each run, and every sample must get the same noise in any order.
        if has_new_rows or (self._is_random and self._used) or not self._session.alive:
            self._session.close()
            self._session = Session(*self._arguments)
        self._used = True
        outputs = self._session.run(feed, names, timeout)
        return retyped(outputs, dict.fromkeys(self._half_outputs, types.HALF))

    def close(self) -> None:
        self._session.close()
        if self._tables:
            self._tables.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def declared_types(model: ModelProto) -> dict[str, str]:
    return {value.name: types.spell(value.type) or "" for value in model.graph.input}


def retyped(feed: Feed, declared: Mapping[str, str]) -> Feed:
    """The feed with its floats in the precision that a model declares."""

    def cast(value: Any, wanted: str) -> Any:
        if isinstance(value, list):
            return [cast(item, wanted) for item in value]
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            with np.errstate(over="ignore"):
                for text, dtype in ((types.HALF, np.float16), (types.FLOAT, np.float32)):
                    if text in wanted:
                        return value.astype(dtype, copy=False)
        return value

    return {name: cast(value, declared.get(name, "")) for name, value in feed.items()}


def noise_seeds(reference: ModelProto) -> dict[str, int]:
    """A seed for each random node, under its name and its output's: a converter keeps at least one."""
    numbered = list(enumerate(_random_nodes(reference), 1))
    return {name: seed for seed, node in numbered for name in (walk.key(node), node.name) if name}


def _random_nodes(model: ModelProto) -> list[NodeProto]:
    drawing = (node for node in walk.nodes(model.graph) if node.op_type in RANDOM_OPS)
    return [node for node in drawing if node.op_type != "Dropout" or walk.input_at(node, 2)]


def _fix_noise(model: ModelProto, seeds: Mapping[str, int]) -> bool:
    """Returns whether the model draws random numbers."""
    for node in walk.nodes(model.graph):
        if node.op_type == "MatMulNBits":  # At level 4 the CPU quantises activations to int8.
            edit.retain(node.attribute, lambda attribute: attribute.name != "accuracy_level")
    drawing = _random_nodes(model)
    for number, node in enumerate(drawing, 1):
        seed = seeds.get(node.name) or seeds.get(walk.key(node).removesuffix("_unrounded")) or number
        edit.set_attribute(node, "seed", seed if node.op_type == "Dropout" else float(seed))
    return bool(drawing)
