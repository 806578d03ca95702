"""`make test-gpu`, on a GPU that is `fake_cuda`."""

import sys

import pytest

from benchmarks import gpu
from onnx_fp16.runtime.providers import Health
from tests.cuda.traps import TRAPS
from tests.kit import dense, save


@pytest.fixture
def run(monkeypatch, tmp_path):
    models = ["--models", str(save(dense()[0], tmp_path / "dense.onnx"))]
    monkeypatch.setattr(sys, "argv", ["gpu", *models, "--report", str(tmp_path / "report.md")])
    monkeypatch.setattr(gpu, "run_tests", lambda: (True, "all passed"))
    return lambda: (gpu.main(), (tmp_path / "report.md").read_text())


def test_each_trap_fails_all_in_fp16_and_passes_once_converted(fake_cuda, run):
    status, report = run()
    assert status == 0
    for name in TRAPS:
        assert f"| {name} | all in fp16 | failed" in report
        assert f"| {name} | converted | passed" in report
    assert "| dense.onnx | level 2 | passed" in report
    assert report.count(" ms, ") == 3


def test_a_pass_that_the_gpu_does_not_bear_out_fails_the_run(fake_cuda, run, monkeypatch):
    monkeypatch.setattr(gpu, "TRAPS", {})
    fake_cuda.spoils = 1.5
    status, report = run()
    assert (status, "fail on the GPU: 2." in report) == (1, True)


def test_without_a_gpu_it_says_so_and_fails(run, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "check_health", lambda _: Health(False, "no driver."))
    assert gpu.main() == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
