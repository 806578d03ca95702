"""Describes the public surface as plain data.

To pin a new release, run `python -m tests.released.surface > tests/released/VERSION/surface.json` on it.
"""

import dataclasses
import importlib
import inspect
import json

import typer

from onnx_fp16.cli import app

MODULES = ("onnx_fp16", "onnx_fp16.testing", "onnx_fp16.compat", "onnx_fp16.report.html")


def parameters(function):
    """Each as its name, its kind and its default."""
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def describe(value):
    if inspect.isclass(value):
        members = {name for name in dir(value) if not name.startswith("_")} - set(dir(Exception))
        is_data = dataclasses.is_dataclass(value)
        if is_data:
            members.update(field.name for field in dataclasses.fields(value))
        return {
            "bases": [base.__name__ for base in value.__mro__[1:]],
            "members": sorted(members),
            "parameters": parameters(value) if is_data else [],
        }
    return {"parameters": parameters(value)} if inspect.isfunction(value) else {}


def python_surface():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": describe(getattr(m, name)) for m in modules for name in m.__all__}


def command_surface():
    """For each command, its arguments in order, and for each flag whether it takes a value and can be repeated."""
    root = typer.main.get_command(app)
    surface = {}
    for name, command in {"": root, **root.commands}.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        surface[name] = {
            "arguments": [each.name for each in command.params if each not in options],
            "flags": {
                flag: {"takes_value": not each.is_flag, "repeatable": each.multiple, "required": each.required}
                for each in options
                for flag in (*each.opts, *each.secondary_opts)
            },
        }
    return surface


if __name__ == "__main__":
    print(json.dumps({"python": python_surface(), "commands": command_surface()}, indent=1))
