import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError
from tests.kit import dense, matrix, nodes, normal, parse, run, runs_in

FUNCTIONS = """(float[N,48] x) => (float[N,48] y) {
    [free] h = local.Layer(x, w)
    [held] y = local.Layer<slope=0.5>(h, v)
}
<domain: "local", opset_import: ["": 17, "local": 1]>
Layer <slope: float = 0.25> (value, weight) => (result) {
    product = local.Product(value, weight)
    result = LeakyRelu<alpha: float = @slope>(product)
}
<domain: "local", opset_import: ["": 17]>
Product (a, b) => (c) { c = MatMul(a, b) }"""


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Relu(missing)", "reads 'missing', which nothing defines"),
        ("y = Relu(x) y = Tanh(x)", "'y' is defined twice"),
        ("z = Relu(x)", "nothing computes the output 'y'"),
        ("y = Add(x)", "cannot take 1 inputs"),
        ("y = Cast(x)", "lacks the attribute 'to'"),
        ("i = Shape(x) y = Add(x, i)", r"gets 'i' as tensor\(int64\)"),
        ("y = Shape(x)", "declared as"),
    ],
)
def test_a_malformed_graph_is_refused_with_its_cause(convert, body, cause):
    with pytest.raises(InputError, match=cause):
        convert(parse(f"(float[2] x) => (float[2] y) {{ {body} }}"), verify=False)


def test_a_function_that_calls_itself_is_refused(convert):
    text = """(float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }"""
    with pytest.raises(InputError, match="calls itself"):
        convert(parse(text, domains=["local"]))


def test_each_call_of_a_function_has_its_own_precision_and_attributes(convert):
    source, feed = parse(FUNCTIONS, domains=["local"], w=matrix(), v=matrix(seed=2)), {"x": normal(4, 48)}
    model, _ = convert(source, feed, node_block_list=["held"])
    assert runs_in(model, "MatMul") == runs_in(model, "LeakyRelu") == ["float16", "float"]
    assert [node.attribute[0].f for node in nodes(model, "LeakyRelu")] == [0.25, 0.5]
    assert not any(node.metadata_props for node in nodes(model))
    np.testing.assert_allclose(run(model, feed)[0], run(source, feed)[0], atol=5e-3)


def test_unsorted_nodes_repeated_names_and_stale_value_info_are_mended(convert):
    source, feed = dense()
    source.graph.node.reverse()
    for node in source.graph.node:
        node.name = "twin"
    source.graph.value_info.append(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.INT8, [1, 7]))
    model, report = convert(source, feed)
    onnx.checker.check_model(model, full_check=True)
    assert report.error < 1e-3


def test_what_describes_the_model_is_preserved(convert):
    source, feed = dense()
    source.doc_string, source.producer_name, source.model_version = "about", "someone's exporter", 7
    onnx.helper.set_model_props(source, {"licence": "MIT"})
    for part in (source.graph, source.graph.input[0], source.graph.node[1], source.graph.initializer[0]):
        part.doc_string = "described"
        part.metadata_props.add(key="location", value="here")
    model, _ = convert(source, feed)
    for part in (model.graph, nodes(model, "Tanh")[0], model.graph.initializer[0]):
        assert (part.doc_string, [entry.value for entry in part.metadata_props]) == ("described", ["here"])
    assert (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    for whole in (model, source):
        whole.ClearField("graph")
    assert model == source


def test_functions_that_multiply_beyond_the_limit_are_refused(convert):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    doubling = [f"{header} F{at} (a) => (c) {{ b = local.F{at + 1}(a) c = local.F{at + 1}(b) }}" for at in range(23)]
    text = "(float[2] x) => (float[2] y) { y = local.F0(x) }" + " ".join(doubling) + header
    with pytest.raises(InputError, match="5,000,000"):
        convert(parse(text + "F23 (a) => (c) { c = Neg(a) }", domains=["local"]), verify=False)


@pytest.mark.parametrize("opset", [6, onnx.defs.onnx_opset_version() + 1])
def test_an_opset_outside_the_stated_range_is_refused(convert, opset):
    with pytest.raises(InputError, match=f"opset is {opset}"):
        convert(parse("(float[2] x) => (float[2] y) { y = Neg(x) }", opset), verify=False)
