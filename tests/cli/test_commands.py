import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnx_fp16.runtime import providers
from tests.kit import dense, messages, normal, parse, runs_in, save

REPORT_KEYS = """schema_version verdict method samples error tolerance outputs fp16_weight_share fp16_flop_share
    casts_added runtime bytes_before bytes_after kept_fp32 fp32_weights seconds"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    folder = tmp_path / "a földer"
    folder.mkdir()
    monkeypatch.chdir(folder)
    model, feed = dense()
    save(model, "model.onnx")
    for name in ("a", "b"):
        np.savez(name, **feed)


def strict_json(path):
    with open(path, encoding="utf-8") as stream:  # noqa: PTH123
        return json.load(stream, parse_constant=pytest.fail)


def test_optimize_writes_a_model_a_summary_and_a_report(cli):
    status, out, errors = cli(
        "optimize",
        "model.onnx",
        "--samples",
        "a.npz",
        "b.npz",
        "-o",
        "new/out.onnx",
        "--report",
        "r.json",
        "--provider",
        "simulated",
    )
    assert (status, messages(errors)) == (0, "")
    assert out.startswith("PASSED in simulated fp16 on the CPU, on 8 rows of 2 given samples")
    assert "100 % of weights, 100 % of matrix work" in out
    report = strict_json("r.json")
    assert set(REPORT_KEYS.split()) <= report.keys()
    assert (report["verdict"], report["method"], report["samples"]) == ("passed", "simulated", "given")
    assert report["error"] == report["outputs"]["y"]["relative_l2"] < 1e-3
    assert cli("verify", "--samples", "a.npz", "model.onnx", "new/out.onnx")[0] == 0


def test_without_verification_no_session_is_made_and_the_verdict_says_so(cli, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    status, out, _ = cli("optimize", "model.onnx", "-o", "out.onnx", "--no-verify", "--report", "r.json")
    assert (status, out.splitlines()[0]) == (0, "UNVERIFIED: no model was run")
    assert [strict_json("r.json")[key] for key in ("verdict", "method", "samples", "error")] == [
        "unverified",
        None,
        None,
        None,
    ]


def test_a_failure_exits_1_with_a_strict_report_and_no_model(cli):
    save(parse("(float[N] x) => (float[N] y) { s = Mul(x, x) y = Div(s, x) }"), "square.onnx")
    np.savez("big", x=np.float32([300]))
    line = (
        "optimize",
        "square.onnx",
        "-o",
        "out.onnx",
        "--samples",
        "big.npz",
        "--allow-op",
        "mul",
        "--report",
        "r.json",
    )
    status, out, _ = cli(*line)
    assert (status, os.path.exists("out.onnx"), "nothing written" in out) == (1, False, True)  # noqa: PTH110
    report = strict_json("r.json")
    assert (report["verdict"], report["error"], report["error_reason"]) == ("failed", None, "infinite")
    assert cli(*line, "--keep-failed")[0] == 1
    assert runs_in(onnx.load("out.onnx"), "Mul") == ["float16"]


def test_a_flag_beats_the_file_which_beats_the_default(cli, tmp_path):
    (tmp_path / "c.toml").write_text('tolerance = 0.5\nop_block_list = ["Tanh"]\nfp16 = false')
    cli("optimize", "model.onnx", "-o", "out.onnx", "--config", tmp_path / "c.toml", "--fp16", "--report", "r.json")
    report = strict_json("r.json")
    assert (report["tolerance"], report["fp16_flop_share"], report["kept_fp32"][0]["op"]) == (0.5, 1, "Tanh")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.onnx", "-o", "out.onnx"], "No such file"),
        (["model.onnx", "-o", "model.onnx", "--force"], "source files"),
        (["model.onnx", "-o", "a.npz", "--samples", "a.npz", "--force"], "source files"),
        (["model.onnx", "-o", "."], "is a folder"),
        (["model.onnx", "-o", "a.npz/out.onnx"], "Cannot write"),
        (["model.onnx", "-o", "out.json", "--report", "out.json"], "also an input or the output"),
        (["model.onnx", "-o", "out.onnx", "--report", "model.onnx"], ".json, .html, .md or .xml"),
        (["model.onnx", "-o", "out.onnx", "--level", "7"], "0, 1 or 2"),
        (["model.onnx", "-o", "out.onnx", "--shape", "N"], "NAME=N"),
        (["model.onnx", "-o", "out.onnx", "--config", "absent.toml"], "absent.toml"),
        (["hf://owner/model.onnx", "-o", "out.onnx"], "hf://OWNER/REPO[@REVISION]/PATH.onnx"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_changes_nothing(cli, tmp_path, arguments, cause):
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    status, out, errors = cli("optimize", *arguments)
    assert (status, out, messages(errors).count("\n"), cause in errors) == (2, "", 1, True)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


def test_names_from_the_model_stay_text_and_the_summary_fits_a_screen(cli):
    outputs = [f"y{n}" for n in range(60)]
    model = parse(
        f"(float[4] x) => ({', '.join(f'float[4] {y}' for y in outputs)}) {{ {' '.join(f'{y} = Atan(x)' for y in outputs)} }}"
    )
    model.graph.output[0].name = model.graph.node[0].output[0] = "\x1b[2J[bold]\nPASSED"
    save(model, "many.onnx")
    np.savez("x", x=normal(4))
    _, out, _ = cli("optimize", "many.onnx", "-o", "out.onnx", "--samples", "x.npz")
    assert "\\x1b[2J[bold]\\nPASSED" in out
    assert "\x1b" not in out
    assert len(out.splitlines()) <= 24


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal():
    reader, terminal = os.openpty()
    line = [sys.executable, "-m", "onnx_fp16", "optimize", "model.onnx", "-o", "out.onnx"]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(terminal)
        # The slower the run, the more often the line is redrawn, so read all of it while it comes.
        shown = b""
        with contextlib.suppress(OSError):  # Linux raises where other systems give the end of the file.
            while chunk := os.read(reader, 1 << 16):
                shown += chunk
        summary = process.stdout.read()
    os.close(reader)
    assert process.returncode == 0
    assert b"report" in shown  # The last stage is drawn once more as the display closes.
    assert b"\x1b" not in summary


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "onnx_fp16", "--help"]
    imported = {
        row.split("|")[-1].strip() for row in subprocess.run(line, capture_output=True, text=True).stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & {"onnx", "onnxruntime", "torch", "numpy"}


def test_doctor_explains_two_runtimes_installed_over_each_other(cli, monkeypatch):
    monkeypatch.setattr(providers, "installed_runtimes", lambda: dict.fromkeys(providers.DISTRIBUTIONS, "1.26.0"))
    status, out, _ = cli("doctor")
    assert (status, "pip uninstall -y onnxruntime onnxruntime-gpu" in out, "Verification" in out) == (0, True, True)


@pytest.mark.parametrize(("tolerance", "status", "verdict"), [("1e-2", 0, "passed"), ("1e-9", 1, "failed")])
def test_a_closed_pipe_costs_neither_the_report_nor_the_status(tolerance, status, verdict):
    reader, writer = os.pipe()
    os.close(reader)
    line = f"-m onnx_fp16 optimize model.onnx -o o.onnx --samples a.npz --no-repair --tolerance {tolerance} --report r.json"
    result = subprocess.run([sys.executable, *line.split()], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, messages(result.stderr)) == (status, "")
    assert strict_json("r.json")["verdict"] == verdict
