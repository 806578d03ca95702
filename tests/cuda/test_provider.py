"""Choosing the CUDA provider and verifying on it, over the stand-in libraries."""

import json

import numpy as np
import pytest

from onnx_fp16.errors import RunError
from onnx_fp16.runtime.executor import Executor
from onnx_fp16.runtime.gpu import nvidia_gpu
from onnx_fp16.runtime.portable import Portable
from tests.kit import dense, matrix, messages, normal, parse, save


@pytest.fixture
def verify(cli, convert, tmp_path):
    """Runs `verify` on a sound conversion, and returns the exit status, stderr and the report."""
    model, feed = dense()
    files = save(model, tmp_path / "fp32.onnx"), save(convert(model, verify=False)[0], tmp_path / "fp16.onnx")

    def run(*flags, models=files, sample=feed):
        np.savez(tmp_path / "feed.npz", **sample)
        path = tmp_path / "report.json"
        status, _, errors = cli("verify", *models, "--samples", tmp_path / "feed.npz", "--report", path, *flags)
        return status, errors, json.loads(path.read_text()) if path.exists() else None

    return run


def test_the_garbage_of_real_cuda_sessions_fails(stand_ins, verify):
    stand_ins()
    status, _, report = verify("--provider", "cuda")
    assert (status, report["verdict"], report["method"]) == (1, "failed", "cuda")
    assert report["cpu_nodes"] == []
    assert not report["outputs"]["y"]["passed"]


def test_no_tolerance_lets_garbage_pass(stand_ins, verify, tmp_path):
    stand_ins()
    (tmp_path / "lax.toml").write_text('[output_tolerances]\ny = "ignore"\n')
    status, _, report = verify("--provider", "cuda", "--tolerance", "1e30", "--config", tmp_path / "lax.toml")
    assert status == 1
    assert "gives wrong values" in report["failures"][0]


def test_optimize_writes_nothing_on_a_provider_that_computes_garbage(stand_ins, cli, tmp_path):
    stand_ins()
    source, target = save(dense()[0], tmp_path / "fp32.onnx"), tmp_path / "fp16.onnx"
    status, summary, _ = cli("optimize", source, "-o", target, "--provider", "cuda")
    assert status == 1
    assert "FAILED on the CUDA provider" in summary
    assert not target.exists()


def test_auto_simulates_where_cuda_computes_garbage(stand_ins, verify):
    stand_ins()
    status, errors, report = verify()
    assert (status, report["method"], report["cpu_nodes"]) == (0, "simulated", None)
    assert "GPU" not in errors


@pytest.mark.parametrize(
    ("missing", "named"),
    [("libcudnn*", "libcudnn.so"), ("libcuda.so*", "NVIDIA's driver"), ("*", "libcublasLt.so.13 is missing")],
    ids=["cudnn", "driver", "everything"],
)
def test_a_missing_library_is_named_by_verify_and_by_doctor(stand_ins, verify, cli, missing, named):
    stand_ins(missing)
    status, errors, report = verify("--provider", "cuda")
    assert (status, report) == (2, None)
    assert named in errors
    assert "is missing" in errors
    _, findings, _ = cli("doctor")
    assert named in findings
    assert "will simulate fp16" in findings


def test_a_gpu_that_is_present_but_unused_is_warned_of(stand_ins, listed_gpu, verify):
    stand_ins("libcudnn*")
    status, errors, report = verify()
    assert (status, report["method"]) == (0, "simulated")
    assert f"warning: The GPU ({listed_gpu}) was not used" in errors
    assert "libcudnn.so" in report["warnings"][0]


def test_asking_for_simulation_is_not_warned_of(listed_gpu, verify):
    status, errors, _ = verify("--provider", "simulated")
    assert (status, messages(errors)) == (0, "")


def test_the_report_lists_the_device_and_the_nodes_on_the_cpu(stand_ins, listed_gpu, verify, tmp_path):
    stand_ins()
    files = []
    for kind, dtype in (("float", np.float32), ("float16", np.float16)):
        text = f"({kind}[N,48] x) => ({kind}[N,48] y) {{ h = MatMul(x, w)  [clamp] c = Clip(h, low)  y = Tanh(c) }}"
        files.append(save(parse(text, 11, w=matrix().astype(dtype), low=dtype(-1)), tmp_path / f"{kind}.onnx"))
    _, _, report = verify("--provider", "cuda", models=files, sample={"x": normal(4, 48)})
    assert "clamp (Clip)" in report["cpu_nodes"]
    assert not any("MatMul" in node for node in report["cpu_nodes"])
    assert report["runtime"]["device"] == listed_gpu


@pytest.mark.parametrize(
    ("variable", "code", "named"),
    [
        ("STAND_IN_LAUNCH_ERROR", 209, "no kernels for the GPU's compute capability"),
        ("STAND_IN_DRIVER_ERROR", 35, "driver 580 or later"),
    ],
    ids=["other GPU", "old driver"],
)
def test_doctor_names_the_remedy_and_not_the_machine(stand_ins, cli, monkeypatch, variable, code, named):
    stand_ins()
    monkeypatch.setenv(variable, str(code))
    _, findings, _ = cli("doctor")
    assert named in findings
    assert "will simulate fp16" in findings
    assert "hostname" not in findings


def test_the_worker_starts_anew_after_a_cuda_fault(stand_ins, monkeypatch):
    stand_ins()
    monkeypatch.setenv("STAND_IN_LAUNCH_ERROR", "700")
    model = Portable(parse("(float[4] x) => (float[4] y) { y = Add(x, x) }").SerializeToString())
    session = Executor("cuda").open(model)
    with pytest.raises(RunError, match="CUDA"):
        session.run({"x": normal(4)})
    assert not session.is_alive
    assert Executor("cuda").open(model).is_alive


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"CUDA_VISIBLE_DEVICES": "GPU-b"}, "Large"),
        ({"CUDA_VISIBLE_DEVICES": "1,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "Large"),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({}, "Small or Large"),
    ],
)
def test_the_gpu_is_named_as_cuda_counts(listed_gpu, tmp_path, monkeypatch, settings, name):
    (tmp_path / "bin/nvidia-smi").write_text("#!/bin/sh\necho 'Small, GPU-aaaa'\necho 'Large, GPU-bbbb'\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for variable, value in settings.items():
        monkeypatch.setenv(variable, value)
    assert nvidia_gpu() == name
