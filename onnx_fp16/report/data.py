"""What a run found. Field names are the keys of the JSON report."""

from __future__ import annotations

import html
import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

SCHEMA_VERSION = 1

AIM = 0.5
"""The share of its tolerance that a model should use on the samples, since other inputs will be worse."""

HALF_LABELS = {"float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Json:
    """A result whose field names are the keys of its JSON."""

    def to_dict(self) -> dict[str, Any]:
        """As plain data that strict JSON can hold."""
        return {"schema_version": SCHEMA_VERSION, **strict(asdict(self))}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"


@dataclass(frozen=True)
class OutputError:
    """How far one output is from the reference, at worst over the samples."""

    relative_l2: float
    max_abs: float
    cosine: float
    tolerance: float | None
    """None if the output is ignored, or judged by the user's function."""
    passed: bool
    reason: str | None = None
    """Why it failed, or why a figure is missing."""


@dataclass(frozen=True)
class Excuse:
    """Something that the comparison left out, over all samples."""

    kind: str
    where: str
    """The output, or the node that selects."""
    count: int
    total: int
    """Of the output's elements, or for near ties, of the choices."""
    reason: str


@dataclass(frozen=True)
class Stepwise:
    """A run of many steps, in which each model was fed its own state."""

    steps: int
    states: dict[str, str]
    """For each input, the output that was fed back to it."""
    error: float
    top1_agreement: float | None = None
    """For a decoder that was fed the fp32 model's tokens: how often it would have chosen the same."""
    kl_divergence: float | None = None
    """For the same: the mean over the tokens, in nats."""


@dataclass(frozen=True)
class ProbeResult:
    """A sample that was changed as traffic changes."""

    input: str
    name: str
    error: float
    passed: bool


@dataclass(frozen=True)
class Dropped:
    """A probe, or some steps, that the check had to do without."""

    name: str
    reason: str


@dataclass(frozen=True)
class Unseen:
    """The user's rows that no search has seen."""

    rows: int
    misses: int
    """How many of them are out of tolerance."""
    bound: float
    """With 95 % confidence, at most this share of rows like them is."""


@dataclass(frozen=True)
class RowError:
    sample: str
    row: int
    score: float
    """Its worst error as a share of the tolerance."""
    unseen: bool


@dataclass(frozen=True)
class RowBin:
    """How many rows have a score above that of the bin before, and up to this one's."""

    up_to: float
    tuned: int
    unseen: int


@dataclass(frozen=True)
class KeptNode:
    """A node that computes in fp32."""

    node: str
    op: str
    reason: str
    rule: str
    """What the reasons of its kind have in common."""


@dataclass(frozen=True)
class RescaledNode:
    """A product whose operands are multiplied by powers of two, so that it fits fp16."""

    node: str
    weight: str
    weight_shift: int
    input_shift: int
    reason: str


@dataclass(frozen=True)
class Declined:
    """A place that nearly matched a fusion."""

    fusion: str
    node: str
    reason: str


@dataclass(frozen=True)
class Layer:
    """One node's output on the samples."""

    node: str
    op: str
    precision: str
    peak: float | None
    """The largest magnitude in fp32, masks apart."""
    error: float | None
    """Relative error, estimated from a spread of the elements on one sample."""


@dataclass(frozen=True)
class Engine:
    """What was done towards a TensorRT engine."""

    built_with: str | None
    """The builder and its version. None if no engine was built."""
    shapes: dict[str, list[list[int]]]
    """For each input with a free axis, its least, typical and greatest shape. For one that holds sizes, its values."""


@dataclass(frozen=True)
class Quantisation:
    """What the 4-bit weights themselves cost, in fp32. The verdict says nothing about that."""

    matrices: int
    error: float | None = None
    """None if the model that they were made from could not be run."""
    top1_agreement: float | None = None
    kl_divergence: float | None = None


@dataclass(frozen=True)
class Serving:
    """What a server needs for the file."""

    oldest_onnxruntime: str
    provider_options: dict[str, str]


class Shown:
    """A result that prints as its summary, and shows as its page in a notebook."""

    def _summary(self) -> str:
        from onnx_fp16.report.text import summary

        return summary(self)  # type: ignore[arg-type]

    def _page(self) -> str:
        from onnx_fp16.report.html import render

        return render(self)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return self._summary()

    def _repr_html_(self) -> str:
        """In a frame, so that its styles stay its own."""
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 40em; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self._page())}"></iframe>'


@dataclass(frozen=True, kw_only=True)
class Report(Json, Shown):
    """The result of `optimize` or `verify` on one graph."""

    verdict: str
    source: str
    output: str | None = None
    target: str = "cuda"
    half_type: str = "float16"
    method: str | None = None
    samples: str | None = None
    are_samples_built_in: bool = False
    sample_count: int = 0
    rows: int = 0
    unseen: Unseen | None = None
    row_scores: list[RowBin] = field(default_factory=list, repr=False)
    worst_rows: list[RowError] = field(default_factory=list, repr=False)
    error: float | None = None
    tolerance: float
    outputs: dict[str, OutputError] = field(default_factory=dict)
    excused: list[Excuse] = field(default_factory=list)
    stepwise: list[Stepwise] = field(default_factory=list)
    spans: dict[str, str] = field(default_factory=dict)
    probes: list[ProbeResult] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    needs_tf32_off: bool = False
    split_products: list[str] = field(default_factory=list)
    split_flop_share: float = 0.0
    partial_sums: dict[str, int] = field(default_factory=dict)
    engine: Engine | None = None
    serving: Serving | None = None
    quantisation: Quantisation | None = None
    failures: list[str] = field(default_factory=list)
    first_bad_node: str | None = None
    fp16_weight_share: float
    widened_weight_share: float = 0.0
    fp16_flop_share: float
    is_flop_share_estimated: bool = False
    quantised_flop_share: float = 0.0
    casts_added: int
    runtime: dict[str, str | None]
    cpu_nodes: list[str] | None = None
    bytes_before: int
    bytes_after: int
    loaded_weight_bytes: int = 0
    kept_fp32: list[KeptNode] = field(default_factory=list)
    rescaled: list[RescaledNode] = field(default_factory=list)
    fp32_weights: list[str] = field(default_factory=list)
    optimizations: dict[str, int] = field(default_factory=dict)
    fusions: dict[str, int] = field(default_factory=dict)
    declined: list[Declined] = field(default_factory=list)
    repair_runs: int = 0
    layers: list[Layer] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    sha256: dict[str, dict[str, str]] = field(default_factory=dict)
    revision: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def half_label(self) -> str:
        """The half type, as messages spell it."""
        return HALF_LABELS[self.half_type]


@dataclass(frozen=True, kw_only=True)
class Picture:
    """What a diffusers pipeline drew with its converted graphs, against what it drew with torch."""

    prompt: str
    steps: int
    psnr: float
    least_psnr: float
    passed: bool
    fp32_png: str = field(repr=False)
    """In base64, as is `fp16_png`. They are in the HTML report alone."""
    fp16_png: str = field(repr=False)

    @property
    def finding(self) -> str:
        found = "is not finite" if self.psnr == -math.inf else f"has a PSNR of {self.psnr:.1f} dB against torch's"
        advice = "" if self.passed else " A smaller --tolerance keeps more of each graph in fp32."
        return f"After {self.steps} steps the picture {found}, and {self.least_psnr:g} dB are needed.{advice}"

    def to_dict(self) -> dict[str, Any]:
        return strict({name: value for name, value in asdict(self).items() if not name.endswith("_png")})


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What a vision-language model said about a photograph, through all three of its graphs."""

    prompt: str
    text: str
    """In fp32. The converted graphs were fed its tokens."""
    tokens: int
    top1_agreement: float
    error: float
    limit: float
    passed: bool

    @property
    def finding(self) -> str:
        advice = "" if self.passed else " A smaller --tolerance keeps more of each graph in fp32."
        return (
            f"Through all three graphs, {round(self.top1_agreement * self.tokens)} of the {self.tokens} tokens of an "
            f"answer about a photograph are fp32's, with an error of {self.error:.1e}, "
            f"and {self.limit:.1e} is allowed.{advice}"
        )

    def to_dict(self) -> dict[str, Any]:
        return strict(asdict(self))


@dataclass(frozen=True)
class FolderReport(Json, Shown):
    """The result for a folder: one report for each graph, by its path in the folder."""

    graphs: dict[str, Report]
    picture: Picture | None = None
    answer: Answer | None = None

    @property
    def together(self) -> Picture | Answer | None:
        """The last check, which runs all the graphs as one model."""
        return self.picture or self.answer

    @property
    def verdict(self) -> str:
        verdicts = {report.verdict for report in self.graphs.values()}
        if "failed" in verdicts or (self.together and not self.together.passed):
            return "failed"
        return "passed" if verdicts == {"passed"} else "unverified"

    @property
    def failures(self) -> list[str]:
        lines = [f"{name}: {line}" for name, report in self.graphs.items() for line in report.failures]
        return [*lines, self.together.finding] if self.together and not self.together.passed else lines

    def to_dict(self) -> dict[str, Any]:
        graphs = {name: report.to_dict() for name, report in self.graphs.items()}
        together = {"picture" if self.picture else "answer": self.together.to_dict()} if self.together else {}
        return {"schema_version": SCHEMA_VERSION, "verdict": self.verdict, "graphs": graphs, **together}


def strict(data: Any) -> Any:
    """Replace each non-finite figure by None, and put the reason beside it as `KEY_reason`."""
    if isinstance(data, list | tuple):
        return [strict(item) for item in data]
    if not isinstance(data, dict):
        return None if isinstance(data, float) and not math.isfinite(data) else data
    result = {}
    for key, value in data.items():
        result[key] = strict(value)
        if value is not None and result[key] is None:
            result[f"{key}_reason"] = "undefined (NaN)" if math.isnan(value) else "infinite"
    return result


def by_graph(report: Report | FolderReport) -> dict[str, Report]:
    return report.graphs if isinstance(report, FolderReport) else {report.source: report}
