"""Count the GPU calls of one inference on onnxruntime's CUDA provider, and write the counts into the docs.

It needs no GPU: the provider runs on the stand-in libraries of the tests, which count what it asks of them.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx

from benchmarks import corpus, page
from onnx_fp16.graph.io import PAST
from onnx_fp16.targets import CUDA
from tests.stand_ins.build import build
from tests.stand_ins.placement import calls_of_one_run, cost_of_new_lengths

_COMPUTE_CAPABILITY = "90"
_STEPS = 8


def longer(feed: dict[str, np.ndarray], more: int) -> dict[str, np.ndarray]:
    """A step of one token, with so many more in the cache."""
    step = {name: value[:, -1:] if name in ("input_ids", "position_ids") else value for name, value in feed.items()}
    total = feed["input_ids"].shape[1] + more
    for name, value in feed.items():
        if name.startswith(PAST) and "encoder" not in name:
            step[name] = np.zeros((*value.shape[:2], value.shape[2] + total, value.shape[3]), value.dtype)
    if "attention_mask" in feed:
        step["attention_mask"] = np.pad(feed["attention_mask"], ((0, 0), (0, more + 1)), constant_values=1)
    return step


def count(model: Path, folder: Path, libraries: Path) -> int:
    """In a process of its own, since libraries are looked for where the environment said at its start."""
    with np.load(min(folder.glob("eval_*.npz"))) as stored:
        feed = dict(stored)
    settings = {"LD_LIBRARY_PATH": str(libraries.absolute()), "STAND_IN_SM": _COMPUTE_CAPABILITY}
    with patch.dict(os.environ, settings), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        if not any(name.startswith(PAST) for name in feed):
            return pool.submit(calls_of_one_run, str(model), feed).result()
        serving = CUDA.serving(onnx.load(model, load_external_data=False), "")
        steps = [longer(feed, more) for more in range(1 + _STEPS)]
        return pool.submit(
            cost_of_new_lengths, str(model), steps, _COMPUTE_CAPABILITY, serving.provider_options
        ).result()[0]


def row(folder: Path, libraries: Path, work: Path) -> list[str]:
    counts = [count(folder / "model.onnx", folder, libraries)]
    for level in ("1", "2"):
        with tempfile.TemporaryDirectory(dir=work) as temporary:
            converted = Path(temporary, "model.onnx")
            command = corpus.converting(folder, converted, "--level", level, "--half-io", "past*")
            subprocess.run(command, capture_output=True, check=True)
            counts.append(count(converted, folder, libraries))
    return [folder.name, *(f"{calls:,}" for calls in counts)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    corpus.add_options(parser)
    page.add_options(parser)
    options = corpus.parse(parser)
    libraries, rows = build(options.work / "stand_ins"), []
    for name in options.models:
        rows.append(row(corpus.model_folder(name, options), libraries, options.work))
        print(*rows[-1], sep=" | ", flush=True)
    header = ("model", "calls in fp32", "calls at level 1", "calls at level 2")
    page.write_section(options.page, "calls", [page.table(header, rows)])


if __name__ == "__main__":
    main()
