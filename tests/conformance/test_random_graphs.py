"""Seeded random typed graphs, with subgraphs and random block lists."""

import random
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_fp16.graph import walk
from onnx_fp16.graph.types import FLOAT, infer_types
from onnx_fp16.runtime.feeds import declared_types, retyped
from onnx_fp16.targets import CUDA
from tests.kit import nodes, run

F, H, D, I, B = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.BOOL  # noqa: E741
SIDE = 4


class RandomGraph:
    """Every value is a square matrix, so that any of the right type can go anywhere."""

    def __init__(self, seed):
        self.random, self.values, self.count = random.Random(seed), np.random.default_rng(seed), 0
        self.stored = []

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, array):
        self.stored.append(numpy_helper.from_array(np.asarray(array), self.name()))
        return self.stored[-1].name

    def weight(self):
        if self.stored and self.random.random() < 0.3:
            shared = [t.name for t in self.stored if t.data_type == F and list(t.dims) == [SIDE, SIDE]]
            if shared:
                return self.random.choice(shared)
        return self.constant(self.values.uniform(-0.5, 0.5, (SIDE, SIDE)).astype(np.float32))

    def body(self, outer, depth, length):
        """Nodes that may read `outer`, and the fp32 values that they make."""
        made, own = [], []

        def add(op, *inputs, **attributes):
            name = self.random.choice(["", "same", f"n{self.count}"]) if depth else f"n{self.count}"
            made.append(helper.make_node(op, inputs, [self.name()], name, **attributes))
            return made[-1].output[0]

        def pick():
            return self.random.choice((outer + own)[-5:])

        def subgraph(inputs, lead):
            inner, results = self.body(outer + own + [value.name for value in inputs[2:]], depth + 1, 3)
            return helper.make_graph(
                lead + inner, "body", inputs, [info(n.output[0], B, []) for n in lead] + [info(results[-1])]
            )

        def loop():
            inputs = [info(self.name(), I, []), info(self.name(), B, []), info(self.name())]
            again = helper.make_node("Identity", [inputs[1].name], [self.name()])
            return add("Loop", self.constant(np.int64(2)), "", pick(), body=subgraph(inputs, [again]))

        makers = [
            lambda: add(
                self.random.choice(["Tanh", "Relu", "Sigmoid", "Softmax", "Transpose", "Floor", "Atan", "Identity"]),
                pick(),
            ),
            lambda: add(self.random.choice(["Add", "Mul", "Sub", "Max"]), pick(), pick()),
            lambda: add(self.random.choice(["MatMul", "MatMul", "Add"]), pick(), self.weight()),
            lambda: add("Mul", pick(), self.constant(np.float32(self.random.choice([0.5, 0.1, 1e-9])))),
            lambda: add("Sub", pick(), add("ReduceMean", pick())),
            lambda: add("Where", add("Greater", pick(), pick()), pick(), self.weight()),
            # Without the Neg onnxruntime drops both casts, and a subgraph that reads the second then fails in fp32 too.
            lambda: add("Cast", add("Neg", add("Cast", pick(), to=self.random.choice([F, D, I]))), to=F),
            lambda: add("Add", pick(), add("ConstantOfShape", add("Shape", pick()))),
            lambda: add("SequenceAt", add("SequenceConstruct", pick(), pick()), self.constant(np.int64(1))),
            lambda: add("Gather", self.weight(), add("ArgMax", pick(), keepdims=0)),
        ]
        if depth < 3:
            makers += [loop, lambda: add("If", "flag", then_branch=subgraph([], []), else_branch=subgraph([], []))]
        for _ in range(length):
            own.append(self.random.choice(makers)())
        return made, own

    def model(self):
        made, own = self.body(["x"], 0, self.random.randint(2, 12))
        outputs = [info(name) for name in dict.fromkeys([own[-1], self.random.choice(own)])]
        graph = helper.make_graph(made, "random", [info("x"), info("flag", B, [])], outputs, self.stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def feed(self):
        x = self.values.uniform(-1, 1, (SIDE, SIDE)).astype(np.float32)
        return {"x": x, "flag": np.array(self.values.random() < 0.5)}

    def settings(self, model):
        found = nodes(model)
        ops = [node.op_type for node in self.random.sample(found, self.random.randint(0, 2))]
        return {
            # A Cast that changes nothing is written as an Identity, so the list must name both to mean the same twice.
            "op_block_list": ops + ["Identity"] * ("Cast" in ops),
            "node_block_list": [
                f"{node.name}*" for node in self.random.sample(found, self.random.randint(0, 2)) if node.name
            ],
            "keep_io_types": self.random.random() < 0.6,
            "optimization_level": self.random.choice([0, 1]),
            "weights_precision": self.random.choice([None, None, None, "float16", "float32"]),
        }


def info(name, element=F, shape=(SIDE, SIDE)):
    return helper.make_tensor_value_info(name, element, shape)


def assert_valid(model, feed, outputs):
    onnx.checker.check_model(model, full_check=True)
    results = run(model, retyped(feed, declared_types(model)))
    assert [result.shape for result in results] == [(SIDE, SIDE)] * outputs


def wasted_casts(model):
    types = infer_types(model)
    casts = {
        node.output[0]: node
        for node in nodes(model, "Cast")
        if {types[node.input[0]], types[node.output[0]]} <= {FLOAT, CUDA.half.tensor_type}
    }
    repeated = [
        pair
        for pair, count in Counter((cast.input[0], types[name]) for name, cast in casts.items()).items()
        if count > 1
    ]
    read = {name for node in nodes(model) for name in node.input} | {
        v.name for g in walk.graphs(model.graph) for v in g.output
    }
    idle = [
        name
        for name, cast in casts.items()
        if types[cast.input[0]] == types[name] or cast.input[0] in casts or name not in read
    ]
    return repeated + idle


@pytest.mark.parametrize("seed", range(200))
def test_the_result_is_valid_has_no_wasted_casts_and_converts_to_itself(seed, convert):
    maker = RandomGraph(seed)
    source = maker.model()
    settings = maker.settings(source)
    once, _ = convert(source, verify=False, **settings)
    assert_valid(once, maker.feed(), len(source.graph.output))
    assert wasted_casts(once) == []
    twice, _ = convert(once, verify=False, **settings)
    assert onnx.printer.to_text(twice) == onnx.printer.to_text(once)
    assert twice == once


@pytest.mark.parametrize("seed", range(200, 330))
def test_onnxconverter_commons_result_is_valid_too(seed, convert):
    maker = RandomGraph(seed)
    source = maker.model()
    model, _ = convert(source, verify=False, converter="onnxconverter-common", **maker.settings(source))
    assert_valid(model, maker.feed(), len(source.graph.output))
