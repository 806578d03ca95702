"""The settings of a run, and reading them from a file."""

from __future__ import annotations

import json
import math
import numbers
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from onnx_fp16.errors import InputError, suggestion, warn

OutputTolerance = float | str | Callable[[Any, Any], Any]


_TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2}  # bfloat16 has three bits fewer.


class _Unset(float):
    """The default tolerance. It equals 0.01, but unlike a 0.01 that was asked for, it follows the half type."""


@dataclass(frozen=True, kw_only=True)
class OptimizationConfig:
    """Every setting of conversion, verification and evaluation. docs/config.md explains each."""

    fp16: bool = True
    weights_precision: str | None = None
    keep_io_types: bool = True
    half_io: Sequence[str] = ()
    output_dtype: str | None = None
    optimization_level: int = 1
    op_block_list: Sequence[str] = ()
    node_block_list: Sequence[str] = ()
    op_allow_list: Sequence[str] = ()
    node_allow_list: Sequence[str] = ()
    verify: bool = True
    probes: bool = True
    repair: bool = True
    repair_runs: int = 120
    keep_failed: bool = False
    tolerance: float = _Unset(_TOLERANCES["float16"])
    atol: float = 1e-5
    output_tolerances: Mapping[str, OutputTolerance] = field(default_factory=dict, hash=False)
    provider: str = "auto"
    converter: str = "native"
    shapes: Mapping[str, int] = field(default_factory=dict, hash=False)
    external_data: bool = False
    trace: bool = False
    reconvert: bool = False
    task: str | None = None
    trust_remote_code: bool = False
    target: str = "cuda"
    half_type: str = "float16"
    opset: int | None = None
    op_libraries: Sequence[str] = ()
    keep_outputs: Sequence[str] = ()
    min_fp16_share: float = 0.0
    time_limit: float | None = None
    save_plan: str | None = None
    plan: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        for setting in fields(self):
            clean = _CLEANERS.get(setting.name, _flag)
            object.__setattr__(self, setting.name, clean(setting.name, getattr(self, setting.name)))
        if self.target == "webgpu" and self.half_type == "bfloat16":
            raise InputError("WebGPU has no bfloat16. Convert to float16, or for another target.")
        if self.output_dtype not in (None, "float32", self.half_type):
            raise InputError(f"output_dtype is {self.output_dtype}, but half_type is {self.half_type}.")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> OptimizationConfig:
        """Read a TOML or JSON file whose keys are the field names, or optimum's `ort_config.json`."""
        try:
            settings = _parse(Path(path))
            if isinstance(settings.get("optimization"), dict):
                settings = _from_optimum(settings, Path(path).name)
            known = [setting.name for setting in fields(cls)]
            named = unique_keys((key.strip().lower().replace("-", "_"), value) for key, value in settings.items())
            for key in named:
                if key not in known:
                    raise InputError(f"unknown key {key!r}.{suggestion(key, known)}")
            return cls(**named)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def settled(config: OptimizationConfig) -> OptimizationConfig:
    """The config with the tolerance that its half type has, unless one was given."""
    if isinstance(config.tolerance, _Unset):
        return replace(config, tolerance=_Unset(_TOLERANCES[config.half_type]))
    return config


def as_data(config: OptimizationConfig) -> dict[str, Any]:
    """Every setting as JSON holds it. A function stands there by its name."""
    settings = {setting.name: getattr(config, setting.name) for setting in fields(config)}
    return json.loads(json.dumps(settings, default=lambda function: getattr(function, "__name__", "a function")))


def matches(name: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches `name`. A name also matches itself, whatever brackets it holds."""
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def _parse(path: Path) -> dict[str, Any]:
    kind = "JSON" if path.suffix.lower() == ".json" else "TOML"
    try:
        data = path.read_bytes()
        if kind == "JSON":
            settings = json.loads(data, object_pairs_hook=unique_keys)
        else:
            settings = tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text (UTF-16, perhaps). Save it with the encoding UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid {kind}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError('must hold an object of settings, such as {"fp16": true}.')
    return settings


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key {key!r} is given twice.")
        found[key] = value
    return found


def _from_optimum(settings: dict[str, Any], filename: str) -> dict[str, Any]:
    section = settings["optimization"]
    taken = {key: section[key] for key in ("fp16", "optimization_level") if key in section}
    if taken.get("optimization_level") == 99:  # onnxruntime's number for "all"
        taken["optimization_level"] = 2
    ignored = [key for key in (*settings, *section) if key not in taken and key != "optimization"]
    if ignored:
        warn(f"{filename}: these keys of optimum's have no meaning here: {', '.join(ignored)}.")
    return {"fp16": False, **taken}  # optimum's default


def _refuse(name: str, expected: str, value: object, hint: str = "") -> InputError:
    return InputError(f"{name} must be {expected}, not {value!r}.{hint}")


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _refuse(name, "true or false", value)
    return value


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise _refuse(name, "a finite number, 0 or more", value)
    return value if isinstance(value, _Unset) else float(value)


def _share(name: str, value: Any) -> float:
    if _number(name, value) > 1:
        raise _refuse(name, "a share from 0 to 1, such as 0.9", value)
    return float(value)


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise _refuse(name, "a whole number, 0 or more", value)
    return int(value)


def _level(name: str, value: Any) -> int:
    if isinstance(value, bool) or value not in (0, 1, 2):
        raise _refuse(name, "0, 1 or 2", value)
    return int(value)


def _choice(choices: Sequence[str], name: str, value: object) -> str:
    spelled = str(value).strip().lower().replace("_", "-")
    if spelled not in choices:
        raise _refuse(name, f"one of {', '.join(choices)}", value, suggestion(spelled, choices))
    return spelled


_PRECISION_ALIASES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    "bf16": "bfloat16",
}


def _precision(choices: Sequence[str], name: str, value: object) -> str:
    spelled = str(getattr(value, "__name__", value)).strip().lower()  # numpy's types have a name
    return _choice(choices, name, _PRECISION_ALIASES.get(spelled, spelled))


def _texts(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,) if value else ()
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        items = tuple(value)
        if all(isinstance(item, str) for item in items):
            return items
    raise _refuse(name, "a list of strings", value)


def _operators(name: str, value: object) -> tuple[str, ...]:
    return tuple(word for text in _texts(name, value) for word in re.findall(r"[^,;\s]+", text))


def _table(clean: Callable[[str, Any], Any], name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise _refuse(name, "a table of names and values", value)
    return {key: clean(f"{name}[{key!r}]", item) for key, item in value.items()}


def _output_tolerance(name: str, value: Any) -> OutputTolerance:
    if isinstance(value, str):
        if value.strip().lower() != "ignore":
            raise _refuse(name, 'a number or "ignore"', value)
        return "ignore"
    return value if callable(value) else _number(name, value)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _refuse(name, "a string", value)
    return value


def _path(name: str, value: object) -> str:
    return _text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _paths(name: str, value: object) -> tuple[str, ...]:
    return tuple(_path(name, item) for item in (value if isinstance(value, list | tuple) else [value]))


def _optional(clean: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else clean(name, value)


_any_precision = _optional(partial(_precision, ("float16", "bfloat16", "float32")))


_CLEANERS: dict[str, Callable[[str, Any], Any]] = {
    "weights_precision": _any_precision,
    "half_io": _texts,
    "output_dtype": _any_precision,
    "optimization_level": _level,
    "op_block_list": _operators,
    "node_block_list": _texts,
    "op_allow_list": _operators,
    "node_allow_list": _texts,
    "repair_runs": _count,
    "tolerance": _number,
    "atol": _number,
    "output_tolerances": partial(_table, _output_tolerance),
    "provider": partial(_choice, ("auto", "cuda", "webgpu", "simulated")),
    "converter": partial(_choice, ("native", "onnxconverter-common")),
    "shapes": partial(_table, _count),
    "task": _optional(_text),
    "target": partial(_choice, ("cuda", "tensorrt", "webgpu")),
    "half_type": partial(_precision, ("float16", "bfloat16")),
    "opset": _optional(_count),
    "op_libraries": _paths,
    "keep_outputs": _texts,
    "min_fp16_share": _share,
    "time_limit": _optional(_number),
    "save_plan": _optional(_path),
    "plan": _optional(_path),
    "revision": _optional(_text),
}
