import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize
from onnx_fp16.storage.staging import staged
from tests.kit import command, dense, matrix, messages, parse, save, stored

EXTERNAL = OptimizationConfig(verify=False, external_data=True)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_an_existing_output_needs_force(tmp_path):
    out = tmp_path / "out.onnx"
    out.write_bytes(b"precious")
    with pytest.raises(InputError, match="--force"):
        optimize(dense()[0], out)
    assert out.read_bytes() == b"precious"
    assert optimize(dense()[0], out, force=True).output == str(out)
    assert names(tmp_path) == ["out.onnx"]


@pytest.mark.parametrize("victim", ["in.onnx", "in.bin"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_source_file_is_never_the_output(tmp_path, victim, link):
    source = save(dense()[0], tmp_path / "in.onnx", save_as_external_data=True, location="in.bin")
    before, out = (tmp_path / victim).read_bytes(), tmp_path / ("other.onnx" if link else victim)
    if link:
        link(tmp_path / victim, out)
    with pytest.raises(InputError, match="one of the source files"):
        optimize(source, out, force=True)
    assert (tmp_path / victim).read_bytes() == before


def test_the_outputs_data_file_never_replaces_the_sources(tmp_path):
    source = save(dense()[0], tmp_path / "in.onnx", save_as_external_data=True, location="out.onnx_data")
    with pytest.raises(InputError, match="one of the source files"):
        optimize(source, tmp_path / "out.onnx", EXTERNAL, force=True)
    assert np.array_equal(stored(onnx.load(source))["w"], matrix())


@pytest.mark.parametrize("renames", [0, 1, 2, 3])
def test_between_any_two_renames_the_output_is_the_old_model_or_the_new(tmp_path, monkeypatch, renames):
    old, new = (parse("(float[48] x) => (float[?] y) { y = MatMul(x, w) }", w=matrix(48, side)) for side in (96, 64))
    out = tmp_path / "out.onnx"
    optimize(old, out, EXTERNAL)
    left, replace = iter(range(renames)), Path.replace

    def interrupted(path, target):
        if Path(target).parent == tmp_path and next(left, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        optimize(new, out, EXTERNAL, force=True)
    assert np.array_equal(stored(onnx.load(out))["w"], matrix(48, 64 if renames > 1 else 96).astype(np.float16))
    optimize(new, out, EXTERNAL, force=True)
    assert names(tmp_path) == ["out.onnx", "out.onnx_data"]


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_while_writing_leaves_the_old_output(tmp_path, name):
    source, out = save(dense()[0], tmp_path / "in.onnx"), tmp_path / "out.onnx"
    out.write_bytes(b"old")
    script = f"""
import os, signal
from onnx_fp16 import cli, progress
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
send = lambda doing, done, _: doing == "write" and done and os.kill(os.getpid(), signal.{name})
cli.results.showing_progress = lambda: progress.listening(send)
cli.main()
"""
    line = [sys.executable, "-c", script, "optimize", source, "-o", out, "--force", "--no-verify"]
    result = subprocess.run(line, capture_output=True, text=True, env={**os.environ, "TMPDIR": str(tmp_path)})
    assert result.returncode in (-signal.SIGKILL, 128 + getattr(signal, name))
    assert "Traceback" not in result.stderr
    assert out.read_bytes() == b"old"
    if name == "SIGKILL":
        optimize(source, out, force=True)
    assert [name for name in names(tmp_path) if not name.startswith("onnx-fp16-")] == ["in.onnx", "out.onnx"]


def test_a_disk_that_fills_up_leaves_the_old_output(tmp_path):
    resource = pytest.importorskip("resource")
    source, out = save(dense()[0], tmp_path / "in.onnx"), tmp_path / "out.onnx"
    out.write_bytes(b"old")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    result = command("optimize", source, "-o", out, "--force", "--no-verify", preexec_fn=limit, env=environment)
    assert (result.returncode, messages(result.stderr)) == (2, "error: Cannot write out.onnx: File too large.\n")
    assert (out.read_bytes(), names(tmp_path)) == (b"old", ["in.onnx", "out.onnx"])


def test_two_runs_do_not_write_one_output(tmp_path):
    with staged(tmp_path, "out.onnx") as staging:
        with pytest.raises(InputError, match="Another run"):
            optimize(dense()[0], tmp_path / "out.onnx")
        assert staging.is_dir()
