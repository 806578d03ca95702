"""A torch module, or its ONNXProgram, with a DataLoader."""

import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, evaluate, optimize, verify
from onnx_fp16.testing import assert_outputs_close

torch = pytest.importorskip("torch", reason="needs the export extra")


class Net(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.head = torch.nn.Linear(16, 4)

    def forward(self, x, labels=None, normalize=False):
        y = torch.nn.functional.normalize(self.head(x)) if normalize else self.head(x)
        return y if labels is None else torch.nn.functional.cross_entropy(y, labels)


def loader(as_dicts=False):
    x = torch.randn(24, 16, generator=torch.Generator().manual_seed(1))
    rows = list(zip(x, Net()(x).argmax(1), strict=True))
    return torch.utils.data.DataLoader([{"x": x, "labels": y} for x, y in rows] if as_dicts else rows, 8)


@pytest.mark.parametrize("as_dicts", [False, True])
def test_one_loader_serves_every_function(tmp_path, as_dicts):
    path, data = tmp_path / "net.onnx", loader(as_dicts)
    report = optimize(Net(), path, samples=data)
    assert ([value.name for value in onnx.load(path).graph.input], report.rows, report.warnings) == (["x"], 24, [])
    assert assert_outputs_close(Net(), path, data).rows == verify(path, samples=data).rows == 24
    scores = evaluate(path, iter(data), reference=Net()).metrics["accuracy"]
    assert (scores["fp32"], scores["fp16"]) == (1, 1)
    assert str(report).startswith("PASSED") and "&lt;!doctype html&gt;" in report._repr_html_()


def test_a_program_keeps_its_names_and_its_module_is_still_its_reference(tmp_path):
    settings = {"input_names": ["features"], "output_names": ["scores"], "verbose": False}
    program, path = torch.onnx.export(Net().eval(), (torch.randn(8, 16),), **settings), tmp_path / "net.onnx"
    assert list(optimize(program, path, samples=loader()).outputs) == ["scores"]
    assert list(verify(Net(), path, samples=[{"features": torch.randn(8, 16)}]).outputs) == ["scores"]
    assert evaluate(program, loader(), OptimizationConfig(probes=False)).metrics["accuracy"]["fp32"] == 1
    with pytest.raises(AssertionError, match="'scores' fails"):
        assert_outputs_close(Net(seed=5), path, loader())


def test_a_flag_stays_a_constant(tmp_path):
    samples = [{"x": torch.randn(rows, 16), "normalize": True} for rows in (2, 5)]
    optimize(Net(), tmp_path / "net.onnx", samples=samples)
    graph = onnx.load(tmp_path / "net.onnx").graph
    assert ([value.name for value in graph.input], "Div" in [node.op_type for node in graph.node]) == (["x"], True)
    with pytest.raises(InputError, match="normalize=False, but the first has .*normalize=True"):
        optimize(Net(), tmp_path / "other.onnx", samples=[*samples, samples[0] | {"normalize": False}])


def test_labels_that_forward_could_take_under_another_name_are_not_passed_in_silence(tmp_path):
    class Masked(Net):
        def forward(self, x, mask=None):
            return self.head(x) if mask is None else self.head(x) * mask[:, None]

    report = optimize(Masked(), tmp_path / "net.onnx", OptimizationConfig(verify=False), samples=loader())
    assert "not passed as 'mask'" in report.warnings[0]
