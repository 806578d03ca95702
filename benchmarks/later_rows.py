"""Convert real models on four batches, count their misses on many later rows, and write the result into the docs."""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from pathlib import Path

from benchmarks import corpus, page
from onnx_fp16.report.text import share_text

_HEADER = ("model", "rows that miss", "worst row, in tolerances", "weights in fp16", "matrix work in fp16")


def row(folder: Path, work: Path) -> list[str]:
    with tempfile.TemporaryDirectory(dir=work) as temporary:
        converted = Path(temporary, "model.onnx")
        finished = subprocess.run(corpus.converting(folder, converted), capture_output=True, text=True, check=False)
        report = corpus.judged(folder, converted, pattern="fresh_*.npz")
    if not report.get("unseen"):
        problem = finished.stdout.partition("\n")[0] if finished.returncode == 1 else report.get("problem", "")
        return [folder.name, page.quoted(problem), "", "", ""]
    return [
        folder.name,
        "{misses} of {rows}".format(**report["unseen"]),
        f"{report['worst_rows'][0]['score']:.2f}",
        share_text(report["fp16_weight_share"]),
        share_text(report["fp16_flop_share"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.later_rows", description=__doc__)
    corpus.add_options(parser)
    page.add_options(parser)
    options = corpus.parse(parser)
    rows = []
    for name in options.models:
        rows.append(row(corpus.model_folder(name, options), options.work))
        print(*rows[-1], sep=" | ", flush=True)
    page.write_section(options.page, "later-rows", [page.table(_HEADER, rows)])


if __name__ == "__main__":
    main()
