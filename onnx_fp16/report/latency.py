"""What `onnx-fp16 benchmark` found, and its text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_fp16.report.tables import labelled, printable, table

_HEADER = ("model", "median", "10 % to 90 %", "rows/s", "speed-up", "runs")
_CPU_NOTE = (
    "These figures tell nothing about a GPU. The CPU provider computes most fp16 nodes in fp32, "
    "between casts, so fp16 is often slower here."
)
_PLACEMENT_NOTE = (
    "A few nodes of shape arithmetic on the CPU are normal. Any other node there costs a copy each way, on every run."
)


@dataclass(frozen=True)
class Latency:
    """Seconds a run."""

    model: str
    median: float
    low: float
    """The 10th percentile."""
    high: float
    """The 90th percentile."""
    rows_per_second: float
    runs: int
    cpu_nodes: list[str] | None
    """None on the CPU provider."""
    new_token: float | None = None
    """For a decoder, the median of steps whose cache grows, each at a length that it had not met."""


@dataclass(frozen=True)
class Benchmark:
    runtime: str
    samples: str
    latencies: list[Latency]
    notes: list[str]


def latency_summary(benchmark: Benchmark) -> str:
    """Speed-ups are against the first model."""
    first = benchmark.latencies[0]
    rows = [_HEADER, *(_cells(latency, first) for latency in benchmark.latencies)]
    setting = labelled([("Runtime", [benchmark.runtime]), ("Samples", [benchmark.samples])])
    remarks = map(printable, [*_remarks(benchmark), *benchmark.notes])
    return "\n".join([setting, "", table(rows, of_figures=True), "", *remarks])


def _cells(latency: Latency, first: Latency) -> tuple[str, ...]:
    low, median, high = (_figure(seconds * 1e3) for seconds in (latency.low, latency.median, latency.high))
    return (
        latency.model,
        f"{median} ms",
        f"{low} to {high} ms",
        _figure(latency.rows_per_second),
        f"{first.median / latency.median:.2f}x",
        str(latency.runs),
    )


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _remarks(benchmark: Benchmark) -> Iterator[str]:
    first, *others = benchmark.latencies
    for each in benchmark.latencies:
        if each.new_token:
            yield f"As its cache grows, {each.model} takes {_figure(each.new_token * 1e3)} ms for a new token."
    for other in others:
        if other.low <= first.high and first.low <= other.high:
            yield f"The spreads of {first.model} and {other.model} overlap, so their difference may be noise."
    if first.cpu_nodes is None:
        yield _CPU_NOTE
        return
    for latency in benchmark.latencies:
        nodes = latency.cpu_nodes or []
        yield f"Nodes of {latency.model} on the CPU: {len(nodes) or 'none'}"
        yield from _by_operator(nodes)
    if any(latency.cpu_nodes for latency in benchmark.latencies):
        yield _PLACEMENT_NOTE


def _by_operator(nodes: list[str]) -> Iterator[str]:
    """Every operator is shown, or the one that matters would hide among hundreds of Gathers."""
    groups: dict[str, list[str]] = {}
    for node in nodes:
        name, _, op = node.removesuffix(")").rpartition(" (")
        groups.setdefault(op, []).append(name)
    for op, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        yield f"  {len(names)} x {op}" + (f", such as {names[0]}" if names[0] else "")
