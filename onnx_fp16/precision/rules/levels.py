"""Values whose size follows the level or the size of the input, which traffic changes by orders of magnitude."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import CONTROL, MOVES, PRODUCTS, SUMS, ops
from onnx_fp16.graph.sizes import Dims, Sizes
from onnx_fp16.precision import masks
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep

_MOVING = MOVES - CONTROL
_TO_A_LOGARITHM = _MOVING | ops("Add Sum Max Clip Sqrt Mul Div Pow Cast ReduceSum ReduceMean")
_MAGNITUDES = ops("Abs ReduceSumSquare ReduceL2")
_LINEAR = _MOVING | ops("Add Sub Sum Neg Cast ReduceSum ReduceMean AveragePool STFT DFT")
_LINEAR_IN_EACH = PRODUCTS | ops("Mul Einsum")
_STATISTICS = SUMS | ops("ReduceMax ReduceMin GlobalAveragePool")
_AFTER_THE_LAST_LAYER = _MOVING | ops("Add Sub Mul Div Cast Relu Clip Max Min")


def power_spectra(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """From the squares, through a filter bank, to the Log. Between quiet and loud audio, power spans 1e12."""
    flow = facts.flow
    reason = f"is part of a power spectrum on its way to a Log, which spans more than {facts.half.label}'s range"
    for log in flow.steps:
        if log.op == "Log":
            yield from ((step, Keep("power spectrum", reason)) for step in _spectrum_before(flow, log))


def front_ends(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """The linear filters from a model's input to a power spectrum whose logarithm the layers then read.

    A quiet band beside a loud one is what is left when large terms cancel, and the Log makes it count as much.
    """
    flow = facts.flow
    logs = [step for step in flow.steps if step.op == "Log"]
    if not logs:
        return
    later = flow.downstream(flow.inputs, lambda step, value: value in step.data)
    signals = flow.inputs | {name for step in later for name in step.outputs}

    def is_linear(step: Step) -> bool:
        varying = [name for name in step.data if name in signals]
        is_scaling = step.op == "Div" and step.inputs[1] not in signals
        return not varying or is_scaling or step.op in _LINEAR or (step.op in _LINEAR_IN_EACH and len(varying) == 1)

    reason = f"filters the input for a power spectrum, whose quiet bands drown in errors of {facts.half.rounding_text}"
    for log in logs:
        spectrum = _spectrum_before(flow, log)
        filters = flow.upstream([step.inputs[0] for step in spectrum if _is_magnitude(flow, step)], is_linear)
        filters = [step for step in filters if step not in spectrum]
        made = {name for step in (*spectrum, *filters) for name in step.outputs}
        starts = {name for step in filters for name in step.data} - made
        if not filters or not facts.activations.isdisjoint(starts):
            continue
        if any(map(facts.is_layer, flow.downstream([log.key], lambda step, value: value in step.data))):
            yield from ((step, Keep("front end", reason, exact=True, all_digits=True)) for step in filters)


def _spectrum_before(flow: Flow, log: Step) -> list[Step]:
    path = _back_to_magnitudes(flow, [log.inputs[0]])
    read = [name for step in (log, *path) if not _is_magnitude(flow, step) for name in step.data]
    for bank in (flow.producer[name] for name in read if name in flow.producer):
        if bank.op in PRODUCTS and len(flow.computed(bank)) == 1:
            path += [bank, *_back_to_magnitudes(flow, flow.computed(bank))]
    magnitudes = [step for step in path if _is_magnitude(flow, step)]
    between = flow.downstream([step.key for step in magnitudes], lambda step, _: step in path)
    return [*magnitudes, *between, log] if magnitudes else []


def pooling_products(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """A product of two computed values that sums over all positions, as in linear attention or a Gram matrix.

    It grows with the input's size, until it is divided. A product with probabilities does not.
    """
    flow = facts.flow
    products = [
        step
        for step in flow.steps
        if step.op in ("MatMul", "Einsum") and len(flow.computed(step)) == len(step.inputs) == 2
        if facts.weights.isdisjoint(step.inputs) and not _is_softmax_attention(flow, step)
    ]
    if not products:
        return
    shapes = Sizes(flow.model).shapes
    reason = f"holds a sum over a dynamic axis, which grows with the input; {facts.half.overflow_text}"
    keep = Keep("sum over a dynamic axis", reason)

    def carries(step: Step, value: str) -> bool:
        is_scaling = step.op in ("Add", "Mul", "Max", "Clip") and len(flow.computed(step)) == 1
        is_product = step.op in ("MatMul", "Einsum") and not facts.is_layer(step)
        return value in step.data and (step.op in _MOVING or is_scaling or is_product)

    for product in products:
        if all(name in shapes for name in product.inputs) and _pools(product, *map(shapes.__getitem__, product.inputs)):
            later = flow.downstream([product.key], carries)
            readers = [
                reader for step in (product, *later) for name in step.outputs for reader in flow.readers.get(name, ())
            ]
            divisions = [step for step in readers if step.op in ("Div", "Reciprocal")]
            on_the_way = flow.upstream([name for step in divisions for name in step.inputs], set(later).__contains__)
            yield from ((step, keep) for step in (product, *on_the_way, *divisions))


def undone_normalisations(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """A forecaster standardises its input, and gives the level back to its output. That level may be anything."""
    flow = facts.flow
    last_steps = flow.upstream(
        flow.outputs, lambda step: step.op in _AFTER_THE_LAST_LAYER and step.key in facts.activations
    )
    keep = Keep(
        "level of the input", f"carries the input's own level, which may be any; {facts.half.overflow_text}", True
    )
    for step in last_steps:
        levels = [name for name in flow.computed(step) if name not in facts.activations]
        if step.op not in ("Add", "Mul", "Div") or not levels:
            continue
        before = flow.upstream(levels, facts.is_plain_arithmetic)
        has_statistic = any(each.op in _STATISTICS and not masks.holds_flags(facts, each.inputs[0]) for each in before)
        if not has_statistic or flow.inputs.isdisjoint(name for each in before for name in each.data):
            continue
        made = {name for each in before for name in each.outputs}
        normalising = flow.downstream(
            made, lambda each, _: each.op in ("Sub", "Div") and facts.is_plain_arithmetic(each)
        )
        after = flow.downstream([step.key], lambda each, _: each in last_steps)
        yield from ((each, keep) for each in (*before, *normalising, step, *after))


def _is_magnitude(flow: Flow, step: Step) -> bool:
    is_square = step.op == "Mul" and step.inputs[0] == step.inputs[1]
    return is_square or step.op in _MAGNITUDES or (step.op == "Pow" and flow.scalar(step.inputs[1]) == 2)


def _back_to_magnitudes(flow: Flow, values: list[str]) -> list[Step]:
    def passes(step: Step) -> bool:
        is_gate = step.op in ("Mul", "Div") and len(flow.computed(step)) > 1
        return (step.op in _TO_A_LOGARITHM and not is_gate) or _is_magnitude(flow, step)

    def inputs(step: Step) -> list[str]:
        # A magnitude may be taken in two steps, as in `Pow(Sqrt(re² + im²), 2)`.
        source = flow.producer.get(step.inputs[0])
        while source and source.op in _MOVING and len(source.data) == 1:
            source = flow.producer.get(source.data[0])
        is_first = _is_magnitude(flow, step) and not (source and source.op in ("Sqrt", "ReduceL2"))
        return [] if is_first else step.data

    return flow.upstream(values, passes, inputs)


def _is_softmax_attention(flow: Flow, product: Step) -> bool:
    def passes(step: Step) -> bool:
        return step.op in _MOVING or step.op in ("Cast", "Mul", "Div", "Add", "Sub", "Softmax")

    before = flow.upstream(product.inputs, lambda step: step.op in _MOVING or step.op in ("Cast", "Softmax"))
    after = flow.downstream(
        [product.key], lambda step, value: passes(step) and value in step.data and flow.producer[value].op != "Softmax"
    )
    return any(step.op == "Softmax" for step in (*before, *after))


def _pools(product: Step, left: Dims, right: Dims) -> bool:
    """Whether a dynamic axis is summed over, and none but the batch is left. The work is then small."""
    if product.op == "MatMul":
        is_dynamic = (
            len(left) > 1 and len(right) > 1 and not isinstance(left[-1], int) and not isinstance(right[-2], int)
        )
        return is_dynamic and isinstance(left[-2], int) and isinstance(right[-1], int)
    operands, _, result = (
        walk.attribute(product.node, "equation").decode().replace(" ", "").replace("...", "").partition("->")
    )
    first, _, second = operands.partition(",")
    sizes = [*zip(first[::-1], left[::-1], strict=False), *zip(second[::-1], right[::-1], strict=False)]
    dynamic = {label for label, size in sizes if not isinstance(size, int)}
    dynamic -= {label for label, size in sizes if isinstance(size, int)}
    return bool(result) and bool(dynamic - set(result)) and dynamic <= set(first) & set(second)
