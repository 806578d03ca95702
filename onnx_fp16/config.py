"""The settings of a run, and reading them from a file."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta

from onnx_fp16 import files
from onnx_fp16.errors import InputError, suggestion, warn

OutputTolerance = float | str | Callable[[Any, Any], Any]
_Class = TypeVar("_Class")

_TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2}  # bfloat16 has three bits fewer.
_ROLES = ("mask", "positions", "length", "ids", "image", "audio", "state", "data")
_RUNNING_CODE = ("op_libraries", "trust_remote_code", "runner", "preprocess")
NAMED_RECIPES = ("yolo", "imagenet", "unit")
_WITHOUT_BFLOAT16 = {"webgpu": "WebGPU", "arm64": "The CPU provider on ARM64"}
_OTHER_SPELLINGS = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    "bf16": "bfloat16",
}


def _one_of(*choices: str) -> Meta:
    return Meta(pattern=f"^({'|'.join(choices)})$", examples=list(choices), description=f"one of {', '.join(choices)}")


# msgspec checks each setting against its annotation. The description is what an error says that the value must be.
_Flag = Annotated[bool, Meta(description="true or false")]
Number = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="a finite number, 0 or more")]
_Count = Annotated[int, Meta(ge=0, description="a whole number, 0 or more")]
Positive = Annotated[int, Meta(ge=1, description="a whole number, 1 or more")]
_Text = Annotated[str, Meta(description="a string")]
_Texts = Annotated[Sequence[str], Meta(description="a list of strings")]
_Precision = Annotated[str, _one_of("float16", "bfloat16", "float32")]
_OutputTolerance = Annotated[Number | Literal["ignore"], Meta(examples=["ignore"], description='a number or "ignore"')]


def _noting_what_is_named(cls: type[_Class]) -> type[_Class]:
    """Let a config remember which settings its caller named. `dataclasses.replace` names all, which says nothing."""
    plain_init = cls.__init__

    @wraps(plain_init)
    def init(self: Any, **settings: Any) -> None:
        plain_init(self, **settings)
        vars(self)["_named"] = frozenset(settings if len(settings) < len(fields(self)) else ())

    cls.__init__ = init  # type: ignore[method-assign,assignment,unused-ignore]
    return cls


@_noting_what_is_named
@dataclass(frozen=True, kw_only=True)
class OptimizationConfig:
    """Every setting of conversion, verification and evaluation. docs/config.md explains each."""

    fp16: _Flag = True
    weights_precision: Annotated[str, _one_of("float16", "bfloat16", "float32", "int4")] | None = None
    keep_io_types: _Flag = True
    half_io: _Texts = ()
    output_dtype: _Precision | None = None
    optimization_level: Annotated[int, Meta(ge=0, le=2, description="0, 1 or 2")] = 1
    op_block_list: _Texts = ()
    node_block_list: _Texts = ()
    op_allow_list: _Texts = ()
    node_allow_list: _Texts = ()
    verify: _Flag = True
    probes: _Flag = True
    repair: _Flag = True
    repair_runs: _Count = 120
    keep_failed: _Flag = False
    tolerance: Number | None = None
    atol: Number = 1e-5
    output_tolerances: Mapping[str, OutputTolerance] = field(default_factory=dict, hash=False)
    provider: Annotated[str, _one_of("auto", "cuda", "webgpu", "arm64", "simulated")] = "auto"
    converter: Annotated[str, _one_of("native", "onnxconverter-common")] = "native"
    shapes: Mapping[str, int] = field(default_factory=dict, hash=False)
    input_roles: Mapping[str, str] = field(default_factory=dict, hash=False)
    external_data: _Flag = False
    trace: _Flag = False
    reconvert: _Flag = False
    task: _Text | None = None
    trust_remote_code: _Flag = False
    target: Annotated[str, _one_of("cuda", "tensorrt", "webgpu", "arm64")] = "cuda"
    half_type: Annotated[str, _one_of("float16", "bfloat16")] = "float16"
    opset: _Count | None = None
    op_libraries: _Texts = ()
    keep_outputs: _Texts = ()
    min_fp16_share: Annotated[float, Meta(ge=0, le=1, description="a share from 0 to 1, such as 0.9")] = 0.0
    time_limit: Number | None = None
    save_plan: _Text | None = None
    plan: _Text | None = None
    revision: _Text | None = None
    tf32: _Flag = True
    strict: _Flag = False
    holdout: Annotated[float, Meta(ge=0, lt=1, description="a share from 0 to under 1, such as 0.5")] | None = None
    max_miss_rate: Annotated[float, Meta(gt=0, lt=1, description="a share between 0 and 1, such as 0.01")] | None = None
    runner: _Text | None = None
    preprocess: str | Callable[[Path], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for name, kind in _kinds().items():
            value = getattr(self, name)
            if name == "preprocess":
                value = value if callable(value) else _recipe(checked(name, value, _Text | None))
            else:
                value = _checked_table(name, value) if name in _TABLE_ENTRIES else checked(name, value, kind)
            object.__setattr__(self, name, value)
        if self.target in _WITHOUT_BFLOAT16 and self.half_type == "bfloat16":
            raise InputError(
                f"{_WITHOUT_BFLOAT16[self.target]} has no bfloat16. Convert to float16, or for another target."
            )
        if self.weights_precision == "int4" and (self.target == "tensorrt" or self.half_type != "float16"):
            raise InputError("int4 weights are for onnxruntime's own MatMulNBits in float16: not TensorRT or bfloat16.")
        if self.output_dtype not in (None, "float32", self.half_type):
            raise InputError(f"output_dtype is {self.output_dtype}, but half_type is {self.half_type}.")

    @property
    def float_weights(self) -> str | None:
        """The precision of the weights that are not quantised."""
        return None if self.weights_precision == "int4" else self.weights_precision

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> OptimizationConfig:
        """Read a TOML or JSON file whose keys are the field names, or optimum's `ort_config.json`.

        The `overrides` take the place of the file's settings. A table among them is added to the file's.
        A setting that runs code is taken only if the `overrides` give it too.
        """
        files.note_read(path)
        try:
            settings = _parse(Path(path))
            if isinstance(settings.get("optimization"), dict):
                settings = _from_optimum(settings, Path(path).name)
            named = unique_keys((key.strip().lower().replace("-", "_"), value) for key, value in settings.items())
            for key in named:
                if key not in _kinds():
                    raise InputError(f"unknown key {key!r}.{suggestion(key, _kinds())}")
            own = cls(**named)
            _refuse_code(own, overrides)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        tables = {name: {**getattr(own, name), **overrides[name]} for name in overrides.keys() & _TABLE_ENTRIES}
        merged: dict[str, Any] = named | overrides | tables
        return cls(**merged)


_TABLE_ENTRIES = {
    "output_tolerances": _OutputTolerance,
    "shapes": _Count,
    "input_roles": Annotated[str, _one_of(*_ROLES)],
}
"""For each setting that is a table of names, what its values must be."""


def tolerance_of(config: OptimizationConfig) -> float:
    """The tolerance that was given, or else that of the half type."""
    return _TOLERANCES[config.half_type] if config.tolerance is None else config.tolerance


def names_code(preprocess: str) -> bool:
    """Whether it has the form FILE.py:NAME."""
    return preprocess.rpartition(":")[0].lower().endswith(".py")


def _recipe(given: str | None) -> str | None:
    return given.strip().lower() if given and given.strip().lower() in NAMED_RECIPES else given or None


def is_given(config: OptimizationConfig, name: str) -> bool:
    """Whether the user chose this setting's value, even if that is the default."""
    return name in vars(config)["_named"] or getattr(config, name) != getattr(OptimizationConfig(), name)


def as_data(config: OptimizationConfig) -> dict[str, Any]:
    """Every setting as JSON holds it. A function stands there by its name."""
    settings = {name: getattr(config, name) for name in _kinds()} | {"tolerance": tolerance_of(config)}
    return json.loads(json.dumps(settings, default=lambda function: getattr(function, "__name__", "a function")))


def matches(name: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches `name`. A name also matches itself, whatever brackets it holds."""
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def by_glob(table: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """The entry for `name`. Its own beats that of a glob, and an earlier glob beats a later one."""
    return table.get(name, next((table[glob] for glob in table if matches(name, [glob])), default))


def unmatched(setting: str, globs: Iterable[str], what: str, names: Collection[str]) -> list[str]:
    """A sentence for each of the setting's globs that matches none of the names."""
    idle = (glob for glob in globs if not matching([glob], names))
    return [f"{setting}: no {what} matches {glob!r}.{suggestion(glob, names)}" for glob in idle]


def refuse_unknown_names(config: OptimizationConfig, inputs: Collection[str], outputs: Collection[str]) -> None:
    """A mistyped name would drop a part of the check in silence."""
    problems = unmatched("--keep-output", config.keep_outputs, "output", outputs)
    problems += unmatched("output_tolerances", config.output_tolerances, "output", outputs)
    problems += unmatched("input_roles", config.input_roles, "input", inputs)
    if problems:
        raise InputError(problems[0])


def for_each_graph(
    config: OptimizationConfig, graphs: Sequence[tuple[Sequence[str], Sequence[str]]]
) -> list[OptimizationConfig]:
    """For the inputs and outputs of each graph of a model, the settings with only the globs that match there.

    So a graph none of whose outputs is named keeps them all, as the encoder does that a decoder needs.
    """
    refuse_unknown_names(
        config, [n for inputs, _ in graphs for n in inputs], [n for _, outputs in graphs for n in outputs]
    )
    return [
        replace(
            config,
            keep_outputs=matching(config.keep_outputs, outputs),
            output_tolerances={
                key: config.output_tolerances[key] for key in matching(config.output_tolerances, outputs)
            },
            input_roles={key: config.input_roles[key] for key in matching(config.input_roles, inputs)},
        )
        for inputs, outputs in graphs
    ]


def matching(globs: Iterable[str], names: Collection[str]) -> list[str]:
    return [glob for glob in globs if any(matches(name, [glob]) for name in names)]


def _refuse_code(own: OptimizationConfig, overrides: Mapping[str, Any]) -> None:
    """A config file may have come with a model, so reading it must not run code that the caller has not asked for."""
    asked = OptimizationConfig(**{name: overrides[name] for name in overrides.keys() & _RUNNING_CODE})
    flags = []
    if own.op_libraries and set(map(os.path.abspath, own.op_libraries)) != set(
        map(os.path.abspath, asked.op_libraries)
    ):
        flags += [word for path in own.op_libraries for word in ("--op-library", path)]
    if own.trust_remote_code and not asked.trust_remote_code:
        flags.append("--trust-remote-code")
    if own.runner and own.runner != asked.runner:
        flags += ["--runner", own.runner]
    runs_a_file = isinstance(own.preprocess, str) and names_code(own.preprocess)
    if runs_a_file and own.preprocess != asked.preprocess:
        flags += ["--preprocess", str(own.preprocess)]
    if flags:
        names = [name for name in _RUNNING_CODE if (runs_a_file if name == "preprocess" else getattr(own, name))]
        raise InputError(
            f"it sets {' and '.join(names)}, which would run code. "
            f"If you trust that code, also give {shlex.join(flags)}, or in Python the same value to from_file."
        )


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


@cache
def _kinds() -> dict[str, Any]:
    return get_type_hints(OptimizationConfig, include_extras=True)


def _checked_table(name: str, table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping) or not all(isinstance(key, str) for key in table):
        raise InputError(f"{name} must be a table of names and values, not {table!r}.")
    return {
        key: value
        if name == "output_tolerances" and callable(value)
        else checked(f"{name}[{key!r}]", value, _TABLE_ENTRIES[name])
        for key, value in table.items()
    }


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value in its standard form, or an error that says what it must be."""
    if type(None) in get_args(kind):
        return None if value is None else checked(name, value, get_args(kind)[0])
    rule: Meta = kind.__metadata__[0]
    standard = _as_list(name, value) if kind == _Texts else _as_single(value, is_choice=bool(rule.examples))
    try:
        converted = msgspec.convert(standard, kind)
    except msgspec.ValidationError:
        hint = suggestion(str(standard), rule.examples or ())
        raise InputError(f"{name} must be {rule.description}, not {value!r}.{hint}") from None
    return tuple(converted) if kind == _Texts else converted


def _as_single(value: Any, is_choice: bool = False) -> Any:
    """A path as text, a numpy number as Python's, and a choice in the spelling that the manual has."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return value.item()
    if not is_choice or isinstance(value, int | float):
        return value
    spelled = str(getattr(value, "__name__", value)).strip().lower().replace("_", "-")  # numpy's types have a name.
    return _OTHER_SPELLINGS.get(spelled, spelled)


def _as_list(name: str, value: Any) -> Any:
    """One string stands for a list of one. A string of operators may also hold several."""
    if isinstance(value, str | os.PathLike):
        value = [value] if value else []
    if not isinstance(value, Iterable) or isinstance(value, Mapping):
        return value
    items = [_as_single(item) for item in value]
    if name in ("op_block_list", "op_allow_list") and all(isinstance(item, str) for item in items):
        return re.findall(r"[^,;\s]+", " ".join(items))
    return items
