"""Folders of ONNX graphs, what is written, and what is refused. None of this needs the export extra."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, optimize
from tests.export.helpers import FLOAT16, contents, types

ENCODER = """
g (int64[batch, length] input_ids) => (float[batch, length, 32] last_hidden_state) {
    last_hidden_state = Gather(table, input_ids)
}"""
FIRST_STEP = """
g (int64[batch, new] input_ids, float[batch, length, 32] encoder_hidden_states)
    => (float[batch, new, 32] logits, float[batch, new, 32] "present.0.key") {
    "present.0.key" = Gather(table, input_ids)
    context = ReduceMax<axes = [1]>(encoder_hidden_states)
    logits = Add("present.0.key", context)
}"""
LATER_STEP = """
g (int64[batch, 1] input_ids, float[batch, past, 32] "past_key_values.0.key")
    => (float[batch, 1, 32] logits, float[batch, total, 32] "present.0.key") {
    new = Gather(table, input_ids)
    "present.0.key" = Concat<axis = 1>("past_key_values.0.key", new)
    logits = ReduceMax<axes = [1]>("present.0.key")
}"""
WITHOUT_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnxscript", "onnx_ir", "PIL"]))
from onnx_fp16.cli import main
main()
"""


def write_graph(path, text=ENCODER):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]>{text}')
    table = np.random.default_rng(0).standard_normal((128, 32), dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def command_without_extra(*arguments):
    command = [sys.executable, "-c", WITHOUT_EXTRA, "optimize", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def source(tmp_path):
    write_graph(tmp_path / "source/model.onnx")
    (tmp_path / "source/config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "source/special_tokens_map.json").write_bytes(b'{ "unk_token":"?" }\r\n')
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_an_exported_folder_converts_without_the_extra_and_is_not_changed(source, out):
    (source / "vocab.txt").write_text("?\n")
    (source / "train.py").touch()
    before = contents(source)

    result = command_without_extra(source, "-o", out)

    assert result.returncode == 0, result.stderr
    assert contents(source) == before
    assert set(contents(out)) == {
        "onnx/model_fp16.onnx",
        "config.json",
        "special_tokens_map.json",
        "vocab.txt",
    }
    assert contents(out)["special_tokens_map.json"] == before["special_tokens_map.json"]


def test_a_checkpoint_without_the_extra_gives_the_install_command(source, out):
    (source / "model.safetensors").touch()

    result = command_without_extra(source, "-o", out)

    assert result.returncode == 2
    assert 'pip install ".[export]"' in " ".join(result.stderr.split())


def test_each_decoder_of_a_pair_is_fed_by_the_graphs_before_it(tmp_path, out):
    stems = {"encoder_model": ENCODER, "decoder_model": FIRST_STEP, "decoder_with_past_model": LATER_STEP}
    for stem, text in stems.items():
        write_graph(tmp_path / f"source/{stem}.onnx", text)

    report = optimize(tmp_path / "source", out, samples=[{"input_ids": np.array([[1, 2, 3]])}])

    assert {name: (graph.verdict, graph.samples) for name, graph in report.graphs.items()} == {
        f"onnx/{stem}_fp16.onnx": ("passed", "given") for stem in stems
    }
    later = onnx.load(out / "onnx/decoder_with_past_model_fp16.onnx").graph
    assert types(later.input)["past_key_values.0.key"] == types(later.output)["present.0.key"] == FLOAT16


def test_a_pipelines_parts_keep_their_paths_and_reduced_files_are_left_out(source, out):
    write_graph(source / "text_encoder/model.onnx")
    write_graph(source / "onnx/model_quantized.onnx")

    with pytest.warns(match=r"Left out.*model_quantized.onnx"):
        report = optimize(source, out)

    assert set(report.graphs) == {"onnx/model_fp16.onnx", "text_encoder/model.onnx"}


def test_force_replaces_only_what_is_written_and_a_leftover_graph_is_refused(source, out):
    write_graph(out / "onnx/model.onnx")
    (out / "config.json").write_text("old")
    before = contents(out)
    with pytest.raises(InputError, match="--force"):
        optimize(source, out)
    assert contents(out) == before

    with pytest.raises(InputError, match=r"model.onnx is left from before"):
        optimize(source, out, force=True)
    assert contents(out) == before

    (out / "onnx/model.onnx").rename(out / "onnx/mine.onnx")
    optimize(source, out, force=True)

    assert contents(out)["onnx/mine.onnx"] == before["onnx/model.onnx"]
    assert json.loads(contents(out)["config.json"])["model_type"] == "bert"


@pytest.mark.parametrize("keep_failed", [False, True])
def test_a_failed_folder_is_written_only_on_request(keep_failed, source, out):
    with pytest.raises(VerificationError, match=r"onnx/model_fp16.onnx"):
        optimize(source, out, OptimizationConfig(tolerance=1e-9, repair=False, keep_failed=keep_failed))

    assert out.exists() == (out / "onnx/model_fp16.onnx").exists() == keep_failed


def test_external_data_is_announced_to_transformers_js(source, out):
    optimize(source, out, OptimizationConfig(external_data=True))

    settings = json.loads((out / "config.json").read_text())["transformers.js_config"]
    assert settings["use_external_data_format"] == {"model_fp16.onnx": True}
    assert (out / "onnx/model_fp16.onnx_data").stat().st_size >= 128 * 32 * 2


def test_a_folder_that_stays_fp32_is_not_called_fp16(source, out):
    report = optimize(source, out, OptimizationConfig(fp16=False))

    assert list(report.graphs) == ["onnx/model.onnx"]
    assert json.loads((out / "config.json").read_text())["transformers.js_config"]["dtype"] == "fp32"


@pytest.mark.parametrize(
    ("target", "message"), [(".", "source folder"), ("half", "source folder"), ("../a.onnx", "names a file")]
)
def test_an_output_in_the_source_or_named_as_a_file_is_refused(target, message, source):
    before = contents(source.parent)

    with pytest.raises(InputError, match=message):
        optimize(source, source / target, force=True)

    assert contents(source.parent) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("README.md", "", "neither a checkpoint"),
        ("pytorch_model.bin", "", "a pickle, which is never loaded"),
        ("config.json", "{", "config.json is not plain UTF-8 JSON"),
        ("modules.json", '[{"path": "../elsewhere"}]', "needs a path inside the folder"),
        ("model.onnx", "<html>", "model.onnx.*HTML"),
    ],
)
def test_a_folder_without_a_usable_model_is_explained(name, content, message, tmp_path, out):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / name).write_text(content)

    with pytest.raises(InputError, match=message):
        optimize(tmp_path / "source", out)

    assert not out.exists()


def test_a_sample_that_fits_no_graph_is_refused(source, out):
    with pytest.raises(InputError, match=r"fits no graph: model.onnx takes input_ids"):
        optimize(source, out, samples=[{"tokens": np.ones((1, 2), np.int64)}])


@pytest.mark.parametrize(("settings", "name"), [({"fp16": False}, "model"), ({"half_type": "bfloat16"}, "model_bf16")])
def test_a_graphs_name_tells_its_type(source, tmp_path, settings, name):
    report = optimize(source, tmp_path / "out", OptimizationConfig(provider="simulated", **settings))
    assert list(report.graphs) == [f"onnx/{name}.onnx"]
