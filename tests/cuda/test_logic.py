"""What the commands do where a GPU differs from the CPU. The GPU is `fake_cuda`."""

import json

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, evaluate, verify
from onnx_fp16.runtime import failures
from tests.graph.fusion.test_gelu import gated
from tests.kit import dense, matrix, nodes, normal, parse, save

ON_CUDA = OptimizationConfig(provider="cuda")
POSITIONS, WORDS = 128, 50


def short_model():
    """It has fewer positions than the longest probe has tokens."""
    model = parse(
        """(int64[N,T] input_ids) => (float[N,T,48] y) {
            size = Shape(input_ids)
            length = Gather(size, one)
            places = Range(zero, length, one)
            word = Gather(words, input_ids)
            place = Gather(positions, places)
            x = Add(word, place)
            y = MatMul(x, w)
        }""",
        words=normal(WORDS, 48),
        positions=normal(POSITIONS, 48),
        w=matrix(),
        zero=np.int64(0),
        one=np.int64(1),
    )
    return model, {"input_ids": np.arange(24).reshape(2, 12)}


@pytest.mark.parametrize("has_samples", [True, False])
def test_a_probe_that_is_too_long_for_the_model_never_reaches_the_gpu(fake_cuda, convert, has_samples):
    model, feed = short_model()
    converted, report = convert(model, [feed] if has_samples else None, provider="cuda")
    assert (report.verdict, report.method) == ("passed", "cuda")
    assert verify(model, converted, OptimizationConfig(provider="cuda", trace=True)).verdict == "passed"
    assert 12 < max(feed["input_ids"].shape[1] for feed in fake_cuda.feeds if "input_ids" in feed) <= POSITIONS


def test_ids_from_another_tokenizer_are_refused_and_not_judged(fake_cuda, convert, tmp_path):
    model, feed = short_model()
    files = save(model, tmp_path / "a.onnx"), save(convert(model, verify=False)[0], tmp_path / "b.onnx")
    wrong = {"input_ids": feed["input_ids"] + WORDS}
    with pytest.raises(InputError, match=r"the fp32 model fails on it.*out of"):
        verify(*files, ON_CUDA, samples=[feed, wrong])
    with pytest.raises(InputError, match="out of"):
        evaluate(files[1], [feed, wrong], ON_CUDA, reference=files[0])


def test_an_operator_that_only_cuda_has_is_fused_measured_and_traced(fake_cuda, convert):
    feeds = [{"x": normal(1, 2, 2560)}]
    converted, report = convert(gated(), feeds, provider="cuda", optimization_level=2, trace=True)
    assert (report.verdict, report.method) == ("passed", "cuda")
    assert len(nodes(converted, "BiasSplitGelu")) == 1


def test_the_reference_runs_on_the_cpu_if_only_the_fp16_model_fits_the_gpu(fake_cuda, convert):
    model, feed = dense()
    fake_cuda.memory = 3 * 2 * 48 * 48
    _, report = convert(model, [feed], provider="cuda")
    assert (report.verdict, report.method) == ("passed", "cuda")
    assert any("the reference ran on the CPU" in note for note in report.notes)


@pytest.mark.parametrize(
    ("habit", "cause"),
    [({"memory": 1000}, "too little memory"), ({"refuses": "Tanh"}, "CUDA refuses a sample that the CPU runs")],
    ids=["too small", "refuses"],
)
def test_a_gpu_that_cannot_do_the_job_gives_way_to_the_simulation_or_names_it(fake_cuda, convert, habit, cause):
    model, feed = dense()
    vars(fake_cuda).update(habit)
    _, report = convert(model, [feed], provider="auto")
    assert (report.verdict, report.method) == ("passed", "simulated")
    assert any(cause in warning for warning in report.warnings)
    with pytest.raises(InputError, match=f"{cause}.*--provider simulated"):
        convert(model, [feed], provider="cuda")


def test_no_node_is_blamed_for_a_fault_that_the_simulation_does_not_repeat(fake_cuda, convert):
    model, feed = dense()
    converted, _ = convert(model, verify=False)
    fake_cuda.spoils = 1.5
    with pytest.raises(VerificationError) as failure:
        verify(model, converted, ON_CUDA, samples=[feed])
    assert "Output 'y' fails" in str(failure.value)
    assert "first node" not in str(failure.value)


def needs_all_digits():
    text = "(float[N,64] x) => (float[N,64] y) { angle = MatMul(x, w)  wave = Sin(angle)  y = MatMul(wave, v) }"
    return parse(text, w=normal(64, 64, scale=30), v=matrix(64, 64)), {"x": normal(32, 64)}


@pytest.mark.parametrize("provider", ["cuda", "simulated"])
@pytest.mark.parametrize(("flag", "splits", "needs_it_off"), [("--tf32", 1, False), ("--no-tf32", 0, True)])
def test_a_product_that_needs_all_digits_is_split_unless_tf32_is_off(
    fake_cuda, cli, tmp_path, provider, flag, splits, needs_it_off
):
    model, feed = needs_all_digits()
    np.savez(tmp_path / "feed.npz", **feed)
    flags = ["--samples", tmp_path / "feed.npz", "--provider", provider, "-o", tmp_path / "b.onnx", "--report"]
    status, *text = cli("optimize", save(model, tmp_path / "a.onnx"), *flags, tmp_path / "report.json", flag)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["method"], len(report["split_products"])) == (0, provider, splits)
    assert report["needs_tf32_off"] == ('"use_tf32": 0' in "".join(text)) == needs_it_off


def test_doctor_and_evaluate_take_the_gpu(fake_cuda, cli, tmp_path):
    assert "will run on CUDA" in cli("doctor")[1]
    model, feed = dense()
    assert evaluate(save(model, tmp_path / "a.onnx"), [feed]).method == "cuda"


def test_only_a_cuda_fault_costs_the_worker():
    assert failures.spoils_the_process("CUDA failure 700: an illegal memory access was encountered")
    assert not failures.spoils_the_process("indices element out of data bounds")
