"""The optional dependencies, and what to say when one is missing."""

from __future__ import annotations

from importlib.util import find_spec

from onnx_fp16.errors import InputError

EXPORTING = ("torch", "onnxscript", "onnx_ir")
INSTALL = 'In a clone of onnx-fp16, run: pip install ".[export]"'


def is_installed(*modules: str) -> bool:
    return all(find_spec(module) is not None for module in modules)


def require(purpose: str, *modules: str) -> None:
    """Raise the install command unless all `modules` can be imported."""
    if missing := [module for module in modules if not is_installed(module)]:
        raise InputError(f"{purpose} needs the export extra ({', '.join(missing)} not found). {INSTALL}")
