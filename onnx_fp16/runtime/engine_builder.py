"""A program that builds a strongly typed TensorRT engine, which needs no GPU. With one, it can also run the engine.

    engine_builder.py build MODEL PROFILES.json RESULT.json
    engine_builder.py run|run-without-tf32 MODEL FEEDS OUTPUTS

The first tries the profiles in turn, and throws the engine away. The second is a runner, as docs/runners.md has them.
It has its own process, because TensorRT's libraries are large and can crash. It imports nothing of this package.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

MODEL_FAILS = 65


class Refused(Exception):
    """TensorRT does not take the model."""


class TensorRt:
    def __init__(self, model: str) -> None:
        import tensorrt_rtx_libs  # noqa: F401  The bindings need these libraries loaded first.

        # isort: split
        import tensorrt_rtx_bindings as trt

        errors: list[str] = []

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.ERROR):
                    errors.append(message)

        self.trt, self.errors, self.logger = trt, errors, Logger()
        self.builder = trt.Builder(self.logger)
        self.network = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.parser = trt.OnnxParser(self.network, self.logger)  # It owns the weights.
        if not self.parser.parse_from_file(model):
            first = self.parser.get_error(0)
            node = f"the node {first.node_name()!r} ({first.node_operator()}): " if first.node_operator() else ""
            raise Refused(f"{node}{first.desc()}")
        self.inputs = [self.network.get_input(at) for at in range(self.network.num_inputs)]

    @staticmethod
    def own_name(name: str, known: Any) -> str:
        """The parser puts two underscores before an input that is also an output."""
        return name if name in known else name.removeprefix("__")

    def refusal(self) -> Refused:
        return Refused(self.errors[0] if self.errors else "it gave no reason")

    def engine(self, ranges: dict[str, Any], tf32: bool = True) -> Any:
        """The serialised engine, or None."""
        profile, settings = self.builder.create_optimization_profile(), self.builder.create_builder_config()
        for tensor in self.inputs:
            if tensor.is_shape_tensor:  # Its values are sizes, so the profile bounds those.
                profile.set_shape_input(tensor.name, *ranges[self.own_name(tensor.name, ranges)]["values"])
            else:
                profile.set_shape(tensor.name, *ranges[self.own_name(tensor.name, ranges)]["shapes"])
        settings.add_optimization_profile(profile)
        if not tf32:
            settings.clear_flag(self.trt.BuilderFlag.TF32)
        return self.builder.build_serialized_network(self.network, settings)


def build(model: str, profiles: list[dict[str, Any]]) -> dict[str, Any]:
    try:
        library = TensorRt(model)
        for number, ranges in enumerate(profiles):
            if library.engine(ranges):
                return {"profile": number}
        raise library.refusal()
    except Refused as error:
        return {"error": str(error)}


def run(model: str, feeds: Path, outputs: Path, tf32: bool) -> None:
    """One engine serves all feeds if it can. Axes that depend on each other may need one for each shape."""
    from cuda.bindings import driver

    def call(function: str, *arguments: Any) -> Any:
        status, *results = getattr(driver, function)(*arguments)
        if int(status):
            raise RuntimeError(f"{function} failed with {status!r}")
        return results[0] if results else None

    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    library = TensorRt(model)
    runtime, stream = library.trt.Runtime(library.logger), call("cuStreamCreate", 0)
    by_profile: dict[str, list[Path]] = {}
    for file in feeds.glob("*.npz"):
        with np.load(file) as feed:
            ranges = {
                each.name: _only(feed[library.own_name(each.name, feed)], each.is_shape_tensor)
                for each in library.inputs
            }
        by_profile.setdefault(json.dumps(ranges), []).append(file)
    whole = library.engine(_spanning([json.loads(profile) for profile in by_profile]), tf32)
    for profile, files in by_profile.items():
        library.errors.clear()
        serialised = whole or library.engine(json.loads(profile), tf32)
        if not (engine := serialised and runtime.deserialize_cuda_engine(serialised)):
            raise library.refusal()
        for file in files:
            np.savez(outputs / file.name, **_run_once(library, engine, dict(np.load(file)), call, stream))


def _spanning(profiles: list[dict[str, Any]]) -> dict[str, Any]:
    spanning = {}
    for name, ranges in profiles[0].items():
        ((kind, (first, *_)),) = ranges.items()
        table = np.array([profile[name][kind][0] for profile in profiles], np.int64)
        spanning[name] = {kind: [table.min(axis=0).tolist(), first, table.max(axis=0).tolist()]}
    return spanning


def _only(array: np.ndarray, holds_sizes: bool) -> dict[str, Any]:
    return {"values": [array.ravel().tolist()] * 3} if holds_sizes else {"shapes": [array.shape] * 3}


def _run_once(library: TensorRt, engine: Any, feed: dict[str, np.ndarray], call: Any, stream: Any) -> dict[str, Any]:
    trt, context = library.trt, engine.create_execution_context()
    buffers: dict[str, Any] = {}
    if not context:
        raise RuntimeError(f"TensorRT made no context: {library.refusal()}")
    names = [engine.get_tensor_name(at) for at in range(engine.num_io_tensors)]
    outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    arrays = {
        name: feed[library.own_name(name, feed)].astype(trt.nptype(engine.get_tensor_dtype(name)), "C")
        for name in names
        if name not in outputs
    }
    shapes = {}

    def allocate(name: str, size: int) -> int:
        if name in buffers:
            call("cuMemFree", buffers[name])
        buffers[name] = call("cuMemAlloc", max(size, 1))
        return int(buffers[name])

    class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined]
        """The size of an output may follow from the values."""

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return allocate(name, size)

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return allocate(name, size)

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

    for name, array in arrays.items():
        context.set_input_shape(name, array.shape)
        if engine.get_tensor_location(name) == trt.TensorLocation.HOST:
            context.set_tensor_address(name, array.ctypes.data)
        else:
            context.set_tensor_address(name, allocate(name, array.nbytes))
            call("cuMemcpyHtoD", buffers[name], array.ctypes.data, array.nbytes)
    allocator = Allocator()
    for name in outputs:
        context.set_output_allocator(name, allocator)
    if not context.execute_async_v3(int(stream)):
        raise library.refusal()
    call("cuStreamSynchronize", stream)
    results = {}
    for name in outputs:
        shape = shapes[name] if name in shapes else tuple(context.get_tensor_shape(name))
        results[name] = np.empty(shape, trt.nptype(engine.get_tensor_dtype(name)))
        if results[name].nbytes:
            call("cuMemcpyDtoH", results[name].ctypes.data, buffers[name], results[name].nbytes)
    for buffer in buffers.values():
        call("cuMemFree", buffer)
    return results


def main(command: str, model: str, given: str, result: str) -> None:
    if command == "build":
        Path(result).write_text(json.dumps(build(model, json.loads(Path(given).read_bytes()))))
        return
    try:
        run(model, Path(given), Path(result), tf32=command == "run")
    except Refused as error:
        print(error, file=sys.stderr)
        sys.exit(MODEL_FAILS)


if __name__ == "__main__":
    main(*sys.argv[1:])
