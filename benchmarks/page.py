"""Writes figures into the page, between the markers of a section."""

from __future__ import annotations

import argparse
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


def add_options(parser: argparse.ArgumentParser, limit: float | None = None) -> None:
    """Those that all commands have. Only one that measures time has a `limit` on it."""
    parser.add_argument("--page", type=Path, default=ROOT / "docs/benchmarks.md", help="the page to write into")
    parser.add_argument("--work", type=Path, default=ROOT / "build/benchmarks", help="for logs, results and models")
    if limit:
        parser.add_argument("--time-limit", type=float, default=limit, help="seconds a process (default: %(default)s)")


def write_section(page: Path, name: str, paragraphs: Iterable[str]) -> None:
    """A page without the section's markers gets them at its end."""
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    text = page.read_text("utf-8") if page.exists() else ""
    before, _, rest = text.partition(start)
    after = rest.partition(end)[2] or "\n"
    page.write_text(before + "\n\n".join([start, *filter(None, paragraphs), end]) + after, "utf-8")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def quoted(message: str) -> str:
    """A tool's error as short inline code, without the folders of this machine."""
    message = re.sub(r"^[\w.]+: (?=\[)|\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:", "", message)
    message = re.sub(r"(?<![\w(])/\S*/|[`|]", "", message).strip()
    return f"`{message[:140]}{'...' * (len(message) > 140)}`"


def seconds_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"


def memory_text(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"


def met_text(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = named[1] if named else platform.machine()
    return (
        f"{os.cpu_count()} cores ({processor}), {psutil.virtual_memory().total / 2**30:.0f} GiB of memory, "
        f"{platform.system()}, Python {platform.python_version()}, onnx-fp16 {version('onnx-fp16')}"
    )
