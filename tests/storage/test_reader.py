import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx_fp16 import InputError
from onnx_fp16.storage import tensors
from onnx_fp16.storage.reader import MAX_NESTING, load
from onnx_fp16.storage.scratch import Scratch
from tests.kit import OLD_RUNTIME, dense, matrix, parse, save, stored


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path)


def with_external_data(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    path = save(dense()[0], folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def an_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", b"")
    return buffer.getvalue()


@pytest.mark.parametrize("raw", [True, False])
def test_big_tensors_stay_in_the_file(tmp_path, scratch, raw):
    model, _ = dense()
    values = matrix().tobytes() if raw else matrix().ravel().tolist()
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", onnx.TensorProto.FLOAT, (48, 48), values, raw=raw))
    loaded = load(save(model, tmp_path / "model.onnx"), scratch)
    assert loaded.model.ByteSize() < 1000
    assert np.array_equal(tensors.to_array(loaded.model.graph.initializer[0]), matrix())


def test_a_model_in_memory_is_not_changed(convert):
    model, feed = dense()
    before = model.SerializeToString()
    convert(model, feed)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (dense()[0].SerializeToString()[:5000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (an_archive(), "torch checkpoint"),
        (pickle.dumps({"weight": 1}), "torch checkpoint"),
        (b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_is_named(tmp_path, scratch, data, cause):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(InputError, match=f"model.onnx: .*{cause}"):
        load(tmp_path / "model.onnx", scratch)


@pytest.mark.parametrize("side", [3, 48])
def test_dimensions_must_agree_with_the_bytes(tmp_path, scratch, side):
    model = parse("(float[N] x) => (float[N] y) { y = MatMul(x, w) }", w=matrix(side, side))
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(InputError, match="of tensor 'w' disagree with its data"):
        load(save(model, tmp_path / "model.onnx"), scratch)


def test_missing_and_short_external_data_are_named(tmp_path, scratch):
    path, data = with_external_data(tmp_path), tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(InputError, match="'weights.bin' is too short"):
        load(path, scratch)
    data.unlink()
    with pytest.raises(InputError, match="'weights.bin' is missing"):
        load(path, scratch)


@pytest.mark.parametrize("way", ["climbing", "absolute", "link"])
def test_external_data_may_not_leave_the_folder(tmp_path, scratch, way):
    outside = tmp_path / "outside.bin"
    location = {"climbing": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[way]
    path = with_external_data(tmp_path / "model", location)
    (tmp_path / "model/weights.bin").rename(outside)
    (tmp_path / "model/link.bin").symlink_to(outside)
    with pytest.raises(InputError, match="outside the model's folder"):
        load(path, scratch)


def test_the_links_of_hugging_faces_cache_work(tmp_path, convert):
    repository = tmp_path / "models--owner--name"
    path = with_external_data(repository / "snapshots/abc/onnx")
    (repository / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.rename(repository / f"blobs/{number}")
        file.symlink_to(f"../../../blobs/{number}")
    model, report = convert(path)
    assert report.verdict == "passed"
    assert np.array_equal(stored(model)["w"], matrix().astype(np.float16))


def nested(depth):
    model = parse("(float[2] x, bool flag) => (float[2] y) { y = Tanh(x) }")
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type, node.input[0] = "If", "flag"
        for side in ("else", "then"):
            graph = node.attribute.add(name=f"{side}_branch", type=onnx.AttributeProto.GRAPH).g
            graph.name = side
            graph.node.add(op_type="Tanh", input=["x"], output=[f"{side}{level}"])
            graph.output.add(name=f"{side}{level}").type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def test_nesting_works_up_to_the_limit_and_is_refused_past_it(convert):
    _, report = convert(nested(12 if OLD_RUNTIME else MAX_NESTING))  # There each level doubles the time to load.
    assert (report.verdict, report.kept_fp32) == ("passed", [])
    for depth in (MAX_NESTING + 1, 200):
        with pytest.raises(InputError, match=f"more than {MAX_NESTING} levels"):
            convert(nested(depth))
