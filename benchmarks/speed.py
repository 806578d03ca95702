"""Time a verified conversion beside an unverified export, and each further row beside a plain run, for the docs."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpus, page, tools
from benchmarks.measure import ONNX_FP16, Command, measure, warm
from benchmarks.page import seconds_text

_IDS = ("sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct")
_FEW_ROWS, _MANY_ROWS = 32, 96

_PLAIN_RUN = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for path in sys.argv[2:]:
    session.run(None, dict(numpy.load(path)))
"""


def ids_section(options: argparse.Namespace) -> Iterator[str]:
    optimum, rows = tools.peers_python(options.peers).with_name("optimum-cli"), []
    for model in options.ids:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            ours = _seconds([*ONNX_FP16, "optimize", model, "-o", Path(folder, "ours"), "--force"], options)
            theirs = _seconds([optimum, "export", "onnx", "--dtype", "fp16", "-m", model, Path(folder, "its")], options)
        rows.append((model, *_beside(ours, theirs)))
        print(*rows[-1], sep=" | ", flush=True)
    yield f"Measured on {page.machine()}."
    yield page.table(("model", "onnx-fp16", "optimum", "ratio"), rows)


def rows_section(options: argparse.Namespace) -> Iterator[str]:
    rows = []
    for name in options.models:
        folder = corpus.model_folder(name, options)
        model, samples = folder / "model.onnx", [folder / f"fresh_{at}.npz" for at in range(_MANY_ROWS)]
        warm(model)
        with tempfile.TemporaryDirectory(dir=options.work) as temporary:
            output: Command = ["-o", Path(temporary, "model.onnx"), "--force", "--keep-failed"]
            ours = _added([*ONNX_FP16, "optimize", model, *output, "--samples"], samples, options)
        rows.append((name, *_beside(ours, _added([sys.executable, "-c", _PLAIN_RUN, model], samples, options))))
        print(*rows[-1], sep=" | ", flush=True)
    yield f"Measured on {page.machine()}."
    yield page.table(("model", "added to `optimize`", "added to a plain run", "ratio"), rows)


def _added(command: Command, samples: list[Path], options: argparse.Namespace) -> float:
    return _seconds([*command, *samples], options) - _seconds([*command, *samples[:_FEW_ROWS]], options)


def _seconds(command: Command, options: argparse.Namespace) -> float:
    """The least of several times, since other work on the machine only ever adds to one."""
    costs = [measure(command, options.work / "speed.log", options.time_limit) for _ in range(options.repeats)]
    if problem := next((cost.problem for cost in costs if cost.problem), None):
        sys.exit(f"{command[0]} gave no result: {problem}")
    return min(cost.seconds for cost in costs)


def _beside(ours: float, theirs: float) -> tuple[str, str, str]:
    return seconds_text(ours), seconds_text(theirs), f"{ours / theirs:.1f}×"


SECTIONS = {"from-an-id": ids_section, "further-rows": rows_section}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--ids", nargs="+", default=_IDS, help="of models that are in Hugging Face's cache")
    parser.add_argument("--repeats", type=int, default=1, help="of each command, of which the quickest counts")
    corpus.add_options(parser)
    page.add_options(parser, limit=900)
    options = corpus.parse(parser)
    page.write_section(options.page, options.section, list(SECTIONS[options.section](options)))


if __name__ == "__main__":
    main()
