"""No command writes over a file that it reads, or over a file of another kind that it was not told to replace."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize
from tests.evaluation.models import text_folder
from tests.kit import dense, save

UNCHECKED = OptimizationConfig(verify=False)

# For each command line: the files that it reads, and the flags by which it writes, each with its kind of file.
REPORTS = [("--report", suffix) for suffix in (".json", ".html", ".md", ".xml")]
OF_OPTIMIZE = [("-o", ".onnx"), ("--save-plan", ".json"), *REPORTS]
OF_EVALUATE = [("--report", ".json"), ("--predictions", ".csv")]
SOURCE = ["model.onnx", "weights.json"]
COMMANDS = {
    "optimize model.onnx -o out.onnx --samples samples --config config.json": (
        [*SOURCE, "samples/0.npz", "config.json"],
        OF_OPTIMIZE,
    ),
    "optimize model.onnx -o out.onnx --plan plan.json": (["plan.json"], [("-o", ".onnx"), *REPORTS]),
    "optimize folder -o out --samples samples": (
        ["folder/model.onnx", "folder/config.json", "samples/0.npz"],
        OF_OPTIMIZE[1:],
    ),
    "verify model.onnx half.onnx --samples samples --config config.json": (
        [*SOURCE, "half.onnx", "half.onnx_data", "samples/0.npz", "config.json"],
        REPORTS,
    ),
    "verify half.onnx": (["half.onnx", "half.onnx_data"], REPORTS),
    "verify folder converted": (["folder/model.onnx", "converted/onnx/model_fp16.onnx"], REPORTS),
    "evaluate half.onnx --reference model.onnx --data samples --config config.json --metric own.py:one": (
        [*SOURCE, "half.onnx", "half.onnx_data", "samples/0.npz", "config.json", "own.py"],
        OF_EVALUATE,
    ),
    "evaluate text/onnx/model.onnx --data texts.csv": (
        ["texts.csv", "text/tokenizer.json", "text/tokenizer_config.json", "text/config.json"],
        OF_EVALUATE,
    ),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root, (model, feed) = tmp_path_factory.mktemp("originals"), dense()
    for name in ("samples", "folder"):
        (root / name).mkdir()
    np.savez(root / "samples/0.npz", **feed)
    save(model, root / "folder/model.onnx")
    (root / "folder/config.json").write_text("{}")
    (root / "config.json").write_text('{"provider": "simulated"}')
    (root / "own.py").write_text("def one(outputs, labels):\n    return 1.0\n")
    (root / "texts.csv").write_text("text\ngood film\n")
    source = save(model, root / "model.onnx", save_as_external_data=True, location="weights.json")
    optimize(source, root / "half.onnx", OptimizationConfig(external_data=True, save_plan=root / "plan.json"))
    optimize(root / "folder", root / "converted", UNCHECKED)
    return root


@pytest.fixture
def workplace(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "work"))


def contents(folder="."):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["directly", "symbolic link", "hard link"])
@pytest.mark.parametrize("line", COMMANDS)
def test_no_file_that_a_command_reads_can_be_any_of_its_outputs(cli, line, link, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    if "text/" in line:
        text_folder(Path("text"))
    reads, writes = COMMANDS[line]
    for read in reads:
        for flag, suffix in writes:
            output = Path(f"link{suffix}" if link else read)
            if link:
                link(Path(read).resolve(), output)
            before = contents()

            status, _, errors = cli(*line.split(), flag, output, "--force")

            causes = ["never changed"] if link or output.suffix == suffix else ["never changed", " takes a ", ".jsonl"]
            assert (status, any(cause in errors for cause in causes)) == (2, True), (read, flag, errors)
            assert contents() == before, (read, flag)
            if link:
                output.unlink()


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("read", ["folder/model.onnx", "folder/config.json", "samples/0.npz"])
@pytest.mark.parametrize("written", ["out/onnx/model_fp16.onnx", "out/config.json"])
def test_no_file_of_an_output_folder_can_be_one_that_is_read(cli, read, written, link):
    Path(written).parent.mkdir(parents=True)
    Path(read).rename(written)
    link(Path(written).resolve(), read)
    before = contents()
    status, _, errors = cli("optimize", "folder", "-o", "out", "--samples", "samples", "--force")
    assert (status, "never changed" in errors, contents()) == (2, True, before)


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize(("flag", "suffix"), OF_OPTIMIZE[1:])
def test_a_plan_or_a_report_replaces_its_own_kind_and_needs_force_for_any_other(cli, flag, suffix):
    path = Path(f"notes{suffix}")
    path.write_text('{"mine": true}')

    status, _, errors = cli("optimize", "model.onnx", "-o", "first.onnx", flag, path)
    assert (status, "--force" in errors, path.read_text()) == (2, True, '{"mine": true}')
    assert not Path("first.onnx").exists()

    assert cli("optimize", "model.onnx", "-o", "second.onnx", flag, path, "--force")[0] == 0
    assert cli("optimize", "model.onnx", "-o", "third.onnx", flag, path)[0] == 0
    assert "mine" not in path.read_text()


@pytest.mark.usefixtures("workplace")
def test_two_outputs_cannot_share_a_file(cli):
    status, _, errors = cli("optimize", "model.onnx", "-o", "out.onnx", "--save-plan", "a.json", "--report", "a.json")
    assert (status, "--save-plan" in errors and "--report" in errors, Path("a.json").exists()) == (2, True, False)


@pytest.mark.usefixtures("workplace")
def test_a_file_in_the_place_of_a_subfolder_stops_the_run_before_anything_is_replaced():
    Path("out").mkdir()
    Path("out/onnx").write_text("a note")
    Path("out/config.json").write_text("old")
    before = contents("out")
    with pytest.raises(InputError, match="is not a folder"):
        optimize("folder", "out", UNCHECKED, force=True)
    assert contents("out") == before


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("renames", range(4))
@pytest.mark.parametrize(("error", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, InputError)])
def test_a_folder_whose_publishing_is_interrupted_is_as_it_was(monkeypatch, renames, error, seen):
    Path("converted/config.json").write_text(json.dumps({"old": True}))
    before, calls, replace = contents("converted"), iter(range(100)), Path.replace

    def failing_once(path, target):
        is_published = ".partial" not in str(path) or ".partial" not in str(target)
        if is_published and next(calls) == renames:
            raise error
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing_once)
    with pytest.raises(seen):
        optimize("folder", "converted", UNCHECKED, force=True)
    assert contents("converted") == before


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
@pytest.mark.usefixtures("workplace")
def test_a_folder_whose_publishing_is_killed_says_so_and_is_refused_until_it_is_written_again(cli):
    script = """
import os, pathlib, signal
from onnx_fp16 import OptimizationConfig, optimize
replace = pathlib.Path.replace
def killed(path, target):
    if str(target).endswith("converted/onnx/model_fp16.onnx"):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)
pathlib.Path.replace = killed
optimize("folder", "converted", OptimizationConfig(verify=False), force=True)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert "onnx/model_fp16.onnx" in Path("converted/INCOMPLETE-onnx-fp16.txt").read_text()
    status, _, errors = cli("inspect", "converted")
    assert (status, "INCOMPLETE" in errors) == (2, True)

    optimize("folder", "converted", UNCHECKED, force=True)
    assert cli("inspect", "converted")[0] == 0
