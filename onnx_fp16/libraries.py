"""Optional libraries such as torch and transformers: finding them, and calling them without noise or tracebacks."""

from __future__ import annotations

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from io import StringIO

from onnx_fp16.errors import InputError, OnnxFp16Error

EXPORTING = ("torch", "onnxscript", "onnx_ir")
INSTALL = 'In a clone of onnx-fp16, run: pip install ".[export]"'

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def is_installed(*modules: str) -> bool:
    return all(find_spec(module) is not None for module in modules)


def require(purpose: str, *modules: str, extra: str = "export") -> None:
    """Raise an error with the install command, unless all `modules` can be imported."""
    missing = [module for module in modules if not is_installed(module)]
    if missing:
        install = INSTALL.replace("export", extra)
        raise InputError(f"{purpose} needs the {extra} extra ({', '.join(missing)} not found). {install}")
    if "transformers" in modules:
        import_torchvision()


@cache
def import_torchvision() -> None:
    """Import torchvision even if it was built for another torch, as PyPI's is beside a torch for the CPU.

    Its compiled operators then fail to load, and its import stops where it describes two of them. timm and all of
    transformers' models import it, though none that we export calls those operators. Declaring them is enough.
    """
    if not is_installed("torch", "torchvision"):
        return
    import torch

    with explained("torchvision, which timm and transformers use, could not be imported"), quietly():
        try:
            import_module("torchvision")
        except RuntimeError:
            for name in [name for name in sys.modules if name.startswith("torchvision.")]:
                del sys.modules[name]
            for operator in ("nms", "qnms"):
                torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
            import_module("torchvision")


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turn whatever a library raises within the block into `failure` and the root cause.

    These libraries raise every kind of exception for a bad file or an unsupported model.
    """
    try:
        yield
    except (OnnxFp16Error, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{failure}: {_cause(error)}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Hide logs, warnings, progress bars, and the partial graph that torch prints when a trace fails."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous)


def _cause(error: BaseException) -> str:
    if "trust_remote_code" in str(error):
        return "it comes with Python code of its own. Read that code, then pass --trust-remote-code to run it."
    while error.__cause__ is not None and type(error).__module__.startswith("torch"):
        error = error.__cause__
    first_paragraph = _COLOURS.sub("", str(error)).strip().split("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(first_paragraph.split())[:400]}"
