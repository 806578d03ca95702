"""Writes a random model line by line, in the text that `onnx.parser` reads."""

import random
from contextlib import suppress

import numpy as np
import onnxruntime

from tests.kit import parse


class Script:
    def __init__(self, seed, opsets):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice(opsets)
        self.inputs, self.outputs, self.lines, self.stored = [], [], [], {}
        self.count = 0

    def one_of(self, *choices):
        return self.random.choice(choices)

    def chance(self, share=0.5):
        return self.random.random() < share

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def takes(self, kind, name):
        self.inputs.append(f"{kind} {name}")
        return name

    def returns(self, value, rank):
        self.outputs.append(f"float[{','.join('?' * rank)}] {self('Identity', value)}")

    def store(self, values):
        self.stored[name := self.name()] = values
        return name

    def noise(self, *shape, scale=1.0):
        return (self.numbers.standard_normal(shape) * scale).astype(np.float32)

    def __call__(self, op, *inputs, results=1, **attributes):
        """An input that is no name is stored."""
        names = [self.name() for _ in range(results)]
        spelled = ", ".join(f"{key} = {value}".replace("'", '"') for key, value in attributes.items())
        given = ", ".join(each if isinstance(each, str) else self.store(each) for each in inputs)
        self.lines.append(f"{', '.join(names)} = {op} {f'<{spelled}>' if spelled else ''} ({given})")
        return names[0] if results == 1 else names

    def along(self, op, value, *axes, **attributes):
        """An operator whose axes were an attribute in early opsets."""
        if self.opset >= (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self(op, value, list(axes), **attributes)
        return self(op, value, axes=list(axes), **attributes)

    def either_way(self, op, first, second):
        return self(op, *self.random.sample([first, second], 2))

    def layer(self, value, width, out, scale=1.0):
        product = self("MatMul", value, self.noise(width, out, scale=scale / width**0.5))
        return self.either_way("Add", product, self.noise(out, scale=scale / 4)) if self.chance() else product

    def size(self, value, axis):
        """As a vector of one element."""
        return self("Gather", self("Shape", value), [axis])

    def subgraph(self, write, inputs="", leading=""):
        """The text of a body that returns what `write` does."""
        outer, self.lines = self.lines, []
        result = self("Identity", write())
        body, self.lines = " ".join(self.lines), outer
        return f"{self.name()} ({inputs}) => ({leading} float[] {result}) {{ {body} }}"

    def branches(self, condition, first, second):
        return self("If", condition, then_branch=self.subgraph(first), else_branch=self.subgraph(second))

    def model(self):
        text = f"({', '.join(self.inputs)}) => ({', '.join(self.outputs)}) {{\n" + "\n".join(self.lines) + "\n}"
        return parse(text, self.opset, 10, **self.stored)


def plain_session(model):
    """Without onnxruntime's own rewrites, which make some invalid graphs run."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def answered(model, feeds):
    """Each feed that the model takes and has finite answers to, with those."""
    found = []
    with suppress(Exception):  # onnxruntime's exceptions share no narrower base.
        session = plain_session(model)
        for feed in feeds:
            with suppress(Exception):
                found.append((feed, session.run(None, feed)))
    return [(feed, outputs) for feed, outputs in found if all(np.isfinite(output).all() for output in outputs)]


def assert_alike(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) <= tolerance * max(np.linalg.norm(theirs), 1)
