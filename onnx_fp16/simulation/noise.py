"""Removes the differences between two runs that are not due to precision. Written files are never changed so."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeProto

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.passes.duplicates import RANDOM_OPS
from onnx_fp16.simulation.rounding import UNROUNDED

_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PERIOD = 65_521  # A prime, so that the rows of a larger tensor do not repeat each other.
_FIRST_OPSET = 11  # Range.


def noise_seeds(reference: ModelProto) -> dict[str, int]:
    """A seed for each random node, under its name and its output's: a converter keeps at least one of the two."""
    seeds = {}
    for seed, node in enumerate(_random_nodes(reference), 1):
        seeds[walk.key(node)] = seed
        if node.name:
            seeds[node.name] = seed
    return seeds


def fix_noise(model: ModelProto, seeds: Mapping[str, int]) -> bool:
    """Give each random node the noise that it has in the reference.

    Returns whether any is left to a generator, which moves on with each run and differs between providers.
    """
    for node in walk.nodes(model.graph):
        if node.op_type == "MatMulNBits":  # At level 4 the CPU quantises activations to int8.
            edit.retain(node.attribute, lambda attribute: attribute.name != "accuracy_level")
    random_nodes = _random_nodes(model)
    for number, node in enumerate(random_nodes, 1):
        seed = seeds.get(node.name) or seeds.get(walk.key(node).removesuffix(UNROUNDED)) or number
        edit.set_attribute(node, "seed", seed if node.op_type == "Dropout" else float(seed))
    if random_nodes and walk.opset(model) >= _FIRST_OPSET:
        _draw_from_tables(model)
    return bool(random_nodes and _random_nodes(model))


def _draw_from_tables(model: ModelProto) -> None:
    """Replace the main graph's normal and uniform draws by lookups. One in a loop must differ on each iteration."""
    build, known = edit.Builder(model), types.infer_types(model)
    for node in model.graph.node:
        if node.op_type not in _DRAWS or walk.key(node) not in known:
            build.add(node)
            continue
        generator = np.random.default_rng(int(walk.attribute(node, "seed")))
        if "Normal" in node.op_type:
            table = generator.normal(walk.attribute(node, "mean", 0), abs(walk.attribute(node, "scale", 1)), _PERIOD)
        else:
            table = generator.uniform(walk.attribute(node, "low", 0), walk.attribute(node, "high", 1), _PERIOD)
        shape = build("Shape", node.input[0]) if node.input else build.constant(walk.attribute(node, "shape"), np.int64)
        zero, one, period = (build.constant(number, np.int64) for number in (0, 1, _PERIOD))
        count = (
            build("Size", node.input[0])
            if node.input
            else build.constant(math.prod(walk.attribute(node, "shape")), np.int64)
        )
        places = build("Mod", build("Range", zero, count, one), period)
        drawn = build("Gather", build.constant(table), build("Reshape", places, shape))
        build("Cast", drawn, to=types.element_type(known[walk.key(node)]), output=walk.key(node))
    edit.set_nodes(model.graph, build.take())


def _random_nodes(model: ModelProto) -> list[NodeProto]:
    found = []
    for node in walk.nodes(model.graph):
        is_idle_dropout = node.op_type == "Dropout" and not walk.input_at(node, 2)
        if node.op_type in RANDOM_OPS and not is_idle_dropout:
            found.append(node)
    return found
