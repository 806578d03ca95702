"""Runs a model so that its outputs can be compared: in real or simulated half precision, with its noise fixed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial

from onnx import ModelProto

from onnx_fp16.graph import edit, types
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.passes.folding import fold_constants
from onnx_fp16.runtime.executor import Closing, Executor, Session
from onnx_fp16.runtime.feeds import Feed, Outputs, Steps, declared_types, one_at_a_time, retyped
from onnx_fp16.runtime.groups import run_in_groups, run_quick_ones_in_groups
from onnx_fp16.runtime.portable import portable
from onnx_fp16.runtime.segmented import Program, SegmentedSession
from onnx_fp16.runtime.tables import SparseTables
from onnx_fp16.runtime.weights import multiply_without_transposing
from onnx_fp16.simulation import tf32
from onnx_fp16.simulation.adapters import spell_out, widen_interface
from onnx_fp16.simulation.noise import fix_noise
from onnx_fp16.simulation.rounding import simulate
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.scratch import Scratch, scratch_space
from onnx_fp16.storage.tensors import byte_size
from onnx_fp16.targets import Target

Instrument = Callable[[ModelProto], None]
"""Edits a graph that is about to run, in which values still have their names."""

_MOST_FOLDED_BYTES = 32 * 2**20


class Runner(Closing):
    """On the CPU provider, it runs the model's simulation. It takes floats of any precision as inputs."""

    def __init__(
        self,
        model: ModelProto,
        executor: Executor,
        target: Target,
        scratch: Scratch,
        *,
        seeds: Mapping[str, int] | None = None,
        instrument: Instrument | None = None,
    ) -> None:
        is_simulated = executor.provider == "cpu"
        prepared = simulate(model, target, executor.steps_sums) if is_simulated else edit.copy(model)
        self.is_random = fix_noise(prepared, seeds or {})
        if is_simulated and executor.tf32:
            tf32.round_factors(prepared, frozenset(step.key for step in tf32.fp32_products(Flow(model))))
        if instrument:
            instrument(prepared)
        if is_simulated:
            spell_out(prepared, target)
            multiply_without_transposing(prepared)
        if not target.half.is_native:
            widen_interface(prepared, target.half)
        self._tables = SparseTables(prepared, executor, scratch)

        self._declared_inputs = declared_types(model)
        self._prepared_inputs = declared_types(prepared)
        half = target.half.tensor_type
        self._half_outputs = {
            value.name: half
            for value in model.graph.output
            if types.spell(value.type) == half and target.half.is_native
        }

        self._program = Program(prepared, executor, scratch, self._tables.names)
        self._session = self._program.open()
        self._has_run = False
        self._prepared, self._executor = prepared, executor
        self._folded: Session | None = None
        self._held = ExitStack()
        self.cpu_nodes = self._session.cpu_nodes

    def run(self, feed: Feed, names: list[str] | None = None, time_limit: float | None = None) -> Outputs:
        feed = self._as_taken(feed)
        has_new_rows = self._tables.fill(feed)
        # A generator moves on with each run, and every sample must get the same noise in any order.
        has_drawn_noise = self.is_random and self._has_run
        if has_new_rows or has_drawn_noise or not self._session.is_alive:
            self._session.close()
            self._session = self._program.open()
        self._has_run = True
        return retyped(self._session.run(feed, names, time_limit), self._half_outputs)

    @property
    def is_in_segments(self) -> bool:
        """Then each run reads all the weights anew, so it pays to run many feeds together."""
        return isinstance(self._session, SegmentedSession) and not self.is_random

    def run_each(self, feeds: Iterable[Feed], names: list[str] | None = None) -> Iterator[Outputs]:
        run = partial(self.run, names=names)
        if self.is_in_segments:
            return run_in_groups(run, partial(self.run_together, states={}, names=names), feeds)
        # A custom operator may not bear two threads, and the others need a new session between two feeds.
        if self._executor.provider != "cpu" or self._executor.op_libraries or self.is_random or self._tables.names:
            return map(run, feeds)
        return run_quick_ones_in_groups(run, partial(self._run_side_by_side, names=names), feeds)

    def _run_side_by_side(self, feeds: list[Feed], names: list[str] | None) -> list[Outputs]:
        assert isinstance(self._session, Session)
        results = self._session.run_side_by_side(list(map(self._as_taken, feeds)), names)
        return [retyped(outputs, self._half_outputs) for outputs in results]

    def run_together(self, feeds: Sequence[Feed], states: Mapping[str, str], names: list[str] | None) -> list[Outputs]:
        """As `SegmentedSession.run_together`. Only for a runner that `is_in_segments`."""
        assert isinstance(self._session, SegmentedSession)
        feeds = [self._as_taken(feed) for feed in feeds]
        for feed in feeds:
            self._tables.fill(feed)
        return [retyped(outputs, self._half_outputs) for outputs in self._session.run_together(feeds, states, names)]

    def run_steps(self, feed: Feed, steps: Steps) -> tuple[Feed, list[Outputs]]:
        session = self._session_for_steps()
        if session is None:
            return one_at_a_time(self.run, feed, steps)
        taken = {id(change): self._as_taken(change) for change in steps.changes if change}
        changes = [taken.get(id(change)) for change in steps.changes]
        feed, recorded = session.run_steps(self._as_taken(feed), steps._replace(changes=changes))
        return feed, [retyped(outputs, self._half_outputs) for outputs in recorded]

    def _as_taken(self, feed: Feed) -> Feed:
        """The simulation takes a sequence of halves as one of floats, but their values must be rounded all the same."""
        return retyped(retyped(feed, self._declared_inputs), self._prepared_inputs)

    def _session_for_steps(self) -> Session | None:
        """For a small model, most of a simulated step is the widening of its weights. Here that is done only once."""
        if not self._may_fold:
            return None
        if not (self._folded and self._folded.is_alive):
            model, scratch = edit.copy(self._prepared), self._held.enter_context(scratch_space())
            fold_constants(Context(model, frozenset(), scratch), only_for_running=True)
            prune(model)
            self._folded = self._held.enter_context(self._executor.open(portable(model, scratch)))
        return self._folded

    @cached_property
    def _may_fold(self) -> bool:
        is_small = sum(byte_size(tensor) for tensor, _ in all_tensors(self._prepared)) <= _MOST_FOLDED_BYTES
        return self._executor.provider == "cpu" and is_small and not (self.is_random or self._tables.names)

    def close(self) -> None:
        self._held.close()
        self._session.close()
        self._tables.close()
