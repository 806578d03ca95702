import json
import tracemalloc

import numpy as np
import onnx
import pytest
from onnxconverter_common import float16

from onnx_fp16.testing import assert_no_fp32_weights
from tests.kit import dense, matrix, parse, save


@pytest.fixture
def inspected(cli, tmp_path):
    """The JSON for a model. Its text must come out too."""

    def run(model, **options):
        path = save(model, tmp_path / "model.onnx", **options)
        assert cli("inspect", path)[::2] == (0, "")
        status, out, _ = cli("inspect", path, "--json")
        assert status == 0
        return json.loads(out)

    return run


def test_bytes_weights_nodes_and_casts_are_counted(inspected, convert):
    found = inspected(convert(dense()[0], verify=False, node_block_list=["second"])[0])
    assert found["schema_version"] == 1
    assert found["bytes_by_type"] == {"float32": 48 * 48 * 4, "float16": 48 * 48 * 2}
    assert found["fp32_weights"] == [{"name": "v", "elements": 48 * 48, "bytes": 48 * 48 * 4}]
    assert found["fp16_weight_share"] == 0.5
    assert found["nodes"] == {"total": 5, "float16": 2, "float32": 1}
    assert found["casts"] == {"total": 2, "to_float16": 1, "to_float32": 1}
    assert (found["inputs"], found["outputs"]) == ({"x": "float32"}, {"y": "float32"})
    assert found["no_fp16_kernel"] == found["out_of_range"] == found["unknown_operators"] == []
    assert found["type_error"] is None


def test_constants_in_every_form_and_scope_count(inspected):
    model = parse(
        """(float[3] x, bool flag) => (float[3] y) {
            a = Constant<value_floats = [1.0, 2.0, 3.0]>()
            y = If(flag) <
                then_branch = yes () => (float[3] t) { b = Constant<value = float[3] {4, 5, 6}>() t = Add(x, b) },
                else_branch = no () => (float[3] e) { e = Add(x, a) }>
        }""",
        unused=np.int64([1, 2]),
    )
    found = inspected(model)
    assert found["bytes_by_type"] == {"float32": 24, "int64": 16}
    assert {weight["name"] for weight in found["fp32_weights"]} == {"a", "b"}
    assert (found["nodes"]["float32"], found["unknown_operators"]) == (2, [])


def test_nodes_without_a_cuda_kernel_are_listed_with_their_precision(inspected):
    model = parse(
        """(float16[2,2] x, float[2,2] z, int64 n) => (float16 a, float b, float16[2,2] c, int64[N] d, float[2] e) {
            [narrow] a = Det(x)
            [wide] b = Det(z)
            c = Relu(x)
            d = Range(n, n, n)
            e = mine.Secret(z)
        }""",
        domains=["mine"],
    )
    found = inspected(model)
    assert found["no_fp16_kernel"] == [
        {"node": "narrow", "op": "Det", "precision": "float16"},
        {"node": "wide", "op": "Det", "precision": "float32"},
    ]
    assert found["unknown_operators"] == ["mine.Secret"]


def test_weights_outside_the_range_are_told_from_masks(inspected):
    model = parse(
        """(float[2] x, float16[2] h) => (float[2] a, float[2] b, float[2] c, float[2] d, float16[2] e) {
            a = Mul(x, large)
            b = Mul(x, small)
            scores = Add(x, mask)
            c = Softmax(scores)
            d = Mul(x, fits)
            e = Mul(h, overflowed)
        }""",
        large=[1.0, -7e4],
        small=[1e-9, 2e-9],
        mask=[0.0, -3e38],
        fits=[65504.0, 1e-9],
        overflowed=np.float16([1, np.inf]),
    )
    found = inspected(model)["out_of_range"]
    assert [(tensor["name"], tensor["problem"]) for tensor in found] == [
        ("large", "too_large"),
        ("overflowed", "infinite"),
        ("small", "too_small"),
        ("mask", "stand_in"),
    ]
    assert found[0]["peak"] == 7e4


@pytest.mark.filterwarnings("ignore:the float32 number")
def test_another_converters_output_is_described(inspected):
    found = inspected(float16.convert_float_to_float16(dense()[0], keep_io_types=True))
    assert (found["fp16_weight_share"], found["nodes"]["float16"]) == (1, 3)


def test_a_model_whose_types_clash_is_described_with_the_clash(inspected):
    found = inspected(parse("(float16[2] x) => (float16[2] y) { [sum] y = Add(x, w) }", w=[1.0, 2.0]))
    assert "'sum'" in found["type_error"]
    assert [weight["name"] for weight in found["fp32_weights"]] == ["w"]


@pytest.mark.parametrize(
    ("graph", "stored", "clean"),
    [
        ("y = Add(x, w)", {"w": [1.0, 2.0]}, False),
        ("w = Constant<value_floats = [1.0, 2.0]>() y = Add(x, w)", {}, False),
        ("y = Relu(x)", {"unused": [1.0, 2.0]}, False),
        ("y = Add(x, w)", {"w": [1.0]}, True),
        ("y = Resize(x, , scales)", {"scales": [1.0, 1.0]}, True),
        ("v = Cast<to = 1>(w) y = Add(x, v)", {"w": np.float16([1, 2])}, True),
    ],
)
def test_the_assertion_agrees_with_the_harness(cli, tmp_path, graph, stored, clean):
    path = save(parse(f"(float[2,2] x) => (float[2,2] y) {{ {graph} }}", **stored), tmp_path / "model.onnx")
    status, out, err = cli("inspect", path, "--assert-no-fp32-weights", "--json")
    assert (status, "FAILED" in err, bool(json.loads(out)["fp32_weights"])) == (int(not clean), not clean, not clean)
    if clean:
        assert_no_fp32_weights(path)
    else:
        with pytest.raises(AssertionError):
            assert_no_fp32_weights(path)


def test_the_text_lists_the_largest_weights_first_and_fits_a_screen(cli, tmp_path):
    weights = {f"w{size}": np.ones(size, np.float32) for size in range(2, 100)}
    _, out, _ = cli("inspect", save(parse("(float x) => (float y) { y = Relu(x) }", **weights), tmp_path / "m.onnx"))
    assert out.index("w99") < out.index("w98")
    assert "and 90 more" in out
    assert len(out.splitlines()) <= 24


def test_names_stay_text_in_the_terminal(cli, tmp_path):
    name = "[red]\x1b[2J\u202e\nforged"
    model = parse("(float[2,2] x) => (float y) { m = Mul(x, w) y = Det(m) }", w=[1e5, 1.0])
    model.graph.initializer[0].name = model.graph.node[0].input[1] = model.graph.node[1].name = name
    path = save(model, tmp_path / "model.onnx")
    _, out, err = cli("inspect", path, "--assert-no-fp32-weights")
    assert all(line.isprintable() for line in (out + err).split("\n"))
    assert out.count(r"[red]\x1b[2J\u202e\nforged") == 3
    assert json.loads(cli("inspect", path, "--json")[1])["fp32_weights"][0]["name"] == name


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_streamed_and_nothing_is_run(cli, tmp_path, monkeypatch, external):
    monkeypatch.setattr("onnx_fp16.runtime.executor.Executor.open", lambda *_, **__: pytest.fail("made a session"))
    weight = matrix(2048, 2048)
    weight[-1, -1] = 1e5
    model = parse("(float[N,2048] x) => (float[N,2048] y) { y = MatMul(x, w) }", w=weight)
    path = save(model, tmp_path / "model.onnx", save_as_external_data=external)
    cli("inspect", path)  # Imports take memory too.
    tracemalloc.start()
    try:
        _, out, _ = cli("inspect", path, "--json")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert json.loads(out)["out_of_range"][0]["peak"] == 1e5
    assert peak < weight.nbytes / 4


def test_what_is_no_model_exits_with_2(cli, tmp_path):
    (tmp_path / "page.onnx").write_text("<html></html>")
    dangling = parse("(float x) => (float y) { y = Relu(nowhere) }")
    onnx.save(dangling, tmp_path / "dangling.onnx")
    causes = {"page.onnx": "HTML", "missing.onnx": "cannot be read", "dangling.onnx": "'nowhere'"}
    (tmp_path / "empty").mkdir()
    causes["empty"] = "holds no .onnx file"
    for name, cause in causes.items():
        status, out, err = cli("inspect", tmp_path / name, "--json")
        assert (status, out, cause in err) == (2, "", True)
