import numpy as np
import pytest

from onnx_fp16 import InputError
from tests.kit import matrix, nodes, normal, parse, runs_in

FEEDS = [{"x": normal(4, 48), "text": np.array(["Some words"], object)}]


def model():
    text = """(float[N,48] x, string[M] text) => (float[N,48] y, string[M] loud) {
        loud = ai.onnx.contrib.StringUpper(text)
        h = MatMul(x, w)
        below, above = ai.onnx.contrib.NegPos(h)
        y = MatMul(above, v)
    }"""
    return parse(text, domains=["ai.onnx.contrib"], w=matrix(), v=matrix(seed=2))


def test_without_the_library_the_error_names_the_flag(convert):
    with pytest.raises(InputError, match=r"NegPos.*--op-library"):
        convert(model(), FEEDS)


def test_a_file_that_is_no_library_is_named(convert, tmp_path):
    (tmp_path / "fake.so").write_text("no library")
    with pytest.raises(InputError, match=r"fake\.so"):
        convert(model(), FEEDS, op_libraries=[tmp_path / "fake.so"])


def test_with_the_library_it_converts_and_those_nodes_stay_as_they_were(convert):
    extensions = pytest.importorskip("onnxruntime_extensions")
    converted, report = convert(model(), FEEDS, op_libraries=[extensions.get_library_path()])
    assert (report.verdict, runs_in(converted, "MatMul")) == ("passed", ["float16"] * 2)
    assert [node.op_type for node in nodes(converted) if node.domain] == ["StringUpper", "NegPos"]
