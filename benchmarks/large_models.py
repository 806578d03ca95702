"""Writes a model that is large in one way, without holding its weights in memory.

python -m benchmarks.large_models table BYTES OUT.onnx
python -m benchmarks.large_models chain NODES OUT.onnx
python -m benchmarks.large_models dense MATRICES OUT.onnx
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

_HEAD = '<ir_version: 8, opset_import: ["": 17]>'
_TABLE_WIDTH, _CHAIN_WIDTH, _DENSE_WIDTH, _ROWS_AT_ONCE = 128, 16, 2048, 2**16


def table(size: int, path: Path) -> onnx.ModelProto:
    """Looks bags of rows up in one table, pools them, and projects the result."""
    rng, rows = np.random.default_rng(0), max(size // (4 * _TABLE_WIDTH), 1)
    block = rng.standard_normal((_ROWS_AT_ONCE, _TABLE_WIDTH), np.float32)
    data = path.with_suffix(".weights")
    with data.open("wb") as stream:
        for first in range(0, rows, _ROWS_AT_ONCE):  # No two blocks are alike, so a wrong row shows.
            (block[: rows - first] * np.float32(0.05 + 0.05 * first / rows)).tofile(stream)
    model = onnx.parser.parse_model(f"""{_HEAD} table (int64[batch,bag] ids) => (float[batch,{_TABLE_WIDTH}] y) {{
        found = Gather(table, ids)
        pooled = ReduceMean<axes=[1], keepdims=0>(found)
        y = MatMul(pooled, projection)
    }}""")
    stored = model.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=[rows, _TABLE_WIDTH])
    stored.data_location = TensorProto.EXTERNAL
    stored.external_data.add(key="location", value=data.name)
    model.graph.initializer.append(numpy_helper.from_array(block[:_TABLE_WIDTH] / 10, "projection"))
    np.savez(path.with_suffix(".npz"), ids=rng.integers(0, rows, (32, 20)))
    return model


def dense(matrices: int, path: Path) -> onnx.ModelProto:
    """Products with matrices of 16 MiB. Each adds a little to a stream, so that no repair is needed."""
    rng, width = np.random.default_rng(0), _DENSE_WIDTH
    layers = (f"p{n} = MatMul(v{n}, w{n})  v{n + 1} = Add(v{n}, p{n})" for n in range(matrices))
    signature = f"(float[batch,{width}] v0) => (float[batch,{width}] v{matrices})"
    model = onnx.parser.parse_model(f"{_HEAD} dense {signature} {{ {' '.join(layers)} }}")
    first, data = (
        rng.standard_normal((width, width), np.float32) / np.float32(20 * width**0.5),
        path.with_suffix(".weights"),
    )
    with data.open("wb") as stream:
        for n in range(matrices):
            stored = model.graph.initializer.add(name=f"w{n}", data_type=TensorProto.FLOAT, dims=first.shape)
            stored.data_location = TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": stream.tell(), "length": first.nbytes}.items():
                stored.external_data.add(key=key, value=str(value))
            np.roll(first, 7919 * n).tofile(stream)
    np.savez(path.with_suffix(".npz"), v0=rng.standard_normal((4, width), np.float32))
    return model


def chain(nodes: int, path: Path) -> onnx.ModelProto:
    """Layers of MatMul, Add, Tanh and Mul with weights of their own. Each shrinks the error that it is handed."""
    rng, width = np.random.default_rng(0), _CHAIN_WIDTH
    model = onnx.parser.parse_model(f"{_HEAD} chain (float[batch,{width}] v0) => (float[batch,{width}] v{nodes}) {{}}")
    layer = [("MatMul", (width, width), 0.5 / width**0.5), ("Add", (width,), 1), ("Tanh", (), 0), ("Mul", (width,), 1)]
    for at in range(nodes):
        op, shape, scale = layer[at % len(layer)]
        node = helper.make_node(op, [f"v{at}"], [f"v{at + 1}"], f"node{at}")
        if shape:
            node.input.append(f"w{at}")
            values = rng.standard_normal(shape, np.float32) * np.float32(scale)
            model.graph.initializer.append(numpy_helper.from_array(values, f"w{at}"))
        model.graph.node.append(node)
    np.savez(path.with_suffix(".npz"), v0=rng.standard_normal((4, width), np.float32))
    return model


if __name__ == "__main__":
    kind, amount, target = sys.argv[1:]
    onnx.save({"table": table, "dense": dense, "chain": chain}[kind](int(amount), Path(target)), target)
