"""Finds a model's states: the outputs that come back as inputs in the next step.

No file says so, and many a model returns a tensor of its input's shape without being recurrent. So a pair is looked
for in the graph, confirmed by the shapes on the samples, and counts as certain only on evidence of one of these kinds:

- The user says that the input is a state.
- It is a key-value cache, or the output is the input with something appended that the model also reads.
- It goes into a recurrent operator as the initial state, and comes out as the final one.
- The output is the input times a factor below one, plus something new, as in a running average.
- Its names agree, as `state` and `state_out` do, and the names or the graph speak of a state.

Other pairs that keep much of their input are guesses. Drift fails the check for those too, unless the user says that
the input is only data.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_fp16.errors import InputError, RunError
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.io import has_word, words
from onnx_fp16.graph.operators import MATRIX, MOVES, ops
from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel

Shapes = Mapping[str, tuple[int, ...]]
"""Of the inputs and outputs on one sample."""

_PASSING = MOVES | ops("Cast")
_CARRYING = _PASSING | ops("Add Sub Sum Mul Div Neg Max Min Clip")
_RECURRENT = ops("LSTM GRU RNN")
_FIRST_STATE_INPUT = 5  # Of a recurrent operator. Its states come out in the same order, from output 1 on.

_DIRECTIONS = re.compile(r"in(put|itial)?|out(put)?|new|next|old|prev(ious)?|past|present|updated|final|last")
_STATE_WORDS = ("state", "states", "cache", "caches", "mem", "mems", "memory", "hidden", "running")
_CELL_STATE = re.compile(r"[hc]\d*n?")
_LEAST_GAIN = 0.3  # A model that keeps less of its state builds no error up.
_MOST_TRIED_INPUTS = 16  # Each costs a run.


@dataclass(frozen=True)
class State:
    input: str
    output: str
    is_certain: bool
    grows: bool = False
    """Whether it is a cache, which gets longer with each step."""
    is_internal: bool = False
    """Whether it only serves other outputs. An LSTM's cell can drift far while it is saturated, and do no harm."""


def find_states(
    flow: Flow, interface: Interface, shapes: Sequence[Shapes], run: RunModel, feed: Feed, outputs: Outputs
) -> list[State]:
    """`shapes` has an entry for each sample. `feed` is one of them, and `outputs` is what `run` gives for it."""
    inputs, cache = interface.inputs, interface.cache
    results = [name for name, value in outputs.items() if isinstance(value, np.ndarray) and name not in feed]
    states = [
        State(past, present, True, grows=True, is_internal=True)
        for past, present in cache.items()
        if past in interface.tensors and present in results
    ]

    ranked: list[tuple[tuple[bool, bool, float], State]] = []
    tried = 0
    for spec in inputs:
        if not _may_be_state(spec) or not isinstance(feed.get(spec.name), np.ndarray):
            continue
        fitting = [name for name in results if name not in cache.values() and outputs[name].dtype == spec.dtype]
        fitting = [name for name in fitting if all(_fits(spec, name, each) for each in shapes)]
        if not fitting:
            continue
        paths = _Paths(flow, spec.name)
        found: list[tuple[float, State]] = []
        undecided = []
        for name in filter(paths.reached.__contains__, fitting):
            grows = any(each[spec.name] != each[name] for each in shapes)
            if state := _from_graph(paths, name, grows):
                found.append((1.0, state))
            elif not grows:
                undecided.append(name)
            if spec.role is Role.STATE:  # Whichever output shows more of being its pair ranks above this.
                found.append((0.0, State(spec.name, name, True, grows, is_internal=name not in paths.carried)))
        if undecided and tried < _MOST_TRIED_INPUTS:
            tried += 1
            found += _from_response(paths, undecided, run, feed, outputs)
        for gain, state in found:
            state = replace(state, is_certain=state.is_certain or spec.role is Role.STATE)
            ranked.append(((state.is_certain, _names_agree(state.input, state.output), min(gain, 1.0)), state))

    # Each name serves one pair, and unless the user says otherwise, some input must be left to bring new data.
    declared = {spec.name for spec in inputs if spec.role is Role.STATE}
    drivers = {spec.name for spec in inputs if spec.role is Role.IDS or spec.is_data} - declared
    for _, state in sorted(ranked, key=lambda entry: (entry[1].input in declared, entry[0]), reverse=True):
        is_free = all(state.input != taken.input and state.output != taken.output for taken in states)
        if is_free and (drivers - {state.input} or state.input in declared):
            states.append(state)
            drivers.discard(state.input)
    if unpaired := declared - {state.input for state in states}:
        raise InputError(
            f"--input-role: {min(unpaired)!r} cannot be a state, because no output of its type and shape depends on it."
        )
    return states


def _may_be_state(spec: Input) -> bool:
    if spec.is_declared and spec.is_data:
        return spec.role is Role.STATE
    return spec.dtype.kind in "fiu" and spec.role not in (Role.CACHE, Role.IDS, Role.MASK)


class _Paths:
    """How far one input gets through the graph, by several kinds of path."""

    def __init__(self, flow: Flow, source: str) -> None:
        self.flow, self.source = flow, source
        self.reached = self.through(None, [source])
        self.moved = self.through(_PASSING, [source])
        self.carried = self.through(_CARRYING, [source])

    def through(self, allowed: frozenset[str] | None, values: list[str]) -> set[str]:
        def passes(step: Step, value: str) -> bool:
            is_divisor = step.op == "Div" and value != step.inputs[0]
            return value in step.data and (allowed is None or (step.op in allowed and not is_divisor))

        return {*values, *(name for step in self.flow.downstream(values, passes) for name in step.outputs)}

    def readers(self, values: set[str]) -> Iterator[tuple[Step, str]]:
        for value in values:
            yield from ((step, value) for step in self.flow.readers.get(value, ()) if value in step.data)

    def is_only_carried_to(self, output: str) -> bool:
        """Whether no matrix product of the input goes into the output, as one does in a residual block."""
        products = [step.key for step, _ in self.readers(self.reached) if step.op in MATRIX]
        return output in self.carried and output not in self.through(None, products)


def _fits(spec: Input, output: str, shapes: Shapes) -> bool:
    """Whether the output has the input's shape, or is longer along one dynamic axis."""
    given, returned = shapes[spec.name], shapes[output]
    if len(given) != len(returned) or len(given) != len(spec.shape):
        return False
    differing = [axis for axis in range(len(given)) if given[axis] != returned[axis]]
    if len(differing) != 1:
        return not differing
    (axis,) = differing
    return given[axis] < returned[axis] and not isinstance(spec.shape[axis], int)


def _from_graph(paths: _Paths, output: str, grows: bool) -> State | None:
    """The pair, if the graph alone shows that it is one."""
    source = paths.source
    for step, value in paths.readers(paths.moved):
        if step.op == "Concat" and output in (appended := paths.through(_PASSING, [step.key])):
            if any(reader.op not in _PASSING for reader, _ in paths.readers(appended)):
                return State(source, output, True, grows=grows, is_internal=True)
        elif step.op in _RECURRENT and not grows and value in step.inputs[_FIRST_STATE_INPUT:]:
            at = step.inputs.index(value, _FIRST_STATE_INPUT) - _FIRST_STATE_INPUT + 1
            if output in paths.through(_PASSING, step.outputs[at : at + 1]):
                return State(source, output, True, is_internal=True)
    if grows or not _names_agree(source, output):
        return None
    if output in paths.carried or has_word(source, *_STATE_WORDS) or _CELL_STATE.fullmatch(_stem(source)):
        return State(source, output, True, is_internal=output not in paths.carried)
    return None


def _from_response(
    paths: _Paths, candidates: list[str], run: RunModel, feed: Feed, outputs: Outputs
) -> Iterator[tuple[float, State]]:
    """The pairs that keep much of a change to their input, each with the share that it keeps."""
    source, values = paths.source, feed[paths.source]
    if not values.size or not np.isfinite(values).all():
        return
    step = 1 if values.dtype.kind != "f" else 0.1 * (float(np.abs(values).max()) or 1.0)
    changed = np.asarray(values + step * np.random.default_rng(0).integers(1, 3, values.shape), values.dtype)
    try:
        responses = run(feed | {source: changed})
    except RunError:
        return
    change = np.linalg.norm(np.ravel(changed.astype(float) - values))
    for name in candidates:
        if responses[name].shape != outputs[name].shape:
            continue
        gain = float(np.linalg.norm(np.ravel(responses[name].astype(float) - outputs[name])) / change)
        is_only_carried = paths.is_only_carried_to(name)
        # With one output, a model that computes on the input is far more often a plain network than a cell.
        if _LEAST_GAIN <= gain <= 1.5 and (is_only_carried or len(outputs) > 1 or _names_agree(source, name)):
            decays = is_only_carried and 0.9 <= gain < 1 - 1e-5
            yield gain, State(source, name, decays, is_internal=name not in paths.carried)


def _stem(name: str) -> str:
    """The name without the words that say which way a state goes."""
    return "".join(word for word in words(name) if not _DIRECTIONS.fullmatch(word))


def _names_agree(given: str, returned: str) -> bool:
    """As for `state` and `stateN`, `h0` and `hn`, or `in_cache_3` and `out_cache_3`."""
    first, second = _stem(given), _stem(returned)
    has_letters = bool(first.strip("0123456789"))
    return has_letters and not {first, first.removesuffix("0")}.isdisjoint({second, second.removesuffix("n")})
