"""The converters that are compared, and the environment in which the other ones run."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import ONNX_FP16, Command

_HERE = Path(__file__).parent
_PEER_PACKAGES = ("nvidia-modelopt", "onnxconverter-common", "onnxruntime-gpu", "onnxruntime", "onnx")

AUTOCAST_MOST_BYTES = 500e6
"""It keeps every activation of every sample, which for larger models and for audio exhausts memory."""


@dataclass(frozen=True)
class Tool:
    label: str
    flags: tuple[str, ...] | None = None
    """Those of `onnx-fp16 optimize`. Without any, it is a function of peers.py."""

    @property
    def is_ours(self) -> bool:
        return self.flags is not None


TOOLS = {
    "verified": Tool("onnx-fp16", ("--provider", "simulated")),
    "unverified": Tool("onnx-fp16 --no-verify --level 0", ("--no-verify", "--level", "0")),
    "onnxruntime": Tool("onnxruntime.transformers"),
    "onnxconverter": Tool("onnxconverter-common"),
    "onnxconverter_auto": Tool("onnxconverter-common, auto"),
    "autocast": Tool("ModelOpt AutoCast"),
}


def command(tool: str, peers: Path, model: Path, samples: Path, target: Path) -> Command:
    flags = TOOLS[tool].flags
    if flags is None:
        return [peers_python(peers), "-P", _HERE / "peers.py", tool, model, samples, target]
    given = () if "--no-verify" in flags else ("--samples", samples)
    return [*ONNX_FP16, "optimize", model, "-o", target, "--force", *flags, *given]


def peers_python(environment: Path) -> Path:
    """The environment's interpreter. If there is no such environment, it is made first."""
    python = environment / "bin" / "python"
    if not environment.exists():
        try:
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            subprocess.run([python, "-m", "pip", "install", "-r", _HERE / "requirements-peers.txt"], check=True)
        except BaseException:
            shutil.rmtree(environment, ignore_errors=True)  # The next run would take it for complete.
            raise
    return python


def peer_versions(environment: Path) -> str:
    listing = subprocess.check_output([peers_python(environment), "-m", "pip", "list", "--format=json"])
    found = {package["name"].replace("_", "-"): package["version"] for package in json.loads(listing)}
    return ", ".join(f"{name} {found[name]}" for name in _PEER_PACKAGES if name in found)
