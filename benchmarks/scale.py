"""Measure onnx-fp16 on a huge tensor, on many large ones, on checkpoints and on long graphs, for the docs."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import page
from benchmarks.measure import ONNX_FP16, Command, Cost, measure
from benchmarks.page import memory_text, quoted, seconds_text

MODES = {
    "level0": ("--no-verify", "--level", "0"),
    "level1": ("--no-verify",),
    "verified": (),
}
_LONGER = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--only", choices=list(SECTIONS), help="default: all")
    parser.add_argument("--matrices", type=int, default=256, help="of 16 MiB each; half as many are measured too")
    parser.add_argument("--table-gb", type=float, default=6, help="its size; the run needs 2.5 times that of disk")
    parser.add_argument("--nodes", type=int, default=10_000, help="in the short chain; the long one has ten times more")
    parser.add_argument(
        "--chain-modes", nargs="+", choices=MODES, default=["level0", "level1"], help="default: unverified"
    )
    parser.add_argument("--verified-nodes", type=int, default=1000, help="as --nodes, for the verified conversion")
    parser.add_argument("--llamas", nargs="+", choices=("0.5B", "1.1B", "7B"), default=["0.5B", "1.1B"])
    page.add_options(parser, limit=3600)
    return parser.parse_args()


def convert(kind: str, amount: int, modes: list[str], options: argparse.Namespace) -> dict[str, Cost]:
    costs = {}
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        model = _built(kind, amount, folder)
        for mode in modes:
            flags: Command = MODES[mode] or ("--provider", "simulated", "--samples", model.with_suffix(".npz"))
            with tempfile.TemporaryDirectory(dir=folder) as output:
                target = Path(output, "converted.onnx")
                command: Command = [*ONNX_FP16, "optimize", model, "-o", target, "--force", *flags]
                cost = costs[mode] = measure(command, options.work / f"{kind}.{amount}.{mode}.log", options.time_limit)
            print(kind, amount, mode, _time(cost), memory_text(cost.peak_bytes), sep=" | ", flush=True)
    return costs


def table_section(options: argparse.Namespace) -> Iterator[str]:
    costs = convert("table", int(options.table_gb * 1e9), ["level0", "verified"], options)
    rows = [(_command(mode), _time(cost), memory_text(cost.peak_bytes)) for mode, cost in costs.items()]
    yield f"A table of {options.table_gb:g} GB, measured on {page.machine()}."
    yield page.table(("command", "time", "peak memory"), rows)


def chain_section(options: argparse.Namespace) -> Iterator[str]:
    sizes = (options.nodes, options.nodes * _LONGER)
    short, long = (convert("chain", size, options.chain_modes, options) for size in sizes)
    rows = []
    for mode in options.chain_modes:
        ratio = None if short[mode].problem or long[mode].problem else long[mode].seconds / short[mode].seconds
        rows.append((_command(mode), _time(short[mode]), _time(long[mode]), f"{ratio:.1f}×" if ratio else ""))
    yield f"Measured on {page.machine()}."
    yield page.table(("command", *(f"{size:,} nodes" for size in sizes), "ratio"), rows)


def dense_section(options: argparse.Namespace) -> Iterator[str]:
    rows = []
    for matrices in (options.matrices // 2, options.matrices):
        cost = convert("dense", matrices, ["verified"], options)["verified"]
        rows.append((f"{matrices}, or {matrices / 64:g} GiB", _time(cost), memory_text(cost.largest_process)))
    yield f"Measured on {page.machine()}."
    yield page.table(("matrices", "time", "largest process"), rows)


def verified_chain_section(options: argparse.Namespace) -> Iterator[str]:
    rows, own = [], []
    for nodes in (options.verified_nodes, options.verified_nodes * _LONGER):
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            model = _built("chain", nodes, folder)
            timer: Command = [sys.executable, "-m", "benchmarks.own_time", model, model.with_suffix(".npz")]
            whole, loading = map(float, subprocess.check_output(timer, cwd=page.ROOT).split())
        own.append(whole - loading)
        rows.append((f"{nodes:,}", *map(seconds_text, (whole, loading, own[-1]))))
    ratio = own[1] / own[0]
    yield f"Measured on {page.machine()}."
    yield page.table(("nodes", "whole conversion", "onnxruntime loading models", "all the rest"), rows)
    yield f"The rest grows {ratio:.1f}×."


def checkpoint_section(options: argparse.Namespace) -> Iterator[str]:
    rows = []
    for size in options.llamas:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            source, out = (Path(folder, name).absolute() for name in ("source", "out"))
            subprocess.run([sys.executable, "-m", "benchmarks.llama", size, source], cwd=page.ROOT, check=True)
            command: Command = [*ONNX_FP16, "optimize", source, "-o", out, "--provider", "simulated"]
            cost = measure(command, options.work / f"llama.{size}.log", options.time_limit)
        rows.append((size, _time(cost), memory_text(cost.largest_process)))
        print(*rows[-1], sep=" | ", flush=True)
    yield f"Measured on {page.machine()}."
    yield page.table(("parameters", "time", "largest process"), rows)


def _built(kind: str, amount: int, folder: str) -> Path:
    model = Path(folder, "model.onnx").absolute()
    subprocess.run(
        [sys.executable, "-m", "benchmarks.large_models", kind, str(amount), model], cwd=page.ROOT, check=True
    )
    return model


def _command(mode: str) -> str:
    return f"`{' '.join(['optimize', *MODES[mode]])}`"


def _time(cost: Cost) -> str:
    return quoted(cost.problem) if cost.problem else seconds_text(cost.seconds)


SECTIONS = {
    "table": table_section,
    "dense": dense_section,
    "checkpoint": checkpoint_section,
    "chain": chain_section,
    "verified-chain": verified_chain_section,
}


def main() -> None:
    options = parse_arguments()
    options.work.mkdir(parents=True, exist_ok=True)
    for name, section in SECTIONS.items():
        if options.only in (None, name):
            page.write_section(options.page, name, list(section(options)))


if __name__ == "__main__":
    main()
