import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.samples.given import read_samples
from onnx_fp16.samples.recipes import Recipes
from tests.kit import dense, normal, parse

MODEL = parse("(float[N,3] x, int32[N] ids) => (float[N,3] y) { y = Gather(x, ids) }")
GOOD = {"x": normal(2, 3), "ids": np.int32([1, 0])}


def read(source):
    return [
        given.feed
        for given in read_samples(source, MODEL, Recipes(lambda: Interface(Flow(MODEL)), OptimizationConfig()))
    ]


def test_feeds_files_and_folders_all_give_the_same(tmp_path):
    folder = tmp_path / "my sämples"
    folder.mkdir()
    np.savez(folder / "a.npz", **GOOD)
    np.savez_compressed(folder / "b.npz", **GOOD)
    (folder / "b.npz").rename(folder / "B.NPZ")
    (folder / "._a.npz").write_bytes(b"left by macOS")
    np.testing.assert_equal(read([GOOD, str(folder / "a.npz"), folder, iter([GOOD])]), [GOOD] * 5)


def test_types_are_cast_where_nothing_is_lost():
    (feed,) = read({"x": GOOD["x"].astype(np.float64), "ids": [1.0, 0.0]})
    assert (feed["x"].dtype, feed["ids"].dtype) == (np.float32, np.int32)


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        (
            {"X": GOOD["x"], "ids": GOOD["ids"]},
            r"no input 'X'. Did you mean 'x'\?.* wants: x float32\[N, 3\], ids int32\[N\]",
        ),
        ({"x": GOOD["x"]}, "'ids' is missing"),
        (GOOD | {"x": normal(3)}, r"has rank 1 .* wants x float32\[N, 3\]"),
        (GOOD | {"x": normal(2, 4)}, r"shape \[2, 4\]"),
        (GOOD | {"ids": [0.5]}, "float64 and cannot be cast without loss"),
        (GOOD | {"ids": [2**40]}, "int64 and cannot be cast without loss"),
        (GOOD | {"x": np.full((1, 3), 1e300)}, "cannot be cast without loss"),
        (GOOD | {"x": [["a"] * 3]}, "cannot be cast without loss"),
        (normal(2, 3), "must be a dict"),
        ([], "samples are empty"),
    ],
)
def test_a_wrong_sample_is_told_what_the_model_wants(feed, cause):
    with pytest.raises(InputError, match=cause):
        read(feed)


def test_bad_files_are_named_and_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.savez(tmp_path / "objects.npz", x=np.array([Trap()]))
    np.savez(tmp_path / "cut.npz", **GOOD)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:100])
    for name, cause in (("objects.npz", "pickled"), ("cut.npz", "cut short"), ("absent.npz", "No such file")):
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_a_generator_that_reuses_its_buffer_is_read_once(convert):
    def feeds():
        buffer = np.zeros((4, 48), np.float32)
        for scale in (1, 0):
            buffer[:] = normal(4, 48) * scale
            yield {"x": buffer}

    _, report = convert(dense()[0], feeds())
    assert (report.sample_count, report.samples, report.error > 0) == (2, "given", True)
