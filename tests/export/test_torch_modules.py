"""`optimize` on a torch module."""

from collections import namedtuple

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, VerificationError, optimize
from onnx_fp16.export import export_module
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.storage.scratch import Scratch
from tests.export.helpers import axes, distance, run
from tests.export.tiny_models import torch

Result = namedtuple("Result", "scores pooled")


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = torch.nn.Embedding(50, 16), torch.nn.Dropout(0.5)
        self.head = torch.nn.Linear(16, 4)

    def forward(self, ids, mask):
        hidden = self.drop(self.embed(ids)) * mask[..., None]
        return Result(self.head(hidden), hidden.mean(1))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_one_row_in_training_mode_gives_a_dynamic_graph_and_leaves_the_module_alone(tmp_path):
    module, path = Tagger().double(), tmp_path / "tagger.onnx"
    sample = {"mask": torch.ones(1, 6, dtype=torch.int64), "ids": torch.arange(6)[None]}

    assert optimize(module, path, samples=[sample]).verdict == "passed"

    assert module.drop.training and module.head.weight.dtype == torch.float64
    assert axes(onnx.load(path).graph.input) == {name: ["batch_size", "sequence_length"] for name in ("ids", "mask")}
    feed = {"ids": np.arange(33).reshape(3, 11), "mask": np.tri(3, 11, 5, dtype=np.int64)}
    expected = module.eval()(**{name: torch.tensor(value) for name, value in feed.items()})
    assert distance(run(path, feed)["scores"], expected.scores.detach()) < 1e-2


def test_an_axis_is_dynamic_where_the_samples_differ(tmp_path):
    samples = [torch.randn(2, 3, 8, 8), (np.ones((1, 3, 8, 12)),)]

    path, feeds = export_module(torch.nn.Conv2d(3, 4, 3), samples, Scratch(tmp_path))

    assert GraphFile(path).shape("input") == ["batch_size", 3, 8, "width"]
    assert [feed["input"].dtype for feed in feeds] == [np.float32, np.float32]


def test_an_axis_that_the_module_fixes_is_not_declared_dynamic(tmp_path):
    path, _ = export_module(Function(lambda x: x.view(1, 12) + 1), [torch.ones(1, 3, 4)], Scratch(tmp_path))

    assert GraphFile(path).shape("x") == [1, 3, 4]


def test_an_input_or_a_repeated_value_may_be_returned(tmp_path):
    path, _ = export_module(Function(lambda x: (x, *[x + 1] * 2)), [torch.ones(2, 1)], Scratch(tmp_path))

    outputs = GraphFile(path).run({"x": np.ones((1, 1), np.float32)})
    assert {name: v.item() for name, v in outputs.items()} == {"output_0": 1, "output_1": 2, "output_2": 2}


def test_an_epsilon_survives_the_export(tmp_path):
    path, _ = export_module(Function(lambda x: x / (x.abs() + 1e-8)), [torch.ones(2, 4)], Scratch(tmp_path))

    assert GraphFile(path).run({"x": np.zeros((1, 4), np.float32)})["output"].tolist() == [[0, 0, 0, 0]]


def test_a_trace_that_is_wrong_at_another_batch_size_fails(tmp_path):
    module = Function(lambda x: x * 2 if x.shape[0] < 4 else x * 3)

    with pytest.raises(VerificationError, match=r"differs from torch on inputs x \[5, 4\]"):
        optimize(module, tmp_path / "out.onnx", samples=[torch.randn(2, 4)])

    assert not list(tmp_path.iterdir())


def test_a_timm_model_needs_no_samples(tmp_path):
    timm = pytest.importorskip("timm", reason="needs timm")
    torch.manual_seed(0)

    report = optimize(timm.create_model("test_resnet"), tmp_path / "out.onnx")

    assert (report.verdict, report.sample_count) == ("passed", 2)


@pytest.mark.parametrize(
    ("function", "samples", "message"),
    [
        (torch.relu, None, "needs samples"),
        (torch.relu, [], "samples is empty"),
        (torch.relu, [{"y": np.ones(3)}], r"does not fit Function.forward\(x\)"),
        (torch.relu, [np.ones(3), np.ones((3, 3))], "Sample 2 has x .*rank 2"),
        (torch.relu, [{"x": object()}], "array of numbers"),
        (lambda x: x @ torch.ones(5, 5), [np.ones((2, 3))], r"does not run on inputs x \[2, 3\]"),
        (lambda x: x if x.sum() > 0 else -x, [np.ones((2, 3))], "torch could not export Function"),
        (lambda x: None, [np.ones((2, 3))], "returns no tensor"),
    ],
)
def test_what_cannot_be_exported_is_explained(function, samples, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_module(Function(function), samples, Scratch(tmp_path))
