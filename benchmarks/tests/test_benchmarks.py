import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil

from benchmarks import measure, page, plot, tables
from benchmarks.measure import Cost
from benchmarks.results import Quality, Results, Row

HOLD = "import os, sys, subprocess, time; held = b'x' * 200_000_000"


def test_memory_is_summed_over_the_process_tree(tmp_path, monkeypatch):
    """The child holds its memory until the watch has seen that much, however long that takes."""
    seen = tmp_path / "seen"

    def signal_when_seen(watch, name, value):
        object.__setattr__(watch, name, value)
        if name == "peak" and value > 400e6:
            seen.touch()

    monkeypatch.setattr(measure, "_MOST_RUNS", 1)
    monkeypatch.setattr(measure._Watch, "__setattr__", signal_when_seen)
    parent = f"{HOLD}; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    child = f"{HOLD}\nwhile not os.path.exists({str(seen)!r}): time.sleep(0.05)"
    cost = measure.measure([sys.executable, "-c", parent, child], tmp_path / "log", 300)
    assert cost.problem is None
    assert cost.peak_bytes > 400e6


def test_the_time_limit_ends_children_too(tmp_path, monkeypatch):
    """The clock jumps past the limit as soon as the child has started."""
    log = tmp_path / "log"
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: 2.0 if log.read_text() else 0.0))
    cost = measure.measure(["sh", "-c", "sleep 600 & echo $!; wait"], log, 1)
    assert cost.problem == "stopped after 1 s"
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(log.read_text()))
        for _ in range(3000):
            if child.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.1)
        assert child.status() == psutil.STATUS_ZOMBIE


def test_a_failure_gives_its_last_line(tmp_path):
    cost = measure.measure([sys.executable, "-c", "raise ValueError('no luck')"], tmp_path / "log", 300)
    assert cost.problem == "ValueError: no luck"


def test_losses_survive_saving_and_count_only_passing_rivals(tmp_path):
    def row(tool, seconds, megabytes, error, passed=True):
        return Row("m", tool, "", Cost(seconds, megabytes * 10**6), Quality(passed, error, 1.0, 1.0, 2))

    rows = [row("verified", 4, 600, 2e-3), row("unverified", 1, 80, 2e-3), row("autocast", 40, 1000, 1e-3)]
    Results("a machine", [*rows, row("onnxruntime", 3, 500, None, passed=False)]).save(tmp_path / "saved.json")
    text = "\n".join(tables.paragraphs(Results.load(tmp_path / "saved.json"), "plot.svg"))
    assert text.endswith("|---|\n| m | error | 2.0e-03 | 1.0e-03 | ModelOpt AutoCast |")
    plot.draw(Results.load(tmp_path / "saved.json"), tmp_path / "plot.svg")
    assert "AutoCast" in (tmp_path / "plot.svg").read_text("utf-8")


def test_only_the_section_between_the_markers_is_replaced(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("before\n<!-- a:start -->\nold\n<!-- a:end -->\nafter\n")
    page.write_section(path, "a", ["new"])
    assert path.read_text() == "before\n<!-- a:start -->\n\nnew\n\n<!-- a:end -->\nafter\n"
