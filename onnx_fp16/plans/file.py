"""The format of a plan file. People edit these files, so reading one checks every key and value."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from onnx_fp16 import files
from onnx_fp16.config import OptimizationConfig, as_data, is_given, unique_keys
from onnx_fp16.errors import InputError

PLAN_VERSION = 1
ONLY_GRAPH = "model"
"""The name of the graph in a plan for one file. In a plan for a folder, each graph goes by its path."""

SHAPING_SETTINGS = (
    *("fp16", "target", "half_type", "opset", "optimization_level", "converter", "reconvert", "task"),
    *("weights_precision", "keep_io_types", "half_io", "output_dtype", "keep_outputs", "external_data"),
    *("op_block_list", "node_block_list", "op_allow_list", "node_allow_list", "tf32"),
)
"""The settings that decide what is written. The others decide how it is checked."""

DECIDING_SETTINGS = ("target", "half_type", "opset", "converter")
"""Those of them on which every decision rests, so that they cannot be edited."""

_Shift = Annotated[int, Meta(ge=-100, le=100)]


class KeptEntry(Struct, forbid_unknown_fields=True, kw_only=True):
    """A node that computes in fp32. It is found by `output`, since a node need not have a name."""

    output: str
    node: str = ""
    op: str = ""
    weights: Literal["half", "fp32"] = "half"
    split: bool | msgspec.UnsetType = msgspec.UNSET
    """For a product, whether it is split for TF32. If that is left out, it is split where its weights are fp32."""
    rule: str = "plan"
    reason: str = "the plan says so"


class RescaledEntry(Struct, forbid_unknown_fields=True, kw_only=True):
    output: str
    node: str = ""
    input_shift: _Shift
    weight_shift: _Shift
    reason: str = "the plan says so"


class StreamEntry(Struct, forbid_unknown_fields=True, kw_only=True):
    value: str
    shift: Annotated[int, Meta(ge=0, le=100)]
    reason: str = "The plan scales a stream."


class GraphPlan(Struct, forbid_unknown_fields=True, kw_only=True):
    fusions: dict[str, int]
    kept_fp32: list[KeptEntry]
    rescaled: list[RescaledEntry]
    partial_sums: dict[str, int] = msgspec.field(default_factory=dict)
    """For the output of each product that is added up in parts, their number."""
    streams: list[StreamEntry]
    large_values: list[str]
    """Those from which the extent of each stream follows."""
    fingerprint: list[str]
    decided_for: dict[str, Any] = msgspec.field(default_factory=dict)
    """The values that the `DECIDING_SETTINGS` had. A plan of release 0.2.0 has none."""
    nodes: list[str] | None = None
    """The first output of each node that was decided on. That depends on the weights, since equal ones are merged."""


class PlanFile(Struct, forbid_unknown_fields=True, kw_only=True):
    plan_version: int = PLAN_VERSION
    settings: dict[str, Any]
    graphs: dict[str, GraphPlan]

    @classmethod
    def of(cls, config: OptimizationConfig, graphs: dict[str, GraphPlan]) -> PlanFile:
        settings = as_data(config)
        return cls(settings={name: settings[name] for name in SHAPING_SETTINGS}, graphs=graphs)

    @classmethod
    def read(cls, path: str) -> PlanFile:
        files.note_read(path)
        try:
            data = json.loads(Path(path).read_bytes(), object_pairs_hook=unique_keys)
            version = data.get("plan_version") if isinstance(data, dict) else None
            if version is None:
                raise InputError("it has no plan_version. A plan is what --save-plan writes.")
            if version != PLAN_VERSION:
                raise InputError(f"its plan_version is {version!r}, and this release reads {PLAN_VERSION}.")
            plan = msgspec.convert(data, cls)
            if unknown := sorted(plan.settings.keys() - set(SHAPING_SETTINGS)):
                raise InputError(f"{unknown[0]!r} is not among the settings of a plan.")
            settings = OptimizationConfig(**plan.settings)
            for graph in plan.graphs.values():
                for name in graph.decided_for.keys() & DECIDING_SETTINGS:
                    if (now := getattr(settings, name)) != (then := graph.decided_for[name]):
                        raise InputError(f"its {name} is {now!r}, but its decisions are for {then!r}. Save a new plan")
        except OSError as error:
            raise InputError(f"The plan {path} cannot be read: {error.strerror}.") from None
        except (InputError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"The plan {path} is not valid: {str(error).rstrip('.')}.") from None
        return plan

    def to_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self), indent=2) + "\n"

    def applied_to(self, config: OptimizationConfig) -> OptimizationConfig:
        """The config with the plan's settings. One for which the user gave another value is an error."""
        planned = OptimizationConfig(**self.settings)
        for name in (*self.settings, *DECIDING_SETTINGS):
            given, wanted = getattr(config, name), getattr(planned, name)
            if given != wanted and is_given(config, name):
                raise InputError(f"{name} is {given!r}, but the plan {config.plan} was made with {wanted!r}.")
        return replace(config, **self.settings)

    def graph(self, name: str) -> GraphPlan:
        if name not in self.graphs:
            wanted = "a single file" if name == ONLY_GRAPH else repr(name)
            raise InputError(f"The plan is for another model: it has {', '.join(self.graphs)}, and not {wanted}.")
        return self.graphs[name]
