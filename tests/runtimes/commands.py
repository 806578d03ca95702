"""The runners for the runtimes that `tests/runtimes/setup` installs."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

HERE = Path(__file__).parent
RUNNERS = HERE.parents[1] / "examples" / "runners"
HOME = HERE.parents[1] / "build" / "runtimes"
TARGETS = {"dawn": "webgpu", "dawn-jsep": "webgpu", "firefox": "webgpu", "firefox-jsep": "webgpu", "arm64": "arm64"}
ARM_PYTHON = [
    *("env", f"PYTHONPATH={HOME / 'arm64/site'}", "ORT_DISABLE_TELEMETRY=1"),
    *("qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", HOME / "arm64", HOME / "arm64/usr/bin/python3.11"),
]


def is_installed():
    return (HOME / "complete").exists()


def runner(runtime):
    if runtime == "arm64":
        return shlex.join(map(str, [*ARM_PYTHON, RUNNERS / "on_onnxruntime.py"]))
    host, _, jsep = runtime.partition("-")
    browser = [HERE / "firefox"] if host == "firefox" else ["node", HERE / "dawn.mjs", HOME]
    vulkan = [f"VK_ICD_FILENAMES={HOME}/mesa/share/vulkan/icd.d/lvp_icd.x86_64.json", f"LD_LIBRARY_PATH={HOME}/vulkan"]
    words = [sys.executable, RUNNERS / "in_browser.py", "--library", HOME / "node_modules/onnxruntime-web/dist"]
    words += ["--browser", shlex.join(map(str, ["env", *vulkan, *browser])), *["--jsep"] * bool(jsep)]
    return shlex.join(map(str, words))


def run(runtime, model, feeds):
    """The outputs for each feed. Raises RuntimeError if the model does not run there."""
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, each) for each in ("model", "feeds", "outputs")]
        for folder in folders:
            folder.mkdir()
        onnx.save(model, folders[0] / "model.onnx")
        for number, feed in enumerate(feeds):
            np.savez(folders[1] / f"{number}.npz", **feed)
        command = [*shlex.split(runner(runtime)), folders[0] / "model.onnx", *folders[1:]]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=3600)
        if ended.returncode:
            raise RuntimeError(" ".join(ended.stderr.split())[-400:])
        return [dict(np.load(folders[2] / f"{number}.npz")) for number in range(len(feeds))]
