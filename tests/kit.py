"""Small models from `onnx.parser` text, and ways to look at the results."""

import re
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import TensorProto, numpy_helper

from onnx_fp16.graph import walk
from onnx_fp16.graph.types import infer_types

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)


def parse(text, opset=17, ir=8, domains=(), **stored):
    """A model from the text of its graph. Keywords become initializers; Python floats are fp32."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> graph {text}")
    for name, values in stored.items():
        array = np.asarray(values)
        if array.dtype == np.float64 and not isinstance(values, np.ndarray | np.generic):
            array = array.astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def matrix(rows=48, columns=48, seed=1):
    """A weight that keeps the scale of its input, and at this size is too big to be held in memory."""
    return normal(rows, columns, scale=rows**-0.5, seed=seed)


def dense():
    """A healthy two-layer model, and a feed for it."""
    model = parse(
        """(float[N,48] x) => (float[N,48] y) {
            [first] h = MatMul(x, w)
            [squash] t = Tanh(h)
            [second] y = MatMul(t, v)
        }""",
        w=matrix(),
        v=matrix(seed=2),
    )
    return model, {"x": normal(4, 48)}


def save(model, path, **options):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save(copy, path, **options)
    return path


def run(model, feed):
    """On the plain CPU provider, which says nothing about fp16."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feed)


def nodes(model, op=None):
    return [node for node in walk.nodes(model.graph) if op in (None, node.op_type)]


def runs_in(model, op):
    """The types of the first outputs of the nodes with this operator or name."""
    types = infer_types(model)
    found = [node for node in nodes(model) if op in (node.op_type, node.name)]
    return [types[walk.key(node)].removeprefix("tensor(").removesuffix(")") for node in found]


def stored(model):
    graphs = walk.graphs(model.graph)
    return {tensor.name: numpy_helper.to_array(tensor) for graph in graphs for tensor in graph.initializer}


def command(*arguments, **options):
    """Run `onnx-fp16` in a process of its own."""
    line = [sys.executable, "-m", "onnx_fp16", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, timeout=900, **options)


def messages(stderr):
    """What a command said on stderr, without its lines of progress."""
    return re.sub(r"(?m)^\[ *\d+ s\] .*\n", "", stderr)
