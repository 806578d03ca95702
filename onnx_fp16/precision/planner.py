"""Makes a plan from the static rules, the user's lists, and what running the model found."""

from __future__ import annotations

from functools import cached_property

from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.selection import Selection
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.precision import mixed
from onnx_fp16.precision.extremes import Extreme, find_extremes
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flow import Flow, Step
from onnx_fp16.precision.io_types import half_io
from onnx_fp16.precision.operators import LOOKUPS
from onnx_fp16.precision.plan import Findings, Keep, Plan
from onnx_fp16.precision.regions import join_regions
from onnx_fp16.precision.rules import apply_rules
from onnx_fp16.precision.weights import half_tensors

OFF = Keep("fp16 is off", "fp16 is off")


class Planner:
    """Plans one model. What does not depend on the findings is worked out once."""

    def __init__(self, model: ModelProto, config: OptimizationConfig, selection: Selection) -> None:
        self.config, self.selection = config, selection
        self.flow = Flow(model)
        self.facts = Facts(self.flow)
        self.half_io = half_io(self.flow, config)
        self.steps = [step for step in self.flow.steps if step.flexible]
        self.allowed = {step.key for step in self.steps if walk.key(step.node) in selection.allowed}
        self._warn_of_interface()

    @cached_property
    def extremes(self) -> list[Extreme]:
        return find_extremes(self.facts)

    @cached_property
    def static(self) -> dict[str, Keep]:
        """The steps that stay in fp32 whatever is measured."""
        if not self.config.fp16:
            return {step.key: OFF for step in self.steps}
        kept = apply_rules(self.facts)
        for extreme in self.extremes:
            if extreme.peak and extreme.stand_in is None:
                reason = f"a constant of {extreme.peak:.1e} reaches it; fp16 ends at 65504"
                kept |= {step.key: Keep("weight too large", reason, exact=True) for step in extreme.steps}
        for name in filter(self.facts.is_too_big, self.flow.inputs):
            reason = f"the default of {name!r} reaches {self.facts.stats[name].peak:.1e}; fp16 ends at 65504"
            kept |= {step.key: Keep("weight too large", reason) for step in self.flow.readers.get(name, ())}
        if self.config.weights_precision == "float32":
            keep = Keep("fp32 table", "reads rows of a table that weights_precision keeps in fp32")
            kept |= {step.key: keep for step in self.steps if self._table(step)}
        kept = {key: keep for key, keep in kept.items() if key not in self.allowed}
        for step in self.steps:
            if entry := self.selection.blocked.get(walk.key(step.node)):
                kept[step.key] = Keep("blocked", entry, exact=True)
        islands = mixed.islands(self.facts, kept)
        return kept | {key: keep for key, keep in islands.items() if key not in self.allowed}

    def plan(self, findings: Findings | None = None, join: bool = True) -> Plan:
        """Without `join`, cheap steps between fp32 ones stay in fp16, so that their error can be measured."""
        findings = findings or Findings()
        kept = dict(self.static)
        for key, keep in findings.kept.items():
            # What was measured says more than a rule does, unless the rule also keeps the weights.
            if key not in self.allowed and not (key in kept and kept[key].exact):
                kept[key] = keep
        kept |= self._unmasked(kept, findings)
        rescaled = {key: rescale for key, rescale in findings.rescaled.items() if key not in kept}
        if join:
            kept |= join_regions(self.facts, kept, rescaled, self.allowed, self.half_io)
        saturated = self._saturated(kept)
        stored = half_tensors(self.facts, self.config, kept, saturated, self.half_io, self.selection.blocked)
        # Reading rows of an fp16 table and widening those gives the same, and never widens the table.
        for step in self.steps:
            if step.key in kept and stored.get(self._table(step) or "") == 0:
                del kept[step.key]
        half_copies = self.config.weights_precision != "float32"
        return Plan(kept, rescaled, stored, saturated, self.half_io, half_copies)

    def _table(self, step: Step) -> str | None:
        return step.inputs[0] if step.op in LOOKUPS and self.flow.is_constant(step.inputs[0]) else None

    def _unmasked(self, kept: dict[str, Keep], findings: Findings) -> dict[str, Keep]:
        """Where measured values rule out fp16, a stand-in is too weak for them: keep the mask whole."""
        more: dict[str, Keep] = {}
        for extreme in self.extremes if self.config.fp16 else ():
            causes = (s for s in extreme.steps if s.key in kept and (s.key in findings.kept or s.op == "Clip"))
            if cause := next(causes, None):
                keep = Keep(
                    "mask beside fp32 values",
                    f"shares a mask with {walk.label(cause.node)!r}, which needs fp32",
                    exact=True,
                )
                more |= {s.key: keep for s in extreme.steps if s.key not in kept and s.key not in self.allowed}
        return more

    def _saturated(self, kept: dict[str, Keep]) -> dict[str, float]:
        strict = self.config.weights_precision == "float16"
        found: dict[str, float] = {}
        for extreme in self.extremes if self.config.fp16 or strict else ():
            in_half = any(step.flexible and step.key not in kept for step in extreme.steps)
            is_weight = any(name in self.flow.stored and self.flow.stored[name].size > 1 for name in extreme.sources)
            if extreme.stand_in and (in_half or (strict and is_weight)):
                found |= dict.fromkeys(filter(self.facts.is_too_big, extreme.sources), extreme.stand_in)
        return found

    def _warn_of_interface(self) -> None:
        for name in sorted(self.half_io.intersection(self.flow.stored)):
            if self.facts.is_too_big(name):
                warn(f"{name!r} is to be fp16 but holds {self.facts.stats[name].peak:.1e}, which is infinite there.")
        defaults = [
            name
            for name, stored in self.flow.stored.items()
            if stored.overridable
            and stored.size > 1
            and self.flow.types.get(name) == FLOAT
            and name not in self.half_io
        ]
        if defaults and self.config.fp16:
            warn(
                f"{len(defaults)} weights, such as {defaults[0]!r}, are also inputs that callers may feed, so they "
                "keep their type. --half-io GLOB or --no-keep-io-types converts them."
            )
