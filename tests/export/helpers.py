"""Reading converted graphs, and the decoding loop that the docs show."""

import re
from pathlib import Path

import numpy as np
import onnx

from onnx_fp16.testing import simulated_session

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def run(path, feed):
    """The outputs by name, in simulated fp16."""
    graph = onnx.load(path).graph
    names = [value.name for value in graph.output]
    with simulated_session(path) as session:
        values = session.run(names, {value.name: np.asarray(feed[value.name]) for value in graph.input})
    return dict(zip(names, values, strict=True))


def axes(values):
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


def types(values):
    return {value.name: value.type.tensor_type.elem_type for value in values}


def distance(actual, expected):
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def cosines(actual, expected):
    actual = actual.astype(np.float64)
    return (actual * expected).sum(axis=1) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def documented(function):
    """A function of the example under "Decoding" in docs/export.md."""
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"## Decoding.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names[function]


def assert_greedy(tokens, torch_logits, near_tie):
    """Each token is torch's choice after the same tokens, or within `near_tie` of it."""
    chosen = np.take_along_axis(torch_logits, tokens[..., None], axis=-1)[..., 0]
    assert (torch_logits.max(axis=-1) - chosen).max() <= near_tie
