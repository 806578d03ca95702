import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, verify
from onnx_fp16.testing import assert_no_fp32_weights, simulated_session
from tests.cuda.models import CASES
from tests.kit import dense, matrix, normal, parse, runs_in, save

BF16 = {"half_type": "bfloat16", "target": "tensorrt"}


@pytest.fixture(autouse=True)
def without_builder(monkeypatch):
    monkeypatch.setattr("onnx_fp16.runtime.engine.builder_version", lambda: None)


def test_every_tool_follows_the_type(convert, cli, tmp_path):
    model, feed = dense()
    converted, report = convert(model, [feed], **BF16)
    assert runs_in(converted, "MatMul") == ["bfloat16"] * 2
    assert (report.half_type, report.tolerance, report.fp16_weight_share) == ("bfloat16", 0.08, 1)
    assert report.error > 4 * convert(model, [feed])[1].error
    assert verify(model, converted, OptimizationConfig(target="tensorrt"), samples=[feed]).error == report.error
    assert_no_fp32_weights(converted)
    assert "bf16" in cli("inspect", save(converted, tmp_path / "a.onnx"))[1]
    with simulated_session(converted) as session:
        assert not (session.run(None, feed)[0].view("uint32") & 0xFFFF).any()


def test_a_tolerance_that_was_asked_for_wins_even_if_it_is_the_default(convert):
    assert convert(*dense(), **BF16)[1].tolerance == 0.08
    assert convert(*dense(), **BF16, tolerance=0.01)[1].tolerance == 0.01
    with pytest.raises(VerificationError):
        convert(*dense(), **BF16, tolerance=1e-3, repair=False)


def test_large_values_need_no_fp32_but_many_digits_do(convert):
    text = "(float[N,48] x) => (float[N,48] y) {{ [first] h = MatMul(x, w)  t = {}(h)  y = MatMul(t, v) }}"
    feeds = [{"x": normal(8, 48)}]
    _, large = convert(parse(text.format("Relu"), w=matrix() * 1e8, v=matrix(seed=2)), feeds, **BF16)
    assert (large.kept_fp32, large.rescaled) == ([], [])
    waves, _ = convert(parse(text.format("Sin"), w=matrix() * 100, v=matrix(seed=2)), feeds, **BF16)
    assert runs_in(waves, "first") == ["float"]


def test_the_report_names_the_opset_that_has_the_kernel(convert):
    (model, feed), _ = CASES["convnet"]
    _, report = convert(model, [feed], **BF16)
    assert any("no bf16 kernel for Conv" in note and "--opset 22 would help" in note for note in report.notes)
    assert convert(model, [feed], **BF16, opset=22)[1].fp16_flop_share == 1


def test_a_browser_gets_none():
    with pytest.raises(InputError, match="WebGPU has no bfloat16"):
        OptimizationConfig(target="webgpu", half_type="bf16")
