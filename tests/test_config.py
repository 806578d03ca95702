import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from onnx_fp16 import ConversionWarning, InputError, OptimizationConfig

CONFIGS = Path(__file__).parents[1] / "configs"
EXAMPLES = {
    "default.toml": {},
    "decoder.toml": {
        "half_io": ["past_key_values.*", "present.*"],
        "shapes": {"sequence_length": 128},
        "output_tolerances": {"present.*": 3e-2},
    },
    "embeddings.toml": {"output_dtype": "float16", "weights_precision": "float16", "optimization_level": 2},
    "half-size-for-cpu.toml": {"fp16": False, "weights_precision": "float16"},
    "cuda-only.json": {"provider": "cuda", "tolerance": 5e-3, "op_block_list": ["Softmax"]},
}
CLEAN = OptimizationConfig(weights_precision="float16", op_block_list=["Softmax"])


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return OptimizationConfig.from_file(tmp_path / name)


@pytest.mark.parametrize("path", sorted(CONFIGS.iterdir()), ids=lambda path: path.name)
def test_each_example_loads_as_what_it_says(path):
    assert OptimizationConfig.from_file(path) == OptimizationConfig(**EXAMPLES[path.name])


def test_it_is_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        CLEAN.fp16 = False
    with pytest.raises(TypeError):
        OptimizationConfig(True)
    assert hash(CLEAN) == hash(dataclasses.replace(CLEAN))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fp16", "yes"),
        ("tolerance", -1),
        ("tolerance", float("nan")),
        ("tolerance", True),
        ("optimization_level", 3),
        ("provider", "tpu"),
        ("output_dtype", "bfloat16"),
        ("op_block_list", [1]),
        ("output_tolerances", {"y": "skip"}),
        ("shapes", {"batch": 1.5}),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        OptimizationConfig(**{name: value})


@pytest.mark.parametrize("spelling", ["FP16", "half", " Float16", np.float16, np.dtype("float16")])
def test_a_precision_may_be_spelled_in_any_usual_way(spelling):
    assert OptimizationConfig(output_dtype=spelling).output_dtype == "float16"


def test_a_string_stands_for_a_list():
    config = OptimizationConfig(op_block_list="Softmax, Erf", node_block_list="/a, b/*")
    assert (config.op_block_list, config.node_block_list) == (("Softmax", "Erf"), ("/a, b/*",))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom crlf é.toml", b'\xef\xbb\xbfweights_precision = "FP16"\r\n\r\nop_block_list = "Softmax"\r\n'),
        ("CASE.TOML", b'Weights-Precision = "half"\nOP_BLOCK_LIST = ["Softmax"]'),
        *[
            (
                f"{encoding}.JSON",
                json.dumps({"weights_precision": "fp16", "op_block_list": ["Softmax"]}).encode(encoding),
            )
            for encoding in ("utf-8-sig", "utf-16")
        ],
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, name, data):
    assert read(tmp_path, name, data) == CLEAN


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.toml", b"tolerence = 0.1", "unknown key 'tolerence'. Did you mean 'tolerance'"),
        ("a.toml", "fp16 = true".encode("utf-16"), "not UTF-8"),
        ("a.toml", b"fp16 = True", "not valid TOML.*line 1"),
        ("a.json", b'{"fp16": true, "fp16": false}', "given twice"),
        ("a.json", b"[]", "object of settings"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, data, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read(tmp_path, name, data)


def test_optimums_config_gives_its_flag_and_level(tmp_path):
    settings = {"opset": None, "optimization": {"fp16": True, "optimization_level": 99, "optimize_for_gpu": True}}
    with pytest.warns(ConversionWarning, match="opset, optimize_for_gpu"):
        config = read(tmp_path, "ort_config.json", json.dumps(settings).encode())
    assert config == OptimizationConfig(fp16=True, optimization_level=2)
