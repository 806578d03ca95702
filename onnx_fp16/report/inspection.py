"""What `inspect` found in a file, as data and as text. Field names are the keys of its JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from onnx_fp16.report.data import dump, strict
from onnx_fp16.report.text import figure_text, printable, share_text, size_text

SCHEMA_VERSION = 1

_LISTED, _LABEL = 8, 17
_PROBLEMS = {
    "too_large": "reaches {peak}; fp16 ends at 65504",
    "too_small": "is about {rms}; fp16 loses digits below 6.1e-05",
    "infinite": "holds an infinity",
    "stand_in": "is a mask or bound of {peak}; a smaller one does the same in fp16",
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
class Inspection:
    model: str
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

    def to_json(self) -> str:
        return dump({"schema_version": SCHEMA_VERSION, **strict(asdict(self))})

    def to_text(self) -> str:
        lines = (
            f"{label if not at else '':<{_LABEL}}{text}"
            for label, texts in _rows(self)
            for at, text in enumerate(texts or ["none"])
        )
        return "\n".join(map(printable, lines))


def _rows(found: Inspection) -> Iterator[tuple[str, list[str]]]:
    yield "Model", [f"{found.model}: {size_text(found.bytes)}, opset {found.opset}, IR version {found.ir_version}"]
    if found.type_error:
        yield "Type error", [found.type_error]
    for label, declared in (("Inputs", found.inputs), ("Outputs", found.outputs)):
        counts = Counter(declared.values()).most_common()
        yield label, [", ".join(f"{count} x {kind}" for kind, count in counts) or "none"]
    yield "Bytes by type", [f"{size_text(size):>9}  {kind}" for kind, size in found.bytes_by_type.items()]
    stored, widened = share_text(found.fp16_weight_share), share_text(found.widened_weight_share)
    yield "Weights in fp16", [stored + f" ({widened} widened at load)" * (found.widened_weight_share >= 1e-3)]
    yield "fp32 weights", _fp32_weights(found.fp32_weights)
    yield "Nodes", ["{total}: {float16} compute in fp16, {float32} in fp32".format_map(found.nodes)]
    yield "Casts", ["{total}: {to_float16} to fp16, {to_float32} to fp32".format_map(found.casts)]
    yield "No fp16 on CUDA", _shortened(list(_kernel_groups(found.no_fp16_kernel)))
    if found.unknown_operators:
        yield "Unknown", _shortened(found.unknown_operators)
    yield "Outside fp16", _shortened(list(_range_problems(found.out_of_range)))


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


def _range_problems(tensors: list[OutOfRange]) -> Iterator[str]:
    """One line for those that are alike, as the epsilons of a model's layers are."""
    groups: dict[str, list[str]] = {}
    for tensor in tensors:
        problem = _PROBLEMS[tensor.problem].format(peak=figure_text(tensor.peak), rms=figure_text(tensor.rms))
        groups.setdefault(f"({tensor.type}) {problem}", []).append(tensor.name)
    for problem, (first, *rest) in groups.items():
        yield f"{first} {problem}" + f" ({len(rest)} more alike)" * bool(rest)


def _shortened(lines: list[str]) -> list[str]:
    return lines[:_LISTED] + [f"and {len(lines) - _LISTED} more; --json lists all"] * (len(lines) > _LISTED)
