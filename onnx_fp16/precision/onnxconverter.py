"""Carries out a plan with onnxconverter-common, and corrects the types that it leaves behind.

This bridge is frozen. It serves float16 on the `cuda` target, and gets no other features.
"""

from __future__ import annotations

import warnings

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnx_fp16.errors import InputError
from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import CONTROL, SIZES
from onnx_fp16.graph.order import sort_scopes
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.casts import simplify_casts
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.passes.duplicates import merge_duplicates
from onnx_fp16.graph.passes.identities import bypass_identities
from onnx_fp16.graph.stored import stored_tensors
from onnx_fp16.precision.apply import declare, name_half_output, saturate
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Plan
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.storage.writer import MAX_INLINE_BYTES, in_memory, stored_size
from onnx_fp16.targets import CUDA, Target

_SMALLEST = 2.0**-24  # Left at its defaults the library clamps weights to between 1e-7 and 1e4.


def apply_with_library(model: ModelProto, plan: Plan, target: Target, scratch: Scratch) -> ModelProto:
    from onnxconverter_common import float16

    if target is not CUDA:
        raise InputError("onnxconverter-common converts only to float16, for CUDA. Use --converter native.")
    if stored_size(model) > MAX_INLINE_BYTES:
        raise InputError("onnxconverter-common converts no model above 2 GB. Use --converter native.")
    flow = Flow(edit.copy(model))
    facts = Facts(flow, target)
    saturate(facts, plan, scratch)
    planned = _PlannedTypes(facts, plan)
    halved = {planned.results.get(name, name) for name, shift in plan.half_tensors.items() if not shift}
    exact = {name: stored for name, stored in stored_tensors(flow.model).items() if name not in halved}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # One for each tensor with a subnormal in it.
            converted = float16.convert_float_to_float16(
                in_memory(flow.model),
                _SMALLEST,
                target.half.largest,
                op_block_list=[],
                node_block_list=planned.blocked,
                check_fp16_ready=False,
            )
    except Exception as error:  # It raises whatever its own code runs into.
        raise InputError(f"onnxconverter-common fails on this model: {error!r}. Use --converter native.") from None
    # It stores a tensor as its readers compute, which is wrong for Resize's scales and wasteful for weights.
    for name, stored in stored_tensors(converted).items():
        if name in exact:
            stored.tensor.CopyFrom(exact[name].tensor)
        elif stored.tensor.data_type == TensorProto.FLOAT:
            tensors.convert(stored.tensor, TensorProto.FLOAT16)
    planned.enforce(converted)
    context = Context(converted, frozenset(), scratch)
    for tidy in (simplify_casts, bypass_identities, merge_duplicates):
        tidy(context)
    prune(converted)
    target.guard_against_rewrites(converted, target.half)
    for tensor, may_refer in all_tensors(converted):
        if may_refer:
            scratch.spill(tensor)
    return ModelProto.FromString(converted.SerializeToString())


class _PlannedTypes:
    """The precision that the plan gives each input of each node, by node name, which the library keeps."""

    def __init__(self, facts: Facts, plan: Plan) -> None:
        self.facts, flow = facts, facts.flow
        self.model, self.names = flow.model, edit.Names.of(flow.model)
        taken = {""}
        for node in walk.nodes(self.model.graph):
            node.name = self.names.fresh(node.op_type) if node.name in taken else node.name
            taken.add(node.name)
        floats = {name for name, found in flow.types.items() if found == types.FLOAT}
        self.declared = {name: name in plan.half_io for name in floats & (flow.inputs | flow.outputs)}
        self.reads: dict[tuple[str, int], bool] = {}
        self.halved: dict[str, Step] = {}
        self.blocked: list[str] = []
        for step in flow.steps:
            half = step in facts.flexible and step.key not in plan.kept
            self.reads |= {
                (step.node.name, port.position): half and port in facts.flexible for port in step.reads if not port.info
            }
            self.declared |= {port.value: half for port in step.writes if port.info}
            for port in step.reads:
                if port.info:
                    inner, port.info.name = port.value, self.names.fresh(f"{port.value}_result")
                    self.deliver(flow.home[inner], inner, port.info.name, half)
            if half and step.writes:
                self.halved[step.node.name] = step
            elif not half and step.op not in CONTROL and (step.reads or step.writes):
                self.blocked.append(step.node.name)
        self.results = {
            name: self.names.fresh(f"{name}_result") for name in sorted(floats & flow.outputs - flow.inputs)
        }
        edit.rename(self.model, self.results)
        for name, inner in self.results.items():
            self.deliver(self.model.graph, inner, name, name in plan.half_io)
        self.hold_casts()
        self.own = {node.name for node in walk.nodes(self.model.graph)}

    def hold_casts(self) -> None:
        """The library deletes a Cast whose one reader is a Cast, blind to subgraphs. An idle reader prevents that."""
        graph = self.model.graph
        readers = [node for node in graph.node if node.op_type == "Cast" or walk.subgraphs(node)]
        for name in dict.fromkeys(name for node in readers for name in walk.reads(node)):
            idle = self.names.fresh(f"{name}_held")
            graph.node.append(helper.make_node("Identity", [name], [idle], idle))

    def deliver(self, graph: GraphProto, inner: str, result: str, half: bool) -> None:
        """Pass a graph's result through a node, so that its type can be set like any input's."""
        node = helper.make_node("Identity", [inner], [result], self.names.fresh("Identity"))
        graph.node.append(node)
        self.reads[node.name, 0] = self.declared[result] = half

    def enforce(self, model: ModelProto) -> None:
        build = edit.Builder(model)
        scopes = {node.name: graph for graph in walk.graphs(model.graph) for node in graph.node}
        for graph in walk.graphs(model.graph):
            del graph.value_info[:]
            for value in (*graph.input, *graph.output):
                if value.name in self.declared:
                    declare(value, TensorProto.FLOAT16 if self.declared[value.name] else TensorProto.FLOAT)
        added = {node.output[0]: node.input[0] for node in walk.nodes(model.graph) if node.name not in self.own}
        casts = []

        def visit(node: NodeProto, found: dict[str, str]) -> None:
            if node.name in self.halved:
                name_half_output(node, self.halved[node.name], self.facts)
            for at, name in enumerate(node.input):
                half = self.reads.get((node.name, at))
                if half is None:
                    continue
                wanted, uncast = self.facts.half.tensor_type if half else types.FLOAT, name
                while uncast in added:
                    uncast = added[uncast]
                # The library rounds to fp16 even between two blocked nodes, and for a Shape alone.
                if found.get(uncast) == wanted or walk.op(node) in SIZES:
                    node.input[at] = uncast
                elif found.get(name) != wanted:
                    node.input[at] = build("Cast", name, to=TensorProto.FLOAT16 if half else TensorProto.FLOAT)
                    found[node.input[at]] = wanted
                    casts.append((scopes[node.name], build.take()))

        types.infer_types(model, visit)
        for graph, nodes in casts:
            graph.node.extend(nodes)
        sort_scopes(model)
