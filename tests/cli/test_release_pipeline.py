"""What a team that publishes models from CI needs: folders everywhere, reports, provenance and gates."""

import hashlib
import json
import shutil
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from onnx_fp16 import progress
from onnx_fp16.cli.progress import showing_progress
from onnx_fp16.testing import assert_no_fp32_weights, assert_outputs_close
from tests.evaluation.models import text_folder
from tests.kit import dense, matrix, nodes, parse, save

HOSTILE = "<b>a|b</b> [x](http://x) `\x1b[31m"
CONVERT = ("optimize", "model.onnx", "-o", "out.onnx", "--samples", "feed.npz")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feed = dense()
    save(model, "model.onnx")
    np.savez("feed.npz", **feed)


def two_outputs():
    text = "(float[N,48] x) => (float[N,48] y, float[N,48] z) { y = MatMul(x, w)  z = MatMul(y, v) }"
    return parse(text, w=matrix(), v=matrix(seed=2))


def test_every_command_takes_the_folder_that_optimize_wrote(cli):
    text_folder(Path("source"))
    Path("queries.txt").write_text("good film\n\ndull\nbad bad film\n", encoding="utf-8-sig")
    assert cli("optimize", "source", "-o", "out")[0] == 0

    status, summary, _ = cli("verify", "source", "out", "--samples", "queries.txt")
    assert (status, "given sample" in summary) == (0, True)
    assert cli("inspect", "out", "--assert-no-fp32-weights")[0] == 0
    assert cli("inspect", "source", "--assert-no-fp32-weights")[0] == 1
    assert_no_fp32_weights("out")
    assert assert_outputs_close("source", "out", "queries.txt").verdict == "passed"

    (graph,) = Path("out").rglob("*.onnx")
    damaged = onnx.load(graph)
    for tensor in damaged.graph.initializer:
        if len(tensor.dims) == 2:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 2, tensor.name))
    onnx.save(damaged, graph)
    assert cli("verify", "source", "out", "--samples", "queries.txt")[0] == 1
    shutil.rmtree(graph.parent)
    assert cli("verify", "source", "out")[0] == 2


def test_names_stay_text_in_markdown_and_junit_has_a_case_for_each_output(cli):
    model = two_outputs()
    model.graph.node[1].output[0] = model.graph.output[1].name = HOSTILE
    save(model, "model.onnx")
    Path("strict.json").write_text(json.dumps({"output_tolerances": {"y": 1e-9}, "repair": False}))

    status, *_ = cli(*CONVERT, "--config", "strict.json", "--report", "a.md", "--report", "a.XML", "--report", "a.json")

    assert (status, json.loads(Path("a.json").read_text())["verdict"]) == (1, "failed")
    cases = ElementTree.parse("a.XML").findall(".//testcase")
    assert {case.get("name"): case.find("failure") is not None for case in cases} == {
        "y": True,
        HOSTILE.replace("\x1b", "\\x1b"): False,
    }
    page = Path("a.md").read_text()
    assert not any(markup in page for markup in ("<b>", "a|b", "[x](", "\x1b", "http://"))
    assert "| y | " in page and "| failed |" in page


def test_the_json_report_says_what_was_checked(cli):
    assert cli(*CONVERT, "--tolerance", "0.02", "--report", "a.json")[0] == 0
    report = json.loads(Path("a.json").read_text())
    for role, name in (("source", "model.onnx"), ("output", "out.onnx"), ("samples", "feed.npz")):
        assert list(report["sha256"][role].values()) == [hashlib.sha256(Path(name).read_bytes()).hexdigest()]
    assert (report["config"]["tolerance"], report["versions"]["onnx"]) == (0.02, onnx.__version__)


@pytest.mark.parametrize(("share", "status"), [("0.9", 1), ("0.5", 0)])
def test_a_run_that_passes_only_in_fp32_fails_the_least_share(cli, share, status):
    found, summary, _ = cli(*CONVERT, "--block-node", "first", "--min-fp16-share", share)
    assert (found, Path("out.onnx").exists()) == (status, not status)
    assert summary.startswith("FAILED" if status else "PASSED")
    assert "\nNext: " in summary


def test_outputs_that_nobody_reads_are_dropped_with_their_weights(convert):
    converted, report = convert(two_outputs(), keep_outputs=["y"])
    assert list(report.outputs) == [value.name for value in converted.graph.output] == ["y"]
    assert len(nodes(converted, "MatMul")) == len(converted.graph.initializer) == 1


def test_a_log_gets_a_plain_line_for_each_stage(cli):
    lines = cli(*CONVERT)[2].splitlines()
    assert {"optimise", "convert", "verify"} <= {line.partition("s] ")[2] for line in lines}
    assert all(line.isprintable() for line in lines)


def test_a_long_stage_prints_again(capsys, monkeypatch):
    monkeypatch.setattr("onnx_fp16.cli.progress.HEARTBEAT", 0.05)
    seen, end = "", time.monotonic() + 60
    with showing_progress():
        progress.advance("export")
        while seen.count("export") < 3 and time.monotonic() < end:
            time.sleep(0.05)
            seen += capsys.readouterr().err
    assert seen.count("export") >= 3
