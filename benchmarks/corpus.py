"""What the benchmarks on real models share: finding a model's folder, converting it, and judging the result."""

from __future__ import annotations

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

from benchmarks import models, page, tools
from benchmarks.measure import ONNX_FP16, Command
from onnx_fp16.report.text import figure_text, share_text


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", default=list(models.MODELS), metavar="NAME", help="default: %(default)s")
    parser.add_argument(
        "--corpus", type=Path, help="ready folders, each NAME/ with model.onnx, calib_*.npz and eval_*.npz"
    )
    parser.add_argument(
        "--peers", type=Path, default=page.ROOT / ".venv-peers", help="the other tools' environment; made if missing"
    )


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    for name in options.models:
        if options.corpus:
            for pattern in ("model.onnx", "calib_*.npz", "eval_*.npz"):
                if not any((options.corpus / name).glob(pattern)):
                    parser.error(f"{options.corpus / name} holds no {pattern}")
        elif name not in models.MODELS:
            parser.error(f"{name} needs --corpus; these can be built: {', '.join(models.MODELS)}")
    options.work.mkdir(parents=True, exist_ok=True)
    return options


def model_folder(name: str, options: argparse.Namespace) -> Path:
    folder = (options.corpus or options.work / "models") / name
    if not folder.exists():
        subprocess.run([tools.peers_python(options.peers), "-P", models.__file__, name, folder], check=True)
    return folder.absolute()


def converting(folder: Path, target: Path, *flags: str | Path) -> Command:
    """The command that converts the model on its calibration samples, in simulation unless the flags say otherwise."""
    samples = sorted(folder.glob("calib_*.npz"))
    provider = () if "--provider" in flags else ("--provider", "simulated")
    return [
        *ONNX_FP16,
        "optimize",
        folder / "model.onnx",
        "-o",
        target,
        "--force",
        *provider,
        *flags,
        "--samples",
        *samples,
    ]


def judged(folder: Path, converted: Path, *flags: str, pattern: str = "eval_*.npz") -> dict[str, Any]:
    """The report of `verify` on the samples that no conversion has seen. Without one, why there is none."""
    path = converted.with_suffix(".json")
    path.unlink(missing_ok=True)
    provider = () if "--provider" in flags else ("--provider", "simulated")
    options: Command = [*provider, *flags, "--report", path, "--samples", *sorted(folder.glob(pattern))]
    command: Command = [*ONNX_FP16, "verify", folder / "model.onnx", converted, *options]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    return json.loads(path.read_text()) if path.exists() else {"problem": last_line(finished.stderr)}


def figures(report: dict[str, Any]) -> list[str]:
    """The verdict with the error, and the two shares."""
    if "problem" in report:
        return [page.quoted(report["problem"]), "", ""]
    error = figure_text(report["error"]) + ("" if report["verdict"] == "passed" else ", **fails**")
    return [error, share_text(report["fp16_weight_share"]), share_text(report["fp16_flop_share"])]


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
