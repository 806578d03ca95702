import re
from types import SimpleNamespace

import numpy as np
import pytest

from onnx_fp16.report.latency import Benchmark, Latency, latency_summary
from onnx_fp16.runtime import latency, worker
from onnx_fp16.runtime.executor import Session
from tests.kit import dense, matrix, normal, parse, save
from tests.stand_ins.fixtures import listed_gpu, stand_in_folder, stand_ins

__all__ = ["listed_gpu", "stand_in_folder", "stand_ins"]


@pytest.fixture(autouse=True)
def calls(monkeypatch, tmp_path):
    """Makes only the least number of runs, and lists each timed feed with whether it was bound."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(latency, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(latency, "TIMED_SECONDS", 0)
    seen, time_runs = [], Session.time_runs

    def spy(session, feed, bind, *phases):
        seen.append((feed, bind))
        return time_runs(session, feed, bind, *phases)

    monkeypatch.setattr(Session, "time_runs", spy)
    return seen


@pytest.fixture
def models(convert):
    model, _ = dense()
    return save(model, "fp32.onnx"), save(convert(model, verify=False, keep_io_types=False)[0], "fp16.onnx")


def test_each_model_gets_a_row_and_the_cpu_a_caveat(cli, models):
    status, text, _ = cli("benchmark", *models, "--provider", "cpu")
    assert status == 0
    assert re.search(r"^fp32.onnx +[\d.]+ ms +[\d.]+ to [\d.]+ ms +[\d.,]+ +1.00x +10$", text, re.MULTILINE)
    assert re.search(r"^fp16.onnx .* 10$", text, re.MULTILINE)
    assert "tell nothing about a GPU" in text


def test_all_models_get_the_same_synthetic_feed_in_their_own_types(cli, models, calls):
    _, text, _ = cli("benchmark", *models, "--provider", "cpu", "--shape", "N=7")
    (wide, _), (narrow, is_bound) = calls
    assert "1 synthetic: x [7, 48]" in text
    assert (wide["x"].dtype, narrow["x"].dtype, is_bound) == (np.float32, np.float16, False)
    assert np.array_equal(wide["x"].astype(np.float16), narrow["x"])


def test_of_many_samples_a_spread_is_timed(cli, models, calls):
    for rows in range(1, 17):
        np.savez(f"{rows:02}.npz", x=normal(rows, 48))
    _, text, errors = cli("benchmark", models[0], "--samples", ".", "--provider", "cpu", "--shape", "N=3")
    assert "8 of the 16 given" in text
    assert [len(feed["x"]) for feed, _ in calls] == [1, 3, 5, 7, 9, 11, 13, 16]
    assert "--shape has no effect" in errors


def test_each_feed_counts_once_and_an_outlier_not_at_all():
    found = latency.summarise("model", [[1.0] * 99 + [500.0], [2.0, 3.0, 4.0]], rows=[2, 10])
    assert (found.median, found.rows_per_second, found.runs) == (2.0, 3.0, 103)
    assert (found.low, found.high) == pytest.approx((1.6, 2.4))


def test_warm_up_runs_are_made_but_not_counted(monkeypatch):
    clock, durations = [0.0], iter([50.0, 40.0, 1.0, 2.0, 3.0, 4.0])
    monkeypatch.setattr(worker, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    holder = SimpleNamespace(sessions={1: SimpleNamespace(run=lambda *_: clock.insert(0, clock[0] + next(durations)))})
    assert worker.Worker.time_runs(holder, 1, {}, False, [(2, 0), (1, 5.0)]) == [1.0, 2.0, 3.0]


def test_speed_ups_are_against_the_first_model_and_overlaps_are_pointed_out():
    rows = [("a", 0.004, 0.003, 0.005), ("b\x1b[2J", 0.001, 0.001, 0.002), ("c", 0.005, 0.004, 0.006)]
    text = latency_summary(Benchmark("", "", [Latency(*row, 250, 10, []) for row in rows], []))
    assert re.findall(r"[\d.]+x", text) == ["1.00x", "4.00x", "0.80x"]
    assert re.findall(r"spreads of (.*) overlap", text) == ["a and c"]
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["missing.onnx"], "missing.onnx"),
        (["other.onnx"], "other.onnx: the model has no input 'x'"),
        (["--samples", "narrow.npz"], "narrow.npz: 'x' has rank 2 and shape [4, 3]"),
        (["--shape", "M=3"], "no dynamic axis 'M'"),
        (["--provider", "simulated"], "cuda or cpu"),
    ],
)
def test_bad_input_is_named_before_anything_is_timed(cli, models, calls, arguments, named):
    save(parse("(float[N] z) => (float[N] y) { y = Neg(z) }"), "other.onnx")
    np.savez("narrow.npz", x=normal(4, 3))
    status, text, errors = cli("benchmark", models[0], "--provider", "cpu", *arguments)
    assert (status, text, calls) == (2, "", [])
    assert named in errors


def test_a_model_that_fails_to_run_is_named(cli, models):
    save(parse("(float[N,48] x) => (float[5,5] y) { y = Reshape(x, size) }", size=[5, 5]), "broken.onnx")
    status, _, errors = cli("benchmark", models[0], "broken.onnx", "--provider", "cpu")
    assert status == 2
    assert "broken.onnx: onnxruntime cannot run it" in errors


def test_on_cuda_inputs_are_bound_and_nodes_on_the_cpu_are_listed(cli, models, calls, stand_ins):
    stand_ins()
    text = "(float16[N,48] x) => (float16[N,48] y) { h = MatMul(x, w)  [clamp] c = Clip(h, low)  y = Tanh(c) }"
    save(parse(text, 11, w=matrix().astype(np.float16), low=np.float16(-1)), "split.onnx")
    status, text, _ = cli("benchmark", models[0], "split.onnx", "--provider", "cuda")
    assert status == 0
    assert [is_bound for _, is_bound in calls] == [True, True]
    assert "Nodes of fp32.onnx on the CPU: none" in text
    assert "1 x Clip, such as clamp" in text
    assert "These figures mean nothing" in text
    assert "tell nothing about a GPU" not in text


def test_on_cuda_scalars_are_bound_and_sequences_are_not(cli, calls, stand_ins):
    stand_ins()
    body = "(float[N,4] x, float s) => ({} y) {{ m = Mul(x, s)  y = {}(m) }}"
    save(parse(body.format("float[N,4]", "Neg")), "tensor.onnx")
    save(parse(body.format("seq(float[N,4])", "SequenceConstruct")), "sequence.onnx")
    status, text, _ = cli("benchmark", "tensor.onnx", "sequence.onnx", "--provider", "cuda")
    assert (status, [is_bound for _, is_bound in calls]) == (0, [True, False])
    assert "The times of sequence.onnx include copying" in text


def test_without_cuda_asking_for_it_is_an_error_and_the_default_warns(cli, models, stand_ins, listed_gpu):
    stand_ins("libcudnn*")
    status, _, errors = cli("benchmark", *models, "--provider", "cuda")
    assert status == 2
    assert "libcudnn.so" in errors
    status, text, errors = cli("benchmark", *models)
    assert status == 0
    assert f"The GPU ({listed_gpu}) was not used" in errors
    assert "tell nothing about a GPU" in text
