"""Matches the rows of two models after TopK, ArgMax, NonMaxSuppression or a threshold, where near ties changed them.

A near tie reorders or drops rows, and an output can look wholly wrong for it. So the reference is run again, and is
made to select what the candidate selected, but only in the rows where its own scores nearly made that choice. Its
outputs are then held to the tolerance as usual.

For example, the reference scores two boxes 0.7001 and 0.7000, and the candidate, which cannot tell them apart,
returns the second first. Forced to do the same, the reference returns the same rows. The invariant is that the
candidate supplies only indices: every value that it is compared with, and every scale, comes from the fp32 model.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import MOVES, SIZES, ops
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel
from onnx_fp16.samples.scenario import Scenario
from onnx_fp16.targets import HalfType
from onnx_fp16.verification.compare.choices import THRESHOLDS, Accepted, Operands, Scale, accept, scale_of
from onnx_fp16.verification.compare.profile import Masks

_SELECTING = ops("TopK ArgMax ArgMin NonMaxSuppression")
_LOGIC = MOVES | ops("And Or Not Cast")


def selecting_steps(flow: Flow, half: HalfType) -> list[Step]:
    """Only those of the main graph, whose inputs can be fed and whose values can be returned."""
    found = []
    for step in flow.steps:
        if step.op in THRESHOLDS:
            selects = _drops_items(flow, step)
        else:
            selects = step.op in _SELECTING and (step.op != "TopK" or walk.opset(flow.model) >= 11)
        if not selects or flow.home.get(step.key) is not flow.model.graph:
            continue
        if flow.types.get(step.inputs[0]) in (types.FLOAT, half.tensor_type):
            found.append(step)
    return found


def _drops_items(flow: Flow, threshold: Step) -> bool:
    """Whether the comparison decides which rows go on, or which elements of an output are filled."""
    logic = flow.downstream(threshold.outputs, lambda later, read: later.op in _LOGIC and read in later.data)
    for flag in (threshold.key, *(later.key for later in logic)):
        for reader in flow.readers.get(flag, ()):
            fills_output = (
                reader.op == "Where" and reader.key in flow.outputs and any(map(flow.is_constant, reader.data))
            )
            if fills_output or reader.op in ("NonZero", "Compress"):
                return True
    return False


def counterparts(ours: list[Step], candidate: Flow, half: HalfType) -> list[Step]:
    """The candidate's step for each of the reference's. Empty unless both models select in the same way."""
    theirs = selecting_steps(candidate, half)
    by_name = {walk.label(step.node): step for step in theirs}
    if all(walk.label(step.node) in by_name for step in ours):
        theirs = [by_name[walk.label(step.node)] for step in ours]
    if [_settings(step.node) for step in ours] != [_settings(step.node) for step in theirs]:
        return []
    return theirs


def before_selections(flow: Flow, selecting: list[Step]) -> list[Step]:
    """The steps whose values the choices depend on."""
    return flow.upstream([step.key for step in selecting], lambda step: step.op not in SIZES, lambda step: step.inputs)


def rounds_only_later(candidate: Flow, selecting: list[Step], half: HalfType) -> bool:
    """Whether the candidate has half-precision values, but makes its choices without any."""
    values = {name for step in before_selections(candidate, selecting) for name in step.inputs}
    halves = {name for name, spelled in candidate.types.items() if half.name in spelled}
    return bool(halves) and halves.isdisjoint(values)


def _settings(node: NodeProto) -> tuple[str, list[bytes]]:
    return node.op_type, sorted(attribute.SerializeToString() for attribute in node.attribute)


def return_also(model: ModelProto, names: Sequence[str]) -> None:
    returned = {value.name for value in model.graph.output}
    for name in dict.fromkeys(names):
        if name and name not in returned:
            model.graph.output.append(helper.make_empty_tensor_value_info(name))


def operand_names(steps: list[Step]) -> list[str]:
    return [name for step in steps for name in step.inputs]


def take_choices_from_inputs(model: ModelProto, steps: list[Step]) -> None:
    """Make the reference take each choice from an input. It also returns its own, and what it made that from."""
    return_also(model, operand_names(steps))
    build = edit.Builder(model)
    choices = {step.outputs[-1] for step in steps}
    for node in model.graph.node:
        build.add(node)
        choice = node.output[-1]
        if choice not in choices:
            continue
        element = TensorProto.BOOL if node.op_type in THRESHOLDS else TensorProto.INT64
        model.graph.input.append(helper.make_tensor_value_info(_forced(choice), element, None))
        build("Identity", _forced(choice), output=choice)
        if node.op_type == "TopK":
            axis = walk.attribute(node, "axis", -1)
            build("GatherElements", node.input[0], _forced(choice), axis=axis, output=node.output[0])
        node.output[:] = map(_own, list(node.output))
        model.graph.output.append(helper.make_empty_tensor_value_info(_own(choice)))
    edit.set_nodes(model.graph, build.take())


def _forced(choice: str) -> str:
    return f"{choice}:forced"


def _own(choice: str) -> str:
    return f"{choice}:own"


def _operands(step: Step, outputs: Outputs) -> Operands:
    return [outputs[name] if name else None for name in step.inputs]


def pooled_scales(steps: list[Step], runs: Sequence[Outputs], masks_in: Callable[[str], Masks]) -> dict[Step, Scale]:
    """`runs` holds what the steps read on each sample."""
    return {
        step: scale_of(step, [_operands(step, outputs) for outputs in runs], partial(masks_in, step.inputs[0]))
        for step in steps
    }


@dataclass
class Excused:
    """The near ties that were excused at one step."""

    count: int = 0
    total: int = 0
    crowding: float = 0.0

    def add(self, accepted: Accepted) -> None:
        self.count += accepted.changed
        self.total += accepted.total
        self.crowding = max(self.crowding, accepted.crowding)


@dataclass(frozen=True)
class Matcher:
    """Runs a candidate, and then the reference with the candidate's choices."""

    run_candidate: RunModel
    their_choices: list[str]
    """The values in which the candidate also returns its choices."""
    run_forced: RunModel
    """The reference, after `take_choices_from_inputs`."""
    steps: list[Step]
    tolerances: Mapping[Step, float]
    """For each step, the tightest among the outputs that its choice reaches."""
    masks_in: Callable[[str], Masks]

    def play(
        self, scenario: Scenario, feed: Feed, scales: dict[Step, Scale] | None, excused: dict[Step, Excused]
    ) -> tuple[Outputs, Outputs]:
        """What the reference gives, and what the candidate gives. The near ties are added to `excused`.

        Without `scales`, they are taken from each run alone.
        """
        choices_by_run: deque[list[np.ndarray]] = deque()

        def run_candidate(values: Feed) -> Outputs:
            outputs = self.run_candidate(values)
            choices_by_run.append([outputs[name] for name in self.their_choices])
            return outputs

        actual = scenario.play(run_candidate, feed)
        expected = scenario.play(lambda values: self._follow(values, choices_by_run.popleft(), scales, excused), feed)
        return expected, actual

    def selects_alike(self, feed: Feed) -> bool:
        """Whether the reference makes every choice as the candidate does."""
        outputs = self.run_candidate(feed)
        names = [step.outputs[-1] for step in self.steps]
        theirs = {name: outputs[their_name] for name, their_name in zip(names, self.their_choices, strict=True)}
        ours = self.run_forced(feed | {_forced(name): choice for name, choice in theirs.items()})
        return all(np.array_equal(ours[_own(name)], choice) for name, choice in theirs.items())

    def _follow(
        self, feed: Feed, choices: list[np.ndarray], scales: dict[Step, Scale] | None, excused: dict[Step, Excused]
    ) -> Outputs:
        forced = {_forced(step.outputs[-1]): choice for step, choice in zip(self.steps, choices, strict=True)}
        outputs = self.run_forced(feed | forced)
        for step, theirs in zip(self.steps, choices, strict=True):
            operands, own = _operands(step, outputs), outputs[_own(step.outputs[-1])]
            scale = (scales or pooled_scales([step], [outputs], self.masks_in))[step]
            accepted = accept(step, operands, own, theirs, scale, self.tolerances[step])
            excused[step].add(accepted)
            if not np.array_equal(accepted.choice, theirs):  # The later steps must see what the reference chose.
                forced[_forced(step.outputs[-1])] = accepted.choice
                outputs = self.run_forced(feed | forced)
        return outputs


def nothing_excused() -> dict[Step, Excused]:
    return defaultdict(Excused)
