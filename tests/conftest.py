import gc
import itertools
import sys

import onnx
import pytest

from onnx_fp16 import OptimizationConfig, optimize
from onnx_fp16.cli import main

gc.set_threshold(100_000)  # As the command does. With torch loaded, each full collection takes long.


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="Fail a test that lacks its set-up, unless that is a GPU or TensorRT."
    )
    parser.addoption("--not-passed", action="store_true", help="Leave out the tests that passed in the last run.")


def fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"With --no-skips this may not skip. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or item.get_closest_marker("tensorrt")
    return report if may_skip else fail_if_skipped(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A whole module skips when it is imported."""
    return fail_if_skipped((yield), collector.config)


def pytest_terminal_summary(terminalreporter, config):
    if cache := getattr(config, "cache", None):
        cache.set("onnx_fp16/passed", [report.nodeid for report in terminalreporter.stats.get("passed", ())])


def pytest_collection_modifyitems(config, items):
    if config.getoption("--not-passed"):
        passed = set(config.cache.get("onnx_fp16/passed", ()))
        items[:] = [item for item in items if item.nodeid not in passed]


@pytest.fixture
def convert(tmp_path):
    """Converts a model with these settings, in simulation, and returns the result and the report."""
    numbers = itertools.count()

    def run(model, samples=None, **settings):
        path = tmp_path / f"converted_{next(numbers)}.onnx"
        report = optimize(model, path, OptimizationConfig(**{"provider": "simulated", **settings}), samples=samples)
        return onnx.load(path), report

    return run


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["onnx-fp16", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run
