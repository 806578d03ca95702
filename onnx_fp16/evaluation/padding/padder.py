"""Pads one model's batches, and runs the model to show that this changes nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from onnx_fp16.errors import InputError, RunError, warn
from onnx_fp16.evaluation.padding.axes import Axis, Place, Wanted, sequence_axes
from onnx_fp16.evaluation.padding.fill import Cuts, Fill, cut, extended, fills, growth
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.operators import ops
from onnx_fp16.interface import Interface
from onnx_fp16.interface.padding import Padding
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel
from onnx_fp16.targets import HalfType
from onnx_fp16.verification.compare.error import Terms, difference

MULTIPLE = 8
# Longer rows are summed in another order, which shows in the last bits.
_TOLERANCE, _HALF_TOLERANCE, _FLOOR = 1e-4, 4e-3, 1e-5
_LEAKY = ops("ReduceMax ReduceMin MaxPool GlobalMaxPool ArgMax ArgMin TopK Conv ConvTranspose AveragePool")
"""They can ignore padding in one batch and not the next: zero beats negatives, and a window overhangs a full row."""


@dataclass(frozen=True)
class Extension:
    axis: Axis
    extra: int
    fill: Fill


@dataclass(frozen=True)
class PaddingPlan:
    extensions: list[Extension]
    cuts: Cuts


@dataclass(frozen=True)
class _Proof:
    """The model ignores what the padding holds, and these output axes grow with it, one for one."""

    fill: Fill
    growing: frozenset[tuple[str, int]]
    longest: int
    """A longer batch is checked again, since it may pass the model's last position."""


class _Harmful(Exception):
    pass


class Padder:
    """Remembers what it has shown, so that most batches cost no run."""

    def __init__(self, flow: Flow, half: HalfType, roles: Mapping[str, str]) -> None:
        self.interface = Interface(flow, roles)
        self._tolerance = _HALF_TOLERANCE if half.tensor_type in flow.types.values() else _TOLERANCE
        self._is_provable = not any(
            step.op in _LEAKY and "float" in flow.types.get(step.inputs[0], "") for step in flow.steps
        )
        self._proofs: dict[tuple[Place, ...], _Proof] = {}
        self._refused: set[tuple[tuple[Place, ...], int | None]] = set()
        """With the length that the model does not take, or None if padding changes its outputs."""

    def plan(self, feed: Feed, run: RunModel, wanted: Wanted | None = None, multiple: int = MULTIPLE) -> PaddingPlan:
        """An axis that fails the check is left as it is, or is an error if it was asked for."""
        extras = {
            axis: extra
            for axis in sequence_axes(self.interface, feed, wanted)
            if (extra := -axis.size % multiple)
            and (wanted is not None or not self._refused & {(axis.places, None), (axis.places, axis.size + extra)})
        }
        if all(self._is_proven(axis, extra) for axis, extra in extras.items()):
            cuts: Counter[tuple[str, int]] = Counter()
            for axis, extra in extras.items():
                cuts.update(dict.fromkeys(self._proofs[axis.places].growing, extra))
            return PaddingPlan(
                [Extension(axis, extra, self._proofs[axis.places].fill) for axis, extra in extras.items()], cuts
            )
        try:
            expected = run(feed)
        except RunError as error:
            raise InputError(f"The model does not run on this feed: {error}.") from None
        plan = PaddingPlan([], {})
        for axis, extra in extras.items():
            try:
                plan = self._with(plan, axis, extra, feed, expected, run)
            except (_Harmful, RunError) as error:
                cause = f"it changes {error}" if isinstance(error, _Harmful) else f"the model fails on it: {error}"
                if wanted is not None:
                    raise InputError(f"Cannot pad {axis} to {axis.size + extra}: {cause}.") from None
                self._refused.add((axis.places, None if isinstance(error, _Harmful) else axis.size + extra))
                warn(f"Not padding {axis} to {axis.size + extra}: {cause}.")
        return plan

    def apply(self, extensions: list[Extension], feed: Feed) -> Feed:
        for extension in extensions:
            feed = extended(feed, extension.axis, extension.extra, extension.fill, self.interface)
        return feed

    def _is_proven(self, axis: Axis, extra: int) -> bool:
        return axis.places in self._proofs and axis.size + extra <= self._proofs[axis.places].longest

    def _with(
        self, plan: PaddingPlan, axis: Axis, extra: int, feed: Feed, expected: Outputs, run: RunModel
    ) -> PaddingPlan:
        """The plan with one more axis, under the first fill that leaves the outputs as they were."""
        harms = []
        for fill in fills(axis, self.interface):
            extensions = [*plan.extensions, Extension(axis, extra, fill)]
            try:
                cuts = self._compare(feed, expected, self.apply(extensions, feed), run)
            except _Harmful as harm:
                harms.append(harm)
                continue
            self._prove(extensions[-1], Counter(cuts) - Counter(plan.cuts), feed, expected, run)
            return PaddingPlan(extensions, cuts)
        raise harms[0]

    def _prove(self, extension: Extension, grown: Cuts, feed: Feed, expected: Outputs, run: RunModel) -> None:
        """Zeros can be harmless by luck, so try noise. Without a proof, every batch is checked."""
        if not self._is_provable or any(amount != extension.extra for amount in grown.values()):
            return
        proof = _Proof(extension.fill, frozenset(grown), extension.axis.size + extension.extra)
        known = self._proofs.get(extension.axis.places)
        if known and (known.fill, known.growing) == (proof.fill, proof.growing):
            self._proofs[extension.axis.places] = max(known, proof, key=lambda each: each.longest)
            return
        other = extension.extra + 3  # Another amount shows an output that grows by a stride.
        try:
            noisy = extended(feed, extension.axis, other, extension.fill, self.interface, noisy=True)
            if self._compare(feed, expected, noisy, run) == dict.fromkeys(grown, other):
                self._proofs[extension.axis.places] = proof
        except (_Harmful, RunError):
            return

    def _compare(self, feed: Feed, expected: Outputs, padded: Feed, run: RunModel) -> Cuts:
        outputs = run(padded)
        cuts = growth(expected, outputs)
        counted = None
        for name, value in cut(outputs, cuts).items():
            found = difference(expected[name], value, Terms(_FLOOR))
            if found.relative_l2 > self._tolerance:  # It may differ only where the feed had padding already.
                if counted is None:
                    counted = Padding(self.interface.inputs, run, [(padded.copy, outputs.copy)]).counted(feed, expected)
                found = difference(expected[name], value, Terms(_FLOOR, counted=counted.get(name)))
            if found.relative_l2 > self._tolerance:
                raise _Harmful(f"the output {name!r} ({found.cause})")
        return cuts
