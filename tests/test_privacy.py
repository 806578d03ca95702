"""Nothing private leaves by default, and reading settings runs no code."""

import json
import os
import subprocess
import sys

import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize
from tests.kit import dense, matrix, parse, save

NEEDED = {
    "config.json": json.dumps({"auto_map": {"AutoModel": "modeling_own.Own"}}),
    "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["tokens_own.Own", None]}}),
    "modeling_own.py": "from .layers import Layer",
    "layers.py": "",
    "tokens_own.py": "VOCAB_FILES_NAMES = {'vocab_file': 'own.tiktoken'}",
    "own.tiktoken": "",
    "vocab.txt": "",
    "spiece.model": "",
    "additional_chat_templates/tools.jinja": "",
    "LICENSE": "",
}
PRIVATE = ["key.json", "predictions.txt", "train.py", "word2vec.model", "license_keys.txt", "data/vocab.txt"]


def test_only_what_a_library_reads_is_copied_and_the_rest_is_named(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    for name, text in (NEEDED | dict.fromkeys(PRIVATE, "{}")).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    save(dense()[0], source / "model.onnx")

    (report,) = optimize(source, out).graphs.values()

    written = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert written == {*NEEDED, "onnx/model_fp16.onnx"}
    (note,) = (note for note in report.notes if note.startswith("Left behind"))
    assert all(name in note for name in PRIVATE)


def test_onnxruntime_leaves_nothing_in_the_home_and_the_callers_process_is_left_alone(tmp_path):
    text = "(float[N,48] x) => (float[N,48] y) { h = MatMul(x, w) y = com.microsoft.Gelu(h) }"
    save(parse(text, domains=["com.microsoft"], w=matrix()), tmp_path / "m.onnx")
    (tmp_path / "home").mkdir()
    program = """import os, sys, onnx_fp16
onnx_fp16.optimize("m.onnx", "o.onnx")
assert "onnxruntime" not in sys.modules and "ORT_DISABLE_TELEMETRY" not in os.environ"""
    environment = {"HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"]}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert [
        path for path in (tmp_path / "home").rglob("*") if "onnxruntime" in str(path.relative_to(tmp_path / "home"))
    ] == []


@pytest.mark.parametrize(
    ("line", "flag", "same"),
    [
        ('op_libraries = ["ops.so"]', "--op-library ops.so", {"op_libraries": ["./ops.so"]}),
        ("trust_remote_code = true", "--trust-remote-code", {"trust_remote_code": True}),
    ],
)
def test_a_config_file_runs_code_only_if_the_caller_says_so_too(tmp_path, line, flag, same):
    (tmp_path / "c.toml").write_text(line)
    with pytest.raises(InputError, match=flag):
        OptimizationConfig.from_file(tmp_path / "c.toml")
    assert OptimizationConfig.from_file(tmp_path / "c.toml", **same) == OptimizationConfig(**same)
