"""Check onnx-fp16 against an NVIDIA GPU, and write one Markdown report.

It runs the tests that need a GPU, compares the simulation's verdicts with the hardware's, and times fp32 against fp16.
It exits with 1 if a test fails, or if a file passes in simulation and fails on the GPU.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks import page
from onnx_fp16 import OptimizationConfig, Report, VerificationError, optimize, verify
from onnx_fp16.pipeline.benchmark import benchmark_models
from onnx_fp16.report.text import figure_text
from onnx_fp16.runtime.gpu import nvidia_gpu
from onnx_fp16.runtime.providers import check_health
from onnx_fp16.storage import hub
from tests.cuda.traps import TRAPS

MODELS = (
    "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
    "google/flan-t5-small",
    "microsoft/resnet-50",
    "distilbert/distilgpt2",
)
_SIMULATED = {"provider": "simulated", "keep_failed": True}


@dataclass
class Findings:
    verdicts: list[list[str]] = field(default_factory=list)
    times: list[list[str]] = field(default_factory=list)
    false_passes: int = 0

    def compare(self, name: str, how: str, source: Path, converted: Path, samples: Any) -> None:
        simulated, real = (_report(source, converted, provider, samples) for provider in ("simulated", "cuda"))
        self.false_passes += (simulated.verdict, real.verdict) == ("passed", "failed")
        cells = [f"{report.verdict}, {figure_text(report.error)}" for report in (simulated, real)]
        self.verdicts.append([name, how, *cells, page.met_text(simulated.verdict == real.verdict)])
        print(*self.verdicts[-1], sep=" | ", flush=True)

    def try_trap(self, name: str, folder: Path) -> None:
        model, feed = TRAPS[name]
        onnx.save(model, source := folder / "fp32.onnx")
        careless = {"verify": False, "node_allow_list": ["*"], "optimization_level": 0}
        for how, settings in (("all in fp16", careless), ("converted", {})):
            self.compare(name, how, source, _converted(source, folder / "fp16.onnx", settings, [feed]), [feed])

    def try_model(self, name: str, source: Path, folder: Path) -> None:
        files = [source]
        for level in (1, 2):
            files.append(_converted(source, folder / f"level{level}.onnx", {"optimization_level": level}, None))
            self.compare(name, f"level {level}", source, files[-1], None)
        timed = benchmark_models(list(map(str, files)), OptimizationConfig(), None, "cuda")
        medians = np.array([latency.median for latency in timed.latencies])
        cells = [f"{1000 * median:.2f} ms, {medians[0] / median:.2f}×" for median in medians]
        self.times.append([name, page.quoted(timed.samples), *cells])


def _converted(source: Path, target: Path, settings: dict[str, Any], samples: Any) -> Path:
    with suppress(VerificationError):  # The file is kept, and its verdict is in the table.
        optimize(source, target, OptimizationConfig(**_SIMULATED, **settings), samples=samples, force=True)
    return target


def _report(source: Path, converted: Path, provider: str, samples: Any) -> Report:
    try:
        return verify(source, converted, OptimizationConfig(provider=provider), samples=samples)
    except VerificationError as error:
        return error.report


def fetched(models: list[str], work: Path) -> Iterator[tuple[str, Path]]:
    """Each fp32 graph of each model. What is in the work folder from an earlier run needs no network."""
    for name in models:
        if Path(name).is_file():
            yield Path(name).name, Path(name)
            continue
        folder, plain = (
            work / "fp32" / re.sub(r"\W+", "_", name),
            OptimizationConfig(fp16=False, verify=False, optimization_level=0),
        )
        if not any(folder.rglob("[!.]*.onnx")):
            optimize(name, folder / "model.onnx" if name.startswith(hub.PREFIX) else folder, plain, force=True)
        yield from ((f"{name}, {graph.stem}", graph) for graph in sorted(folder.rglob("*.onnx")))


def write_report(path: Path, tests: str, findings: Findings) -> None:
    paragraphs = [
        f"# onnx-fp16 on {nvidia_gpu() or 'a CUDA device'}",
        f"Measured on {page.machine()}.",
        "## Tests",
        page.quoted(tests),
        "## The simulation against the hardware",
        f"Files that pass in simulation and fail on the GPU: {findings.false_passes}.",
        page.table(("model", "file", "simulated", "on the GPU", "same verdict"), findings.verdicts),
        "## The median time of one run, and the speed-up",
        page.table(("model", "sample", "fp32", "fp16 at level 1", "fp16 at level 2"), findings.times),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(paragraphs) + "\n", "utf-8")


def run_tests() -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "--quiet", "-m", "gpu", "tests/cuda", "tests/runtime/test_runners.py"]
    finished = subprocess.run(command, cwd=page.ROOT, capture_output=True, text=True, check=False)
    print(finished.stdout, flush=True)
    return finished.returncode == 0, finished.stdout.strip().rpartition("\n")[2]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(MODELS), help="ids, hf:// addresses or files")
    parser.add_argument("--report", type=Path, default=page.ROOT / "build/gpu-report.md")
    parser.add_argument("--work", type=Path, default=page.ROOT / "build/gpu", help="keeps the fp32 models")
    parser.add_argument("--fetch-only", action="store_true", help="fetch the models, which needs no GPU, and stop")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if not options.fetch_only and (problem := check_health("cuda").problem):
        print(f"This needs an NVIDIA GPU, and CUDA does not work here: {problem}", file=sys.stderr)
        return 1
    graphs = list(fetched(options.models, options.work))
    if options.fetch_only:
        return 0
    (tests_pass, tests), findings = run_tests(), Findings()
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name in TRAPS:
                findings.try_trap(name, Path(folder))
            for name, graph in graphs:
                findings.try_model(name, graph, Path(folder))
    finally:
        write_report(options.report, tests, findings)
        print(f"The report is in {options.report}.")
    return int(not tests_pass or bool(findings.false_passes))


if __name__ == "__main__":
    sys.exit(main())
