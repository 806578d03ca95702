"""Runs that between them fill every part of the JSON reports.

To record a new release, run `python -m tests.released.reports tests/released/VERSION` on it.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.kit import command, matrix, normal, parse, save

COMMANDS = {
    "optimize": "optimize model.onnx -o half.onnx --samples feed.npz --config trace.toml --report",
    "verify-failed": "verify model.onnx half.onnx --samples feed.npz --tolerance 1e-9 --provider simulated --report",
    "optimize-folder": "optimize folder -o out --samples feed.npz --provider simulated --report",
    "evaluate": "evaluate model.onnx --data data.npz --provider simulated --report",
}


def write_reports(folder):
    """Write `NAME.json` into the folder for each run. The runs' own files go into the working directory."""
    text = """(float[N,48] x) => (float[N,48] logits) {
        [loud] h = MatMul(x, w) [shrink] s = Div(h, big) [pool] m = ReduceMean<axes=[1]>(s) logits = Sub(s, m) }"""
    model = parse(text, w=matrix() * 3e4, big=3e4)
    Path("folder").mkdir()
    save(model, "model.onnx")
    save(model, "folder/model.onnx")
    np.savez("feed.npz", x=normal(8, 48))
    np.savez("data.npz", x=normal(8, 48), labels=np.arange(8))
    Path("trace.toml").write_text('trace = true\nprovider = "simulated"\n')
    for name, line in COMMANDS.items():
        command(*line.split(), folder / f"{name}.json")
    (folder / "inspect.json").write_text(command("inspect", "half.onnx", "--json").stdout)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve() / "reports"
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        write_reports(destination)
