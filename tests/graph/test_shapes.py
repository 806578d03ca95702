"""Only those sizes are certain that the runtime computes too, whatever callers feed."""

import itertools

import numpy as np
import pytest

from onnx_fp16.graph.shapes import certain_shapes
from tests.kit import normal, parse, run


def operators():
    """Each is a node, the length of its input, and what it reads."""
    for length, scale in itertools.product((10, 20, 90, 640), (0.1, 0.35, 0.5, 0.7, 1.1, 2.0)):
        yield 'Resize(x, "", a)', length, {"a": [1.0, 1.0, 1.0, scale]}
    for op, length, size, pad, ceil in itertools.product(("MaxPool", "AveragePool"), (5, 6), (2, 3), (0, 1), (0, 1)):
        yield (
            f"{op}<kernel_shape=[1,{size}], strides=[1,{size}], pads=[0,{pad},0,{pad}], ceil_mode={ceil}>(x)",
            length,
            {},
        )
    for op, mode, stride in itertools.product(("Conv", "ConvTranspose"), ("SAME_UPPER", "VALID"), (1, 3)):
        yield f'{op}<auto_pad="{mode}", strides=[1,{stride}]>(x, a)', 7, {"a": normal(1, 1, 1, 2)}
    for start, end, step in itertools.product((-9, 2, 9), (-9, 1, 2**63 - 1), (-1, 2)):
        yield "Slice(x, a, b, c, d)", 5, {"a": [start], "b": [end], "c": [3], "d": [step]}
    for limit, step in ((1.0, 0.1), (0.6, 0.2), (2.1, 0.3), (0.9, 0.3)):
        yield "Range(a, b, c)", 1, {"a": 0.0, "b": limit, "c": step}


def test_no_certain_size_differs_from_the_runtimes():
    known = 0
    for node, length, values in operators():
        model = parse(f"(float[1,1,1,{length}] x) => (float[] y) {{ y = {node} }}", **values)
        actual = run(model, {"x": normal(1, 1, 1, length)})[0].shape
        inferred = certain_shapes(model).get("y")
        assert inferred in (None, actual), (node, length, values)
        known += inferred is not None
    assert known > 30


@pytest.mark.parametrize(("inputs", "expected"), [("", 3), (", int64[1] k", None)])
def test_a_size_that_callers_may_change_is_not_certain(inputs, expected):
    model = parse(f"(float[12] x{inputs}) => (float[?] y) {{ y, i = TopK(x, k) }}", k=[3])
    (size,) = certain_shapes(model)["y"]
    assert (size if isinstance(size, int) else None) == expected


def test_folding_leaves_a_disputed_size_to_the_runtime(convert):
    text = """(float[1,1,1,640] x) => (float[1,1,1,?] y) {
        p = Resize(x, "", scales) s = Shape(p) y = Resize(x, "", "", s) }"""
    source, feed = parse(text, scales=[1.0, 1.0, 1.0, 0.35]), {"x": normal(1, 1, 1, 640)}
    np.testing.assert_array_equal(run(convert(source, fp16=False, verify=False)[0], feed), run(source, feed))
