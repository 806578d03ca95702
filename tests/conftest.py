import itertools
import sys

import onnx
import pytest

from onnx_fp16 import OptimizationConfig, optimize
from onnx_fp16.cli import main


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
