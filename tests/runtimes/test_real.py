"""Real half precision in a browser and on ARM64. `make test-runtimes` installs those, and runs every case."""

import json
import os
import shlex
import subprocess

import numpy as np
import pytest

from onnx_fp16.graph.operators import COMPARISONS, MOVES, QUANTISERS, SIZES, ops
from onnx_fp16.targets import arm64, common, target_for, webgpu
from tests.kit import dense, save
from tests.runtimes import commands, sweep
from tests.runtimes.operators import CASES
from tests.targets.traps import TRAPS

ALL_CASES = bool(os.environ.get("ONNX_FP16_ALL_CASES"))
A_SHARE = ["Erf", "MatMul, large bias", "Conv, one axis", "GlobalAveragePool"]
RUNTIMES = list(commands.TARGETS) if ALL_CASES else ["firefox", "arm64"]
needs_runtimes = pytest.mark.skipif(not commands.is_installed(), reason="needs tests/runtimes/setup")

# These choose among their inputs, or are not about floats.
EXACT = MOVES | SIZES | COMPARISONS | QUANTISERS | ops(
    """ArgMax ArgMin TopK Cast BitCast ConstantOfShape DynamicSlice IsInf IsNaN MemcpyFromHost MemcpyToHost Optional
    OptionalGetElement OptionalHasElement RandomNormalLike SequenceAt SequenceConstruct SplitToSequence TensorScatter
    ms.GatherBlockQuantized"""
)  # fmt: skip


@pytest.mark.parametrize("module", [webgpu, arm64])
def test_every_kernel_is_swept_or_never_trusted(module):
    target = target_for(module.__name__.rpartition(".")[2], "float16")
    swept = {case.partition(",")[0] for case in CASES}
    assert set(common._read(module._TABLE)) - swept - EXACT - set(target.unstable) == set()


@needs_runtimes
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_no_operator_is_worse_than_its_simulation(runtime):
    results = list(sweep.sweep(runtime, CASES if ALL_CASES else A_SHARE))
    assert [each for each in results if not each.is_foreseen] == []
    assert max(each.real for each in results) > 0.1  # So the runtime did compute in fp16.


@needs_runtimes
@pytest.mark.parametrize("trap", TRAPS if ALL_CASES else ["long_layers"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_first_plan_that_passes_in_simulation_passes_there(convert, runtime, trap):
    settings = {"target": commands.TARGETS[runtime], "runner": commands.runner(runtime), "external_data": True}
    _, report = convert(*TRAPS[trap](), probes=False, **settings)
    assert (report.verdict, report.method) == ("passed", "runner")
    assert not any("disagrees" in note for note in report.notes)


if ALL_CASES:

    @needs_runtimes
    @pytest.mark.parametrize(("target", "method"), [("arm64", "arm64"), ("cuda", "simulated")])
    def test_on_an_arm64_machine(tmp_path, cli, target, method):
        """Its own provider checks its own target, and the simulation of another gives what it gives here."""
        model, feed = TRAPS["pooled_image"]() if target == "cuda" else dense()
        np.savez(tmp_path / "0.npz", **feed)
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, commands.ARM_PYTHON))} "$@"\n')
        python.chmod(0o755)
        # That Python runs the package from this checkout, and lacks only the record of its installation.
        (record := tmp_path / "onnx_fp16-0.dist-info").mkdir()
        (record / "METADATA").write_text("Name: onnx-fp16\nVersion: 0\n")
        start = f"import sys; sys.executable = {str(python)!r}; sys.path.append({str(tmp_path)!r}); "
        start += "from onnx_fp16 import *; path, samples, target = sys.argv[1:]; "
        start += "print(optimize(path, path + '.out.onnx', OptimizationConfig(target=target, probes=False), samples=samples).to_json())"
        arguments = [save(model, tmp_path / "m.onnx"), tmp_path / "0.npz", target]
        ended = subprocess.run(
            [python, "-c", start, *arguments], capture_output=True, text=True, cwd=commands.HERE.parents[1]
        )
        assert ended.returncode == 0, ended.stderr
        there = json.loads(ended.stdout)
        cli(
            "verify",
            arguments[0],
            f"{arguments[0]}.out.onnx",
            "--samples",
            arguments[1],
            "--target",
            target,
            "--report",
            tmp_path / "r.json",
        )
        here = json.loads((tmp_path / "r.json").read_text())
        assert (there["verdict"], there["method"], there["fp16_flop_share"]) == ("passed", method, 1)
        assert there["error"] == pytest.approx(here["error"], rel=0.3)
