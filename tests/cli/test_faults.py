"""Faults of the machine and of files end with a message and status 2, and never with a verdict or a hang."""

import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize, progress
from onnx_fp16.runtime import failures
from onnx_fp16.runtime.executor import Session
from tests.kit import command, dense, parse, save

ENDLESS = """(float[4] x) => (float[4] y) {
    y = Loop<body = step (int64 i, bool c, float[4] s) => (bool d, float[4] o) { d = Identity(c)  o = Tanh(s) }>("", go, x)
}"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feed = dense()
    save(model, "model.onnx")
    Path("samples").mkdir()
    np.savez("samples/1.npz", **feed)


def wait_until(is_true):
    end = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < end
        time.sleep(0.1)


def test_an_endless_fp32_model_is_stopped(cli, monkeypatch):
    monkeypatch.setattr("onnx_fp16.runtime.time_limits.SHORTEST", 1)
    status, _, errors = cli("optimize", save(parse(ENDLESS, go=True), "loop.onnx"), "-o", "out.onnx")
    assert (status, "did not finish" in errors, "Loop that never ends" in errors) == (2, True, True)


def test_a_killed_run_leaves_no_worker_and_the_next_run_clears_its_files(tmp_path):
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    line = [sys.executable, "-m", "onnx_fp16", "optimize", save(parse(ENDLESS, go=True), "loop.onnx"), "-o", "out.onnx"]
    with subprocess.Popen([*line, "--provider", "simulated"], env=environment, stderr=subprocess.DEVNULL) as run:
        wait_until(lambda: any(child.cpu_times().user > 1 for child in psutil.Process(run.pid).children()))
        (worker,) = psutil.Process(run.pid).children()
        run.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert list(Path("tmp").glob("onnx-fp16-*"))
    assert command("optimize", "model.onnx", "-o", "out.onnx", "--no-verify", env=environment).returncode == 0
    assert not list(Path("tmp").glob("onnx-fp16-*")) + list(Path().glob(".*"))


def test_what_python_prints_as_it_starts_does_not_disturb_the_worker(cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text('print("Welcome", end="", flush=True)')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, Path("not text")])
    monkeypatch.setenv("A_NEW_ENVIRONMENT", "starts a new worker")
    assert cli("optimize", "model.onnx", "-o", "out.onnx", "--samples", "samples")[0] == 0


def test_too_little_memory_for_the_candidate_is_no_verdict(cli, monkeypatch):
    assert cli("optimize", "model.onnx", "-o", "out.onnx", "--no-verify")[0] == 0
    really_run = Session.run

    def run(session, *arguments):
        if session._executor.as_deployed:
            raise failures.failure("std::bad_alloc", "cpu")
        return really_run(session, *arguments)

    monkeypatch.setattr(Session, "run", run)
    status, summary, errors = cli("verify", "model.onnx", "out.onnx", "--samples", "samples")
    assert (status, summary, "error: Out of memory" in errors) == (2, "", True)


@pytest.mark.parametrize("shape", [(2**28,), (2**70, 48)], ids=["wrong rank", "beyond int64"])
def test_an_npz_is_refused_from_its_header(cli, shape):
    with zipfile.ZipFile("bomb.npz", "w") as archive, archive.open("x.npy", "w") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
    status, _, errors = cli("optimize", "model.onnx", "-o", "out.onnx", "--samples", "bomb.npz")
    assert (status, "bomb.npz" in errors, "itself went wrong" in errors) == (2, True, False)


def test_a_sample_that_was_found_in_a_folder_cannot_be_the_output(cli):
    before = Path("samples/1.npz").read_bytes()
    assert cli("optimize", "model.onnx", "-o", "samples/1.npz", "--samples", "samples", "--force")[0] == 2
    assert Path("samples/1.npz").read_bytes() == before


def test_a_source_that_is_replaced_during_the_run_is_refused():
    save(dense()[0], "newer.onnx")

    def replace_it(activity, *_):
        if activity == "plan" and Path("newer.onnx").exists():
            Path("newer.onnx").replace("model.onnx")

    with progress.listening(replace_it), pytest.raises(InputError, match="changed"):
        optimize("model.onnx", "out.onnx", OptimizationConfig(verify=False))
    assert not Path("out.onnx").exists()


def test_a_path_that_is_not_utf8_and_a_closed_stderr_do_no_harm():
    folder = Path(os.fsdecode(b"caf\xe9"))
    folder.mkdir()
    for source, output in ((shutil.copy("model.onnx", folder), "out.onnx"), ("model.onnx", folder / "out.onnx")):
        refused = command("optimize", source, "-o", output)
        assert (refused.returncode, "not UTF-8" in refused.stderr, "Traceback" in refused.stderr) == (2, True, False)
    ended = command("optimize", "model.onnx", "-o", "out.onnx", "--samples", "samples", preexec_fn=lambda: os.close(2))
    assert (ended.returncode, ended.stdout.split()[0]) == (0, "PASSED")


def test_a_shape_that_doubles_forty_times_is_not_computed(convert):
    doublings = " ".join(f"c{at + 1} = Concat<axis=0>(c{at}, c{at})" for at in range(40))
    model = parse(f"(float[N] x) => (int64[?] y) {{ c0 = Shape(x) {doublings} y = Abs(c40) }}")
    converted, _ = convert(model, verify=False)
    assert converted.ByteSize() < 10_000


@pytest.mark.parametrize("asked", ["", "1"])
def test_a_fault_of_our_own_shows_its_traceback_only_on_request(cli, monkeypatch, asked):
    monkeypatch.setattr("onnx_fp16.pipeline.stages.apply", lambda *_: 1 / 0)
    monkeypatch.setenv("ONNX_FP16_TRACEBACK", asked)
    status, _, errors = cli("optimize", "model.onnx", "-o", "out.onnx", "--no-verify")
    assert (status, "itself went wrong" in errors, "Traceback" in errors) == (2, True, bool(asked))
