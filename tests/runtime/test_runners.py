"""`--runner`, the example runners, and the engine that runs on a GPU."""

import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize
from onnx_fp16.runtime import engine
from onnx_fp16.testing import assert_outputs_close
from tests.kit import dense, matrix, normal, parse, runs_in, save

EXAMPLES = Path(__file__).parents[2] / "examples" / "runners"
RUNNER = """
import sys, pathlib, numpy as np, onnx, onnxruntime
*_, model, feeds, outputs = map(pathlib.Path, sys.argv)
with open({calls!r}, "a") as log:
    print(*sorted(file.name for file in model.parent.iterdir()), file=log)
graph = onnx.shape_inference.infer_shapes(onnx.load(model)).graph
half = [value.name for value in graph.value_info if value.type.tensor_type.elem_type == 10]
in_half = [node.op_type for node in graph.node if node.output[0] in half]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
for file in feeds.iterdir():
    y, name = session.run(None, dict(np.load(file)))[0], "y"
    {fault}
    np.savez(outputs / file.name, **{{name: y}})
"""


@pytest.fixture
def runner(tmp_path):
    """Makes the command of a runner that has this fault."""

    def make(fault="pass"):
        script = tmp_path / "my runner.py"
        script.write_text(RUNNER.format(calls=str(tmp_path / "calls"), fault=fault))
        return shlex.join([sys.executable, str(script)])

    return make


@pytest.fixture
def optimize_with(cli, tmp_path):
    model, feed = dense()
    np.savez(tmp_path / "0.npz", **feed)
    flags = ["-o", tmp_path / "out.onnx", "--samples", tmp_path / "0.npz", "--report", tmp_path / "r.json"]
    return lambda *more: cli("optimize", save(model, tmp_path / "m.onnx"), *flags, *more)


def test_a_runner_gives_the_verdict_in_one_call(optimize_with, runner, tmp_path):
    status, summary, _ = optimize_with("--runner", runner(), "--external-data")
    assert (status, json.loads((tmp_path / "r.json").read_text())["method"]) == (0, "runner")
    assert summary.startswith("PASSED on your runner")
    assert (tmp_path / "calls").read_text() == "out.onnx out.onnx_data\n"


def test_wrong_outputs_fail_after_a_few_safer_plans(optimize_with, runner, tmp_path):
    status, summary, _ = optimize_with("--runner", runner("y = y * 1.2"))
    assert (status, "so the runner disagrees" in summary, (tmp_path / "out.onnx").exists()) == (1, True, False)
    assert 2 <= len((tmp_path / "calls").read_text().splitlines()) <= 4


@pytest.mark.parametrize("fault", ["y = y * 1.2", "sys.exit(65)"])
def test_a_safer_plan_avoids_a_kernel_that_is_wrong_there(convert, runner, fault):
    converted, report = convert(*dense(), runner=runner(f"if 'Tanh' in in_half: {fault}"))
    assert (runs_in(converted, "Tanh"), report.fp16_flop_share, report.method) == (["float"], 1, "runner")
    assert "this is a safer plan" in report.notes[-1]


def test_rows_that_chose_the_safer_plan_are_not_unseen(convert, runner):
    feeds = [{"x": normal(1, 48, seed=seed)} for seed in range(16)]
    misses = [
        convert(
            dense()[0], feeds, probes=False, runner=runner(f"if 'Tanh' in in_half and file.stem == '{at}': y = -y")
        )[1].unseen
        for at in range(3)
    ]
    assert None in misses


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise OSError('the phone is off')", "the phone is off"),
        ("continue", "wrote no 0.npz"),
        ("name = 'other'", "wrote no output 'y'"),
        ("y = np.array([{}])", "pickled"),
    ],
)
def test_the_runners_own_fault_is_no_verdict(optimize_with, runner, fault, message):
    status, _, errors = optimize_with("--runner", runner(fault))
    assert (status, message in errors) == (2, True)


@pytest.mark.parametrize(
    ("command", "message"), [("no-such-program", "no program"), ("'open", "split"), (" ", "no program")]
)
def test_a_command_that_cannot_start_is_refused(convert, command, message):
    with pytest.raises(InputError, match=message):
        convert(*dense(), runner=command)


def test_a_config_file_cannot_name_a_runner_by_itself(optimize_with, runner, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"runner": runner()}))
    status, _, errors = optimize_with("--config", tmp_path / "c.json")
    assert (status, "--runner" in errors, (tmp_path / "calls").exists()) == (2, True, False)
    assert optimize_with("--config", tmp_path / "c.json", "--runner", runner())[0] == 0


def test_a_runner_that_computes_in_fp32_cannot_pass_an_overflow(convert, runner):
    model = parse("(float[N,8] x) => (float[N,8] y) { s = Pow(x, two) y = Sqrt(s) }", two=2.0)
    blind, _ = convert(model, verify=False, node_allow_list=["*"])
    with pytest.raises(AssertionError, match="The simulation must pass too"):
        assert_outputs_close(model, blind, {"x": normal(4, 8) * 400}, config=OptimizationConfig(runner=runner()))


def test_the_example_for_onnxruntime(convert):
    command = shlex.join([sys.executable, str(EXAMPLES / "on_onnxruntime.py")])
    assert convert(*dense(), runner=command)[1].method == "runner"
    with pytest.raises(InputError, match="has no OtherExecutionProvider"):
        convert(*dense(), runner=f"{command} --provider OtherExecutionProvider")


def test_the_example_over_ssh(tmp_path, monkeypatch):
    ssh = tmp_path / "ssh"
    ssh.write_text(f'#!/bin/sh\necho "$2" > {tmp_path}/host\nexec sh -c "$3"\n')
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    command = shlex.join([sys.executable, str(EXAMPLES / "over_ssh.py"), "box", "--python", sys.executable])
    model, feed = dense()
    report = optimize(
        model, tmp_path / "a b.onnx", OptimizationConfig(runner=command, external_data=True), samples=feed
    )
    assert (report.method, (tmp_path / "host").read_text()) == ("runner", "box\n")


@pytest.fixture
def engine_on_fake_gpu(monkeypatch, runner, tmp_path):
    """The program that builds and runs an engine is replaced by a runner with this fault."""

    def install(fault="pass"):
        monkeypatch.setattr(engine, "_BUILDER", Path(shlex.split(runner(fault))[1]))
        monkeypatch.setattr(engine, "builder_version", lambda: "1.7")
        monkeypatch.setattr(engine, "nvidia_gpu", lambda: "RTX")
        monkeypatch.setattr(engine, "_first_that_builds", lambda model, profiles, scratch: profiles[0])

    return install


def test_on_a_gpu_the_engine_has_the_last_word(convert, engine_on_fake_gpu):
    engine_on_fake_gpu("if 'Tanh' in in_half: y = -y")
    converted, report = convert(*dense(), target="tensorrt", provider="auto")
    assert (report.method, runs_in(converted, "Tanh")) == ("tensorrt", ["float"])
    assert convert(*dense(), target="tensorrt", provider="simulated")[1].method == "simulated"


@pytest.mark.parametrize(("fault", "cause"), [("y = y + 1", "wrong values"), ("sys.exit('no driver')", "no driver")])
def test_a_gpu_that_fails_its_health_check_is_not_used(convert, engine_on_fake_gpu, fault, cause):
    engine_on_fake_gpu(fault)
    _, report = convert(*dense(), target="tensorrt", provider="auto")
    assert (report.method, cause in report.warnings[0]) == ("simulated", True)


@pytest.mark.gpu
@pytest.mark.skipif(not (engine.builder_version() and engine.nvidia_gpu()), reason="needs a GPU and the tensorrt extra")
def test_a_real_engine_agrees_with_the_simulation(convert):
    _, report = convert(*dense(), target="tensorrt", provider="auto")
    assert (report.method, report.warnings) == ("tensorrt", [])
    assert not any("disagrees" in note for note in report.notes)


def test_without_repair_no_safer_plan_is_tried(optimize_with, runner, tmp_path):
    status, _, _ = optimize_with("--no-repair", "--runner", runner("if 'Tanh' in in_half: y = -y"))
    assert (status, len((tmp_path / "calls").read_text().splitlines())) == (1, 1)


def test_a_runner_gets_the_references_random_numbers(convert, runner):
    text = "(float[N,48] x) => (float[N,48] y) { noise = RandomNormalLike(x) h = Add(x, noise) y = MatMul(h, w) }"
    converted, report = convert(parse(text, w=matrix()), [{"x": normal(rows, 48)} for rows in (2, 3)], runner=runner())
    assert (report.method, report.fp16_flop_share, len(runs_in(converted, "RandomNormalLike"))) == ("runner", 1, 1)


def test_a_runner_takes_only_tensors(convert, runner):
    source = parse("(float[N,48] x) => (seq(float[N,48]) y) { h = MatMul(x, w) y = SequenceConstruct(h) }", w=matrix())
    with pytest.raises(InputError, match="the output 'y' is none"):
        convert(source, dense()[1], runner=runner())
