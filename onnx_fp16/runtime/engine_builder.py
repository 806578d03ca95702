"""A program that builds a strongly typed TensorRT engine, and throws it away. It needs no GPU.

It runs in its own process, because TensorRT's libraries are large and can crash. It imports nothing of this package.
Its arguments are a model, a JSON file of profiles to try in turn, and the JSON file that it writes its result to.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any


def build(model: str, profiles: list[dict[str, Any]]) -> dict[str, Any]:
    import tensorrt_rtx_libs  # noqa: F401  The bindings need these libraries loaded first.

    # isort: split
    import tensorrt_rtx_bindings as trt

    errors: list[str] = []

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(model):
        first = parser.get_error(0)
        node = f"the node {first.node_name()!r} ({first.node_operator()}): " if first.node_operator() else ""
        return {"error": f"{node}{first.desc()}"}

    for number, ranges in enumerate(profiles):
        profile, settings = builder.create_optimization_profile(), builder.create_builder_config()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.is_shape_tensor:  # Its values are sizes, so the profile bounds those.
                profile.set_shape_input(tensor.name, *ranges[tensor.name]["values"])
            else:
                profile.set_shape(tensor.name, *ranges[tensor.name]["shapes"])
        settings.add_optimization_profile(profile)
        if builder.build_serialized_network(network, settings):
            return {"profile": number}
    return {"error": errors[0] if errors else "it gave no reason"}


if __name__ == "__main__":
    model_path, profiles_path, result_path = sys.argv[1:]
    Path(result_path).write_text(json.dumps(build(model_path, json.loads(Path(profiles_path).read_bytes()))))
