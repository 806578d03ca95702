import numpy as np
import pytest
from onnx import helper

from onnx_fp16.graph.fusion.size_reads import simplify_sizes
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.sizes import Size, Sizes
from onnx_fp16.storage.scratch import Scratch
from tests.graph.fusion.graphs import feed, fused, graph
from tests.kit import normal, run

B, S = Size("B"), Size("S")
LENGTH = "s = Shape<start=1,end=2>(x) "
TABLE = {"table": normal(8, 48)}


@pytest.fixture
def context(tmp_path):
    return lambda model: Context(model, frozenset(), Scratch(tmp_path))


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Reshape(x, split)", (B, S, 3, 16)),
        ("flat = Reshape(x, last)  whole = Shape(x)  y = Reshape(flat, whole)", (B, S, 48)),
        (LENGTH + "t = Concat<axis=0>(last, s)  r = Reshape(x, t)  y = ReduceSum<keepdims=0>(r, first)", (S,)),
        (LENGTH + "part = Slice(table, first, s, first)  y = Add(part, x)", (B, S, 48)),
        (LENGTH + "t = Concat<axis=0>(s, s)  y = Expand(one, t)", (S, S)),
    ],
    ids=["copied axes", "there and back", "open axis", "positions", "expanded"],
)
def test_dynamic_sizes_are_followed(context, body, shape):
    assert Sizes(context(graph(body, **TABLE)).model).shapes["y"] == shape


def test_slice_that_may_stop_short_has_a_size_of_its_own(context):
    shapes = Sizes(context(graph(LENGTH + "y = Slice(table, first, s, first)", **TABLE)).model).shapes
    assert shapes["y"][0] not in (S, 8)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("length", [1, 5, 12])
def test_sizes_read_at_their_origin_are_the_same_sizes(context, opset, length):
    body = """
        whole = Shape(x)  s = Gather(whole, second)  part = Slice(table, first, s, first)  both = Concat<axis=1>(x, x)
        split_up = Reshape(both, split)  turned = Transpose(split_up)  a = Shape(turned)  c = Shape(part)
        y = Concat<axis=0>(a, c)"""
    model = graph(body, outputs="int64[6] y", opset=opset, second=[1], **TABLE)
    simplify_sizes(context(model))
    assert "Transpose" not in [node.op_type for node in model.graph.node]
    np.testing.assert_array_equal(run(model, feed(2, length))[0], [16, 3, 2 * length, 2, min(length, 8), 48])


def test_size_arithmetic_is_untouched_where_no_attention_is_fused():
    model = graph("t = Tanh(x)  whole = Shape(t)  p = Softmax(t)  y = Reshape(p, whole)")
    assert helper.make_node("Shape", ["t"], ["whole"], domain="") in fused(model, feed()).model.graph.node
