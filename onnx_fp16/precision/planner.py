"""Makes a plan from the static rules, the user's lists, and what running the model found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import COMPARISONS, LOOKUPS, ops
from onnx_fp16.graph.selection import Selection
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.precision import mixed
from onnx_fp16.precision.extremes import Extreme, find_extremes
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.io_types import half_io
from onnx_fp16.precision.partial_sums import parts_for
from onnx_fp16.precision.plan import Findings, Keep, Plan, Rescale
from onnx_fp16.precision.regions import join_regions
from onnx_fp16.precision.rules import apply_rules
from onnx_fp16.precision.rules.kernels import with_broken_kernel
from onnx_fp16.precision.rules.quantisation import RULE as QUANTISATION
from onnx_fp16.precision.split_products import assumes_tf32, can_be_split
from onnx_fp16.precision.weights import half_tensors, is_strict, splittable
from onnx_fp16.targets import Target

OFF = Keep("fp16 is off", "fp16 is off")
BLOCKED = "blocked"
"""The rule of a step that is on a block list."""

_ON_ONE_SCALE = COMPARISONS | ops("Add Sub Div Mod Min Max Clip")


class Planner:
    """Plans one model. What does not depend on the findings is worked out once."""

    def __init__(self, model: ModelProto, config: OptimizationConfig, selection: Selection, target: Target) -> None:
        self.config, self.selection = config, selection
        self.flow = Flow(model)
        self.facts = Facts(self.flow, target)
        self.half_io = half_io(self.flow, config)
        self.steps = [step for step in self.flow.steps if step in self.facts.flexible]
        """The steps whose precision is to be decided."""
        self.allowed = {step.key for step in self.steps if walk.key(step.node) in selection.allowed}
        """The steps that the user forces into the half type."""
        self._check_interface()

    @cached_property
    def splittable_products(self) -> frozenset[str]:
        """Empty unless the file is to run with TF32."""
        if not assumes_tf32(self.config, self.facts.target):
            return frozenset()
        return frozenset(
            step.key for step in self.steps if can_be_split(step) and step not in self.facts.quantised.products
        )

    @cached_property
    def extremes(self) -> list[Extreme]:
        return find_extremes(self.facts)

    @cached_property
    def _by_rule(self) -> dict[str, Keep]:
        kept = apply_rules(self.facts) | self._reached_by_large_constants() | self._lookups_in_fp32_tables()
        return self._unless_allowed(kept)

    @cached_property
    def static(self) -> dict[str, Keep]:
        """The steps that stay in fp32 whatever is measured."""
        if not self.config.fp16:
            return self.by_settings
        kept = self._by_rule | self.by_settings
        return self._with_whole_patterns(kept | self._unless_allowed(mixed.islands(self.facts, kept)))

    @cached_property
    def by_settings(self) -> dict[str, Keep]:
        """The steps that stay in fp32 because the user says so."""
        if not self.config.fp16:
            return {step.key: OFF for step in self.steps}
        entries = {step.key: self.selection.blocked.get(walk.key(step.node)) for step in self.steps}
        return {key: Keep(BLOCKED, entry, exact=True) for key, entry in entries.items() if entry}

    def plan(self, findings: Findings | None = None, join: bool = True) -> Plan:
        """Without `join`, cheap steps between fp32 ones stay in the half type, so that their error can be measured."""
        findings = findings or Findings()
        kept = dict(self.static)
        for key, keep in self._unless_allowed(findings.kept).items():
            # What was measured says more than a rule does, unless the rule also keeps the weights.
            if key not in kept or not kept[key].exact:
                kept[key] = keep
            if keep.all_digits or (key in self.static and self.static[key].all_digits):
                kept[key] = replace(kept[key], all_digits=True)
        kept = self._with_whole_patterns(kept | self._masks_beside_fp32(kept, findings))
        rescaled = {key: rescale for key, rescale in findings.rescaled.items() if key not in kept}
        if join:
            kept |= join_regions(self.facts, kept, rescaled, self.allowed, self.half_io)
        return self._with_storage(kept, rescaled, self._parts(findings.longest_sum))

    def _parts(self, longest: int | None) -> dict[str, int]:
        sums = self.facts.target.half_sums
        if not (sums and sums.longest):
            return {}
        free = (step for step in self.facts.terms if step in self.facts.flexible and step.key not in self.allowed)
        return {step.key: parts_for(self.facts, step, longest or sums.longest) for step in free}

    def _with_whole_patterns(self, kept: dict[str, Keep]) -> dict[str, Keep]:
        """A Cast between a DequantizeLinear and its product would keep the runtime from fusing the two."""
        keep = Keep(QUANTISATION, "a quantised weight and its product stay together in fp32", exact=True)
        for dequantiser, pattern in self.facts.quantised.weights.items():
            steps = [dequantiser, *pattern]
            if pattern and any(step.key in kept or step not in self.facts.flexible for step in steps):
                whole = {step.key: kept.get(step.key, keep) for step in steps if step in self.facts.flexible}
                kept |= self._unless_allowed({key: replace(each, exact=True) for key, each in whole.items()})
        return kept

    def replay(self, kept: Mapping[str, Keep], rescaled: Mapping[str, Rescale], parts: Mapping[str, int]) -> Plan:
        """The plan with these decisions, unless the settings say otherwise, or a weight or a kernel would fail."""
        broken = {step.key: keep for step, keep in with_broken_kernel(self.facts) if step in self.facts.flexible}
        needed = self._unless_allowed(broken | self._reached_by_large_constants()) if self.config.fp16 else {}
        for step in self.steps:
            if step.key in rescaled and (name := self._overflowing_operand(step, rescaled[step.key])):
                reason = f"{name!r} is too large for the scale in the plan; {self.facts.half.overflow_text}"
                needed[step.key] = Keep("weight too large", reason, exact=True)
        decided = needed | self._unless_allowed(kept) | self.by_settings
        for key in self.by_settings.keys() & kept.keys():
            decided[key] = replace(decided[key], all_digits=kept[key].all_digits)
        return self._with_storage(decided, {key: each for key, each in rescaled.items() if key not in decided}, parts)

    def _overflowing_operand(self, step: Step, rescale: Rescale) -> str | None:
        for position, name in enumerate(step.inputs):
            if name in self.flow.stored and self.flow.types.get(name) == FLOAT:
                peak = self.facts.stats[name].peak * 2.0 ** -rescale.shift_of_input(position)
                if peak > self.facts.half.largest:
                    return name
        return None

    def _with_storage(self, kept: dict[str, Keep], rescaled: Mapping[str, Rescale], parts: Mapping[str, int]) -> Plan:
        """Decide how each tensor is stored, which follows from where each step computes."""
        saturated = self._saturated(kept)
        stored = half_tensors(self.facts, self.config, kept, saturated, self.half_io, self.selection.blocked)
        exact = self._needed_exactly(kept) if is_strict(self.config) else self._small_exact_tables(kept)
        split = frozenset(exact - saturated.keys())
        stored = {name: shift for name, shift in stored.items() if name not in split}
        # Reading rows of a half-precision table and widening those gives the same, and never widens the table.
        for step in self.steps:
            if step.key in kept and stored.get(self._table(step)) == 0:
                del kept[step.key]
        half_copies = self.config.float_weights != "float32"
        products = frozenset(key for key in self.splittable_products if key in kept and kept[key].all_digits)
        parts = {key: count for key, count in parts.items() if count > 1 and key not in kept}
        return Plan(kept, rescaled, stored, saturated, self.half_io, half_copies, split, products, parts)

    def _needed_exactly(self, kept: Mapping[str, Keep]) -> set[str]:
        """The tensors that strict weights must not round. The rules name them even if all compute is in fp32."""
        keys = {key for found in (self._by_rule, kept) for key, keep in found.items() if keep.exact}
        readers = [
            step for step in self.steps if step.key in keys and walk.key(step.node) not in self.selection.blocked
        ]
        return splittable(self.facts, readers)

    def _small_exact_tables(self, kept: Mapping[str, Keep]) -> set[str]:
        """In parts, such a table keeps its digits, costs nothing, and leaves no fp32 weight in the file."""
        if not self.config.fp16 or self.config.float_weights:
            return set()
        exact = [step for step in self.steps if step.key in kept and kept[step.key].exact]
        chosen = (step for step in exact if kept[step.key].rule not in (BLOCKED, QUANTISATION, mixed.LEFT.rule))
        return splittable(self.facts, [step for step in chosen if self.facts.is_small_lookup(step)])

    def _unless_allowed(self, kept: Mapping[str, Keep]) -> dict[str, Keep]:
        return {key: keep for key, keep in kept.items() if key not in self.allowed}

    def _table(self, step: Step) -> str:
        """The constant that the step looks rows up in. Empty if there is none."""
        if step.op in LOOKUPS and self.flow.is_constant(step.inputs[0]):
            return step.inputs[0]
        return ""

    def _reached_by_large_constants(self) -> dict[str, Keep]:
        """The steps that need a value beyond the range, for which no smaller one can stand in."""
        facts = self.facts
        kept: dict[str, Keep] = {}
        for extreme in self.extremes:
            if extreme.peak and extreme.stand_in is None:
                reason = f"a constant of {extreme.peak:.1e} reaches it; {facts.half.overflow_text}"
                kept |= {step.key: Keep("weight too large", reason, exact=True) for step in extreme.steps}
                # What is compared with such a constant, or has it taken off, may be as large: a timestamp, for one.
                reason = f"its result meets a constant of {extreme.peak:.1e}; {facts.half.overflow_text}"
                met = [name for step in extreme.steps if step.op in _ON_ONE_SCALE for name in step.inputs]
                for step in self.flow.upstream(met, facts.is_plain_arithmetic):
                    if step in facts.flexible:
                        kept.setdefault(step.key, Keep("weight too large", reason, exact=True))
        for name in filter(facts.is_too_big, self.flow.inputs):
            reason = f"the default of {name!r} reaches {facts.stats[name].peak:.1e}; {facts.half.overflow_text}"
            kept |= {step.key: Keep("weight too large", reason) for step in self.flow.readers.get(name, ())}
        return kept

    def _lookups_in_fp32_tables(self) -> dict[str, Keep]:
        if self.config.float_weights != "float32":
            return {}
        keep = Keep("fp32 table", "reads rows of a table that weights_precision keeps in fp32")
        return {step.key: keep for step in self.steps if self._table(step)}

    def _masks_beside_fp32(self, kept: dict[str, Keep], findings: Findings) -> dict[str, Keep]:
        """Where measured values rule out the half type, a stand-in is too weak for them: keep the mask whole."""
        if not self.config.fp16:
            return {}
        more: dict[str, Keep] = {}
        for extreme in self.extremes:
            wide = [step for step in extreme.steps if step.key in kept]
            causes = [step for step in wide if step.key in findings.kept or step.op == "Clip"]
            if causes:
                reason = f"shares a mask with {walk.label(causes[0].node)!r}, which needs fp32"
                keep = Keep("mask beside fp32 values", reason, exact=True)
                more |= {step.key: keep for step in extreme.steps if step.key not in kept}
        return self._unless_allowed(more)

    def _saturated(self, kept: dict[str, Keep]) -> dict[str, float]:
        """The masks that must be stored in the half type, each with its stand-in."""
        strict = is_strict(self.config)
        if not self.config.fp16 and not strict:
            return {}
        found: dict[str, float] = {}
        for extreme in self.extremes:
            is_read_in_half = any(step in self.facts.flexible and step.key not in kept for step in extreme.steps)
            is_weight = any(name in self.flow.stored and self.flow.stored[name].size > 1 for name in extreme.sources)
            if extreme.stand_in and (is_read_in_half or (strict and is_weight)):
                found |= dict.fromkeys(filter(self.facts.reaches_the_limit, extreme.sources), extreme.stand_in)
        return found

    def _check_interface(self) -> None:
        for name in sorted(self.half_io.intersection(self.flow.stored)):
            if self.facts.is_too_big(name):
                peak, label = self.facts.stats[name].peak, self.facts.half.label
                raise InputError(
                    f"{name!r} is to be {label} but holds {peak:.1e}, which is infinite there. Leave it out of "
                    "--half-io, and name the other inputs and outputs there in place of --no-keep-io-types."
                )
        defaults = []
        for name, stored in self.flow.stored.items():
            is_weight = stored.size > 1 and self.flow.types.get(name) == FLOAT
            if is_weight and stored.overridable and name not in self.half_io:
                defaults.append(name)
        if defaults and self.config.fp16:
            warn(
                f"{len(defaults)} weights, such as {defaults[0]!r}, are also inputs that callers may feed, so they "
                "keep their type. --half-io GLOB or --no-keep-io-types converts them."
            )
