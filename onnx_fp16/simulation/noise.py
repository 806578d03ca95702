"""Removes the differences between two runs that are not due to precision. Written files are never changed so."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ModelProto, NodeProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes.duplicates import RANDOM_OPS
from onnx_fp16.simulation.rounding import UNROUNDED


def noise_seeds(reference: ModelProto) -> dict[str, int]:
    """A seed for each random node, under its name and its output's: a converter keeps at least one of the two."""
    seeds = {}
    for seed, node in enumerate(_random_nodes(reference), 1):
        seeds[walk.key(node)] = seed
        if node.name:
            seeds[node.name] = seed
    return seeds


def fix_noise(model: ModelProto, seeds: Mapping[str, int]) -> bool:
    """Give each random node the seed that it has in the reference. Returns whether there are any."""
    for node in walk.nodes(model.graph):
        if node.op_type == "MatMulNBits":  # At level 4 the CPU quantises activations to int8.
            edit.retain(node.attribute, lambda attribute: attribute.name != "accuracy_level")
    random_nodes = _random_nodes(model)
    for number, node in enumerate(random_nodes, 1):
        seed = seeds.get(node.name) or seeds.get(walk.key(node).removesuffix(UNROUNDED)) or number
        edit.set_attribute(node, "seed", seed if node.op_type == "Dropout" else float(seed))
    return bool(random_nodes)


def _random_nodes(model: ModelProto) -> list[NodeProto]:
    found = []
    for node in walk.nodes(model.graph):
        is_idle_dropout = node.op_type == "Dropout" and not walk.input_at(node, 2)
        if node.op_type in RANDOM_OPS and not is_idle_dropout:
            found.append(node)
    return found
