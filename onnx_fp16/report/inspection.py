"""What `inspect` found in a file, as data and as text. Field names are the keys of its JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnx_fp16.report.data import HALF_LABELS, SCHEMA_VERSION, Json
from onnx_fp16.report.tables import labelled
from onnx_fp16.report.text import figure_text, share_text, size_text

_LISTED = 8
_LIMITS = {"fp16": {"largest": "65504", "smallest": "6.1e-05"}, "bf16": {"largest": "3.4e+38", "smallest": "1.2e-38"}}
_PROBLEMS = {
    "too_large": "reaches {peak}; {half} ends at {largest}",
    "too_small": "is about {rms}; {half} loses digits below {smallest}",
    "infinite": "holds an infinity",
    "stand_in": "is a mask or bound of {peak}; a smaller one does the same in {half}",
}


@dataclass(frozen=True)
class SizedTensor:
    name: str
    elements: int
    bytes: int


@dataclass(frozen=True)
class NodeWithoutKernel:
    node: str
    op: str
    precision: str


@dataclass(frozen=True)
class OutOfRange:
    name: str
    type: str
    problem: str
    peak: float
    """The largest finite magnitude."""
    rms: float


@dataclass(frozen=True, kw_only=True)
class Inspection(Json):
    model: str
    half_type: str
    """Which type the keys that say `fp16` or `float16` count."""
    bytes: int
    ir_version: int
    opset: int
    type_error: str | None
    """The first place where its types clash."""
    inputs: dict[str, str]
    outputs: dict[str, str]
    bytes_by_type: dict[str, int]
    fp16_weight_share: float
    widened_weight_share: float
    fp32_weights: list[SizedTensor]
    nodes: dict[str, int]
    casts: dict[str, int]
    no_fp16_kernel: list[NodeWithoutKernel]
    unknown_operators: list[str]
    out_of_range: list[OutOfRange]

    def to_text(self) -> str:
        return labelled((label, texts or ["none"]) for label, texts in _rows(self))


@dataclass(frozen=True)
class FolderInspection(Json):
    graphs: dict[str, Inspection]

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "graphs": {name: each.to_dict() for name, each in self.graphs.items()},
        }

    def to_text(self) -> str:
        return "\n\n".join(found.to_text() for found in self.graphs.values())


def _rows(found: Inspection) -> Iterator[tuple[str, list[str]]]:
    half = HALF_LABELS[found.half_type]
    opset = f"opset {found.opset}" if found.opset else "no standard operators"
    yield "Model", [f"{found.model}: {size_text(found.bytes)}, {opset}, IR version {found.ir_version}"]
    if found.type_error:
        yield "Type error", [found.type_error]
    for label, declared in (("Inputs", found.inputs), ("Outputs", found.outputs)):
        counts = Counter(declared.values()).most_common()
        yield label, [", ".join(f"{count} x {kind}" for kind, count in counts) or "none"]
    yield "Bytes by type", [f"{size_text(size):>9}  {kind}" for kind, size in found.bytes_by_type.items()]
    stored, widened = share_text(found.fp16_weight_share), share_text(found.widened_weight_share)
    yield f"Weights in {half}", [stored + f" ({widened} widened at load)" * (found.widened_weight_share >= 1e-3)]
    yield "fp32 weights", _fp32_weights(found.fp32_weights)
    yield "Nodes", ["{total}: {float16} compute in {half}, {float32} in fp32".format(half=half, **found.nodes)]
    yield "Casts", ["{total}: {to_float16} to {half}, {to_float32} to fp32".format(half=half, **found.casts)]
    yield f"No {half} on CUDA", _shortened(list(_kernel_groups(found.no_fp16_kernel)))
    if found.unknown_operators:
        yield "Unknown", _shortened(found.unknown_operators)
    yield f"Outside {half}", _shortened(list(_range_problems(found.out_of_range, half)))


def _fp32_weights(weights: list[SizedTensor]) -> list[str]:
    if not weights:
        return []
    lines = [f"{size_text(weight.bytes):>9}  {weight.name}" for weight in weights]
    return [f"{len(weights)}, of {size_text(sum(weight.bytes for weight in weights))} in all", *_shortened(lines)]


def _kernel_groups(nodes: list[NodeWithoutKernel]) -> Iterator[str]:
    examples = {(node.precision, node.op): node.node for node in reversed(nodes)}
    counts = Counter((node.precision, node.op) for node in nodes)
    # Those in fp16 come first: the runtime has to work around them.
    for precision, op in sorted(counts, key=lambda group: (group[0], -counts[group])):
        count = counts[precision, op]
        yield f"{count} x {op} in {precision}: {'e.g. ' * (count > 1)}{examples[precision, op]}"


def _range_problems(tensors: list[OutOfRange], half: str) -> Iterator[str]:
    """One line for those that are alike, as the epsilons of a model's layers are."""
    groups: dict[str, list[str]] = {}
    for tensor in tensors:
        problem = _PROBLEMS[tensor.problem].format(
            peak=figure_text(tensor.peak), rms=figure_text(tensor.rms), half=half, **_LIMITS[half]
        )
        groups.setdefault(f"({tensor.type}) {problem}", []).append(tensor.name)
    for problem, (first, *rest) in groups.items():
        yield f"{first} {problem}" + f" ({len(rest)} more alike)" * bool(rest)


def _shortened(lines: list[str]) -> list[str]:
    return lines[:_LISTED] + [f"and {len(lines) - _LISTED} more; --json lists all"] * (len(lines) > _LISTED)
