"""Describes the precisions in a model from any converter. Reads each weight once, and runs nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnx_fp16.errors import InputError
from onnx_fp16.graph import types, validate, walk
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.io import feedable_inputs
from onnx_fp16.graph.operators import CONTROL, SIZES, ops
from onnx_fp16.graph.stored import constant_tensor
from onnx_fp16.precision import census
from onnx_fp16.precision.extremes import find_extremes
from onnx_fp16.precision.facts import Facts
from onnx_fp16.progress import advance
from onnx_fp16.report.inspection import Inspection, NodeWithoutKernel, OutOfRange, SizedTensor
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.storage.stats import measure
from onnx_fp16.targets import CUDA, target_for

_CASTS = ops("Cast CastLike")
_NOT_COMPUTING = _CASTS | SIZES | CONTROL | ops("Constant")
_WORST_FIRST = ("too_large", "infinite", "too_small", "stand_in")


def inspect_model(loaded: Loaded) -> Inspection:
    """Sizes are those of the file; nodes are counted with its functions inlined."""
    flow = Flow(canonicalise(loaded, check_types=False).model)
    half = census.half_type_of(loaded.model) or CUDA.half
    facts = Facts(flow, target_for(CUDA.name, half.name))
    nodes = list(walk.nodes(flow.model.graph))
    precisions = Counter(_precision(facts, node) for node in nodes)
    cast_to = Counter(flow.types.get(walk.key(node)) for node in nodes if walk.op(node) in _CASTS)
    stored, widened = census.weight_shares(flow, census.weights(flow.model, half), half)
    return Inspection(
        model=loaded.name,
        half_type=half.name,
        bytes=loaded.size,
        ir_version=loaded.model.ir_version,
        opset=walk.opset(loaded.model),
        type_error=_type_error(flow),
        inputs=_declared(feedable_inputs(loaded.model)),
        outputs=_declared(loaded.model.graph.output),
        bytes_by_type=_bytes_by_type(loaded.model),
        fp16_weight_share=stored,
        widened_weight_share=widened,
        fp32_weights=[
            SizedTensor(w.name, w.size, 4 * w.size) for w in census.fp32_weights(census.weights(loaded.model, half))
        ],
        nodes={"total": len(nodes), "float16": precisions[half.name], "float32": precisions["float32"]},
        casts={"total": cast_to.total(), "to_float16": cast_to[half.tensor_type], "to_float32": cast_to[types.FLOAT]},
        no_fp16_kernel=list(_without_kernel(facts)),
        unknown_operators=sorted({step.op for step in flow.steps if not step.signature} - CONTROL),
        out_of_range=sorted(_out_of_range(facts), key=lambda found: (_WORST_FIRST.index(found.problem), -found.peak)),
    )


def _type_error(flow: Flow) -> str | None:
    try:
        validate.check_types(flow.model, flow.types)
    except InputError as error:
        return str(error)
    return None


def _type_name(element: int) -> str:
    return "string" if element == TensorProto.STRING else helper.tensor_dtype_to_np_dtype(element).name


def _declared(values: Iterable[ValueInfoProto]) -> dict[str, str]:
    spelled = {value.name: types.spell(value.type) or "undeclared" for value in values}
    return {
        name: _type_name(types.element_type(text)) if text.startswith("tensor") else text
        for name, text in spelled.items()
    }


def _bytes_by_type(model: ModelProto) -> dict[str, int]:
    literals = (
        constant_tensor(node)
        for node in walk.all_nodes(model)
        if walk.op(node) == "Constant" and not any(a.name == "value" or a.ref_attr_name for a in node.attribute)
    )
    sizes: Counter[str] = Counter()
    for tensor in (*(tensor for tensor, _ in all_tensors(model)), *filter(None, literals)):
        sizes[_type_name(tensor.data_type)] += tensors.byte_size(tensor)
    holders = (node for node in walk.all_nodes(model) if census.has_weights_in_attributes(node))
    sizes += Counter(float32=sum(4 * len(attribute.floats) for node in holders for attribute in node.attribute))
    return dict(sizes.most_common())


def _precision(facts: Facts, node: NodeProto) -> str | None:
    """None for a node that computes with neither fp32 nor the half type."""
    if walk.op(node) in _NOT_COMPUTING:
        return None
    found = {facts.flow.types.get(name) for name in (*node.input, *node.output)}
    if facts.half.tensor_type in found:
        return facts.half.name
    return "float32" if types.FLOAT in found else None


def _without_kernel(facts: Facts) -> Iterator[NodeWithoutKernel]:
    for step in facts.flow.steps:
        precision = _precision(facts, step.node)
        if precision and step.signature and not facts.target.half_kernel(step.op, step.signature.version):
            yield NodeWithoutKernel(walk.label(step.node), step.op, precision)


def _out_of_range(facts: Facts) -> Iterator[OutOfRange]:
    replaceable = {name for extreme in find_extremes(facts) if extreme.stand_in for name in extreme.sources}
    for name, stats in facts.stats.items():
        if facts.is_too_big(name):
            yield OutOfRange(name, "float32", "stand_in" if name in replaceable else "too_large", stats.peak, stats.rms)
        elif facts.is_too_small(name):
            yield OutOfRange(name, "float32", "too_small", stats.peak, stats.rms)
    # In an fp16 tensor an infinity is all that is left of a value that did not fit.
    halves = [stored for stored in facts.flow.stored.values() if stored.tensor.data_type == facts.half.element]
    for done, stored in enumerate(halves):
        advance("scan weights", done, len(halves))
        if (stats := measure(stored.tensor)).has_infinity:
            yield OutOfRange(stored.name, facts.half.name, "infinite", stats.peak, stats.rms)
