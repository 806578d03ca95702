"""Compare onnx-fp16 with other converters on pretrained models, and write the result into the docs."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import corpus, page, tables, tools
from benchmarks.measure import Cost, measure, warm
from benchmarks.results import Quality, Results, Row

_LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    corpus.add_options(parser)
    parser.add_argument("--tools", nargs="+", default=list(tools.TOOLS), choices=tools.TOOLS, help="default: all")
    parser.add_argument("--resume", action="store_true", help="keep the saved rows, and measure only the others")
    page.add_options(parser, limit=120)
    return corpus.parse(parser)


def try_tool(tool: str, folder: Path, options: argparse.Namespace) -> Row:
    model = folder / "model.onnx"
    if tool == "autocast" and not _suits_autocast(folder):
        return Row(folder.name, tool, "not run", cause="it is run only on text and image models under 500 MB")
    with tempfile.TemporaryDirectory(dir=options.work) as temporary:
        samples, converted = Path(temporary, "samples"), Path(temporary, "converted.onnx")
        samples.mkdir()
        for file in folder.glob("calib_*.npz"):
            shutil.copy(file, samples)
        warm(model)
        command = tools.command(tool, options.peers, model, samples, converted)
        cost = measure(command, options.work / f"{folder.name}.{tool}.log", options.time_limit)
        if cost.problem:
            return Row(folder.name, tool, "no model", cost, cause=cost.problem)
        return judge(tool, folder, converted, cost)


def _suits_autocast(folder: Path) -> bool:
    """Audio has no shape of its own, so text and images are what is recognised."""
    with np.load(min(folder.glob("calib_*.npz"))) as feed:
        is_text_or_image = "input_ids" in feed or any(value.ndim == 4 for value in feed.values())
    return is_text_or_image and (folder / "model.onnx").stat().st_size < tools.AUTOCAST_MOST_BYTES


def judge(tool: str, folder: Path, converted: Path, cost: Cost) -> Row:
    """On samples that no tool has seen."""
    report = corpus.judged(folder, converted)
    if "problem" in report:
        return Row(folder.name, tool, "not judged", cost, cause=report["problem"])
    if not report["outputs"]:
        if refusal := _refusal(converted):
            return Row(folder.name, tool, "does not load", cost, cause=refusal)
        return Row(folder.name, tool, "loads, fails", cost, cause=report["failures"][0])
    figures = (report[key] for key in ("error", "fp16_weight_share", "fp16_flop_share", "casts_added"))
    quality = Quality(report["verdict"] == "passed", *figures)
    return Row(folder.name, tool, "passes" if quality.passed else "loads, fails", cost, quality)


def _refusal(model: Path) -> str | None:
    """Whether another tool's model loads is for onnxruntime to say, not for the checks of onnx-fp16."""
    finished = subprocess.run([sys.executable, "-c", _LOAD, model], capture_output=True, text=True, check=False)
    return (corpus.last_line(finished.stderr) or "it crashes") if finished.returncode else None


def main() -> None:
    options = parse_arguments()
    saved, plot = options.work / "compare.json", options.page.with_suffix(".svg")
    setting = page.machine()
    if not all(tools.TOOLS[tool].is_ours for tool in options.tools):
        setting += f". The other tools ran with {tools.peer_versions(options.peers)}"
    if options.corpus:
        setting += ". Models and samples came from ready folders (`--corpus`)"
    results = Results.load(saved) if options.resume and saved.exists() else Results(setting)
    results.setting = max(results.setting, setting, key=len)  # The one that names the other tools, if any ran.
    for folder in [corpus.model_folder(name, options) for name in options.models]:
        for tool in options.tools:
            if not results.find(folder.name, tool):
                results.rows.append(try_tool(tool, folder, options))
                results.save(saved)
                print(folder.name, *tables.cells(results.rows[-1]), sep=" | ", flush=True)
    from benchmarks.plot import draw  # Only now: a process starts with the peak memory of its parent.

    draw(results, plot)
    page.write_section(options.page, "compare", tables.paragraphs(results, plot.name))


if __name__ == "__main__":
    main()
