import shutil
import tracemalloc

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize
from onnx_fp16.storage import writer
from tests.kit import dense, normal, parse, run, save, stored

UNVERIFIED = OptimizationConfig(verify=False)


def test_weights_are_rounded_as_numpy_rounds_them(convert):
    every_half = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    between = (every_half[:-1] + every_half[1:]) / 2
    edges = np.concatenate([every_half, between, np.nextafter(between, 0), np.nextafter(between, np.inf)])
    values = np.concatenate([edges, -edges, normal(300_001), np.float32([np.inf, -np.inf, 1e-30])])
    model, _ = convert(parse("(int64[N] i) => (float[N] y) { y = Gather(w, i) }", w=values), verify=False)
    assert stored(model)["w"].tobytes() == values.astype(np.float16).tobytes()


@pytest.mark.parametrize("external", [False, True])
def test_a_big_tensor_is_never_in_memory_whole(tmp_path, external):
    table = np.ones((50_000, 200), np.float32)
    model = parse("(int64[N] i) => (float[N,200] y) { y = Gather(w, i) }", w=table)
    source = save(model, tmp_path / "in.onnx", save_as_external_data=external)
    tracemalloc.start()
    report = optimize(source, tmp_path / "out.onnx", UNVERIFIED)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes / 4
    assert report.bytes_after == (tmp_path / "out.onnx").stat().st_size < table.nbytes / 2 + 1000


@pytest.mark.parametrize("asked", [True, False])
def test_external_data_is_aligned_and_comes_when_asked_or_needed(tmp_path, monkeypatch, asked):
    if not asked:
        monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 5000)
    model, feed = dense()
    report = optimize(model, tmp_path / "out.onnx", OptimizationConfig(external_data=asked), samples=feed)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.onnx", "out.onnx_data"]
    assert report.bytes_after == sum(path.stat().st_size for path in tmp_path.iterdir())
    outline = onnx.load(tmp_path / "out.onnx", load_external_data=False)
    assert [int(tensor.external_data[1].value) for tensor in outline.graph.initializer] == [0, 8192]
    np.testing.assert_allclose(run(tmp_path / "out.onnx", feed)[0], run(model, feed)[0], atol=5e-3)


def test_free_space_is_checked_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="Not enough disk space"):
        optimize(dense()[0], tmp_path / "new/out.onnx", UNVERIFIED)
    assert list(tmp_path.iterdir()) == []
