"""Time `optimize` against an earlier commit of onnx-fp16, in one run, and write the result into the docs."""

from __future__ import annotations

import argparse
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

from benchmarks import corpus, page
from benchmarks.measure import Command, measure, warm


def row(folder: Path, earlier: Path, options: argparse.Namespace) -> list[list[str]]:
    warm(folder / "model.onnx")
    rows, seconds = [], []
    tolerance = dict(options.tolerance).get(folder.name)
    flags = ("--tolerance", tolerance) if tolerance else ()
    for label, code in ((options.against, earlier), ("now", page.ROOT)):
        with tempfile.TemporaryDirectory(dir=options.work) as temporary:
            converted = Path(temporary, "model.onnx").absolute()
            command: Command = [
                "env",
                f"PYTHONPATH={code.absolute()}",
                "PYTHONSAFEPATH=1",
                *corpus.converting(folder, converted, *flags),
            ]
            cost = measure(command, options.work / f"{folder.name}.{label}.log", options.time_limit)
            report = {"problem": cost.problem} if cost.problem else corpus.judged(folder, converted, *flags)
        seconds.append(cost.seconds)
        timing = [page.seconds_text(cost.seconds), f"{seconds[0] / cost.seconds:.1f}×"]
        rows.append([folder.name, tolerance or "default", label, *timing, *corpus.figures(report)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repair", description=__doc__)
    parser.add_argument("--against", default="a433f89", metavar="COMMIT", help="default: %(default)s, which is 0.1.0")
    parser.add_argument(
        "--tolerance",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "TOLERANCE"),
        help="a tighter tolerance for one model, so that it needs repair; may be repeated",
    )
    corpus.add_options(parser)
    page.add_options(parser, limit=900)
    options = corpus.parse(parser)
    rows: list[list[str]] = []
    with tempfile.TemporaryDirectory(dir=options.work) as earlier:
        archive = subprocess.check_output(["git", "archive", options.against, "onnx_fp16"], cwd=page.ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(earlier, filter="data")
        for name in options.models:
            rows += row(corpus.model_folder(name, options), Path(earlier), options)
            print(*rows[-2:], sep="\n", flush=True)
    header = (
        "model",
        "tolerance",
        "commit",
        "time",
        "speed-up",
        "error on unseen samples",
        "weights in fp16",
        "matrix work in fp16",
    )
    page.write_section(options.page, "repair", [f"Measured on {page.machine()}.", page.table(header, rows)])


if __name__ == "__main__":
    main()
