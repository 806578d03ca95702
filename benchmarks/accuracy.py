"""Convert real models for each target, judge them on unseen samples, and write the result into the docs."""

from __future__ import annotations

import argparse
import filecmp
import subprocess
import tempfile
from pathlib import Path

from benchmarks import corpus, page
from benchmarks.measure import ONNX_FP16, Command

SETTINGS = {
    "cuda": (),
    "tensorrt": ("--target", "tensorrt"),
    "bfloat16": ("--target", "tensorrt", "--half-type", "bfloat16", "--opset", "22"),
    "webgpu": ("--target", "webgpu", "--provider", "webgpu"),
}
_ONLY_FOR_CONVERTING = ("--half-type", "--opset")
_HEADER = ("model", "error on unseen samples", "weights in 16 bits", "matrix work in 16 bits", "size")


def row(folder: Path, flags: tuple[str, ...], work: Path) -> list[str]:
    with tempfile.TemporaryDirectory(dir=work) as temporary:
        converted, plan = Path(temporary, "model.onnx"), Path(temporary, "plan.json")
        command = corpus.converting(folder, converted, *flags, "--save-plan", plan)
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if not converted.exists():
            problem = finished.stdout.partition("\n")[0] or corpus.last_line(finished.stderr)
            return [folder.name, page.quoted(problem), *[""] * (len(_HEADER) - 2)]
        pairs = zip(flags[::2], flags[1::2], strict=True)
        report = corpus.judged(
            folder, converted, *(word for pair in pairs if pair[0] not in _ONLY_FOR_CONVERTING for word in pair)
        )
        if not plan_repeats(folder / "model.onnx", plan, converted):
            raise SystemExit(f"The saved plan of {folder.name} gives other bytes than its conversion did.")
    size = f"{report['bytes_after'] / report['bytes_before'] * 100:.0f} %" if "bytes_after" in report else ""
    return [folder.name, *corpus.figures(report), size]


def plan_repeats(source: Path, plan: Path, converted: Path) -> bool:
    """Whether the plan alone, with no samples and no verification, gives the same bytes."""
    again = converted.parent / "again" / converted.name
    again.parent.mkdir()
    command: Command = [*ONNX_FP16, "optimize", source, "-o", again, "--plan", plan, "--no-verify"]
    subprocess.run(command, capture_output=True, check=False)
    written = list(again.parent.iterdir())
    return bool(written) and all(filecmp.cmp(path, converted.parent / path.name, shallow=False) for path in written)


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
    page.write_section(options.page, f"accuracy-{options.setting}", [page.table(_HEADER, rows)])


if __name__ == "__main__":
    main()
