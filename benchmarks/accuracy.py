"""Convert real models for each target, judge them on unseen samples, and write the result into the docs."""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from pathlib import Path

from benchmarks import corpus, page

SETTINGS = {
    "cuda": (),
    "tensorrt": ("--target", "tensorrt"),
    "bfloat16": ("--target", "tensorrt", "--half-type", "bfloat16", "--opset", "22"),
    "webgpu": ("--target", "webgpu", "--provider", "webgpu"),
}
_ONLY_FOR_CONVERTING = ("--half-type", "--opset")


def row(folder: Path, flags: tuple[str, ...], work: Path) -> list[str]:
    with tempfile.TemporaryDirectory(dir=work) as temporary:
        converted = Path(temporary, "model.onnx")
        finished = subprocess.run(
            corpus.converting(folder, converted, *flags), capture_output=True, text=True, check=False
        )
        if not converted.exists():
            return [
                folder.name,
                page.quoted(finished.stdout.partition("\n")[0] or corpus.last_line(finished.stderr)),
                "",
                "",
                "",
            ]
        pairs = zip(flags[::2], flags[1::2], strict=True)
        report = corpus.judged(
            folder, converted, *(word for pair in pairs if pair[0] not in _ONLY_FOR_CONVERTING for word in pair)
        )
    size = f"{report['bytes_after'] / report['bytes_before'] * 100:.0f} %" if "bytes_after" in report else ""
    return [folder.name, *corpus.figures(report), size]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("setting", choices=SETTINGS)
    corpus.add_options(parser)
    page.add_options(parser)
    options = corpus.parse(parser)
    rows = []
    for name in options.models:
        rows.append(row(corpus.model_folder(name, options), SETTINGS[options.setting], options.work))
        print(*rows[-1], sep=" | ", flush=True)
    header = ("model", "error on unseen samples", "weights in 16 bits", "matrix work in 16 bits", "size")
    page.write_section(options.page, f"accuracy-{options.setting}", [page.table(header, rows)])


if __name__ == "__main__":
    main()
