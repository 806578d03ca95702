"""An input's role comes from the user, then from the graph, and last from whole words of its name."""

import pytest

from onnx_fp16 import InputError
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from tests.kit import matrix, normal, parse, save


def role(declaration, body="y = Cast<to=1>(x)", roles=None, **stored):
    """In the body, `x` is the declared input."""
    name = declaration.split()[-1]
    model = parse(f"({declaration}) => (float[?,?] y) {{ x = Identity({name}) {body} }}", **stored)
    return Interface(Flow(model), roles).inputs[0].role.value


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("float[N,T] masked_audio", "audio"),
        ("float[N,T] unmasked", "data"),
        ("int64[N] silence", "data"),
        ("int64[N] lenient", "data"),
        ("int64[N,T] composition", "data"),
        ("int64[N,T] attention_mask", "mask"),
        ("bool[N,T] paddingMask", "mask"),
        ("int64[N] seq_len", "length"),
        ("int64[N] InputLengths", "length"),
        ("int64[N,T] position_ids", "positions"),
    ],
)
def test_only_whole_words_of_a_name_count(declaration, expected):
    assert role(declaration) == expected


def test_the_graph_beats_the_name():
    assert role("float[N,48] mask", "y = MatMul(x, w)", w=matrix()) == "data"
    assert role("int64[N] lengths", "y = Gather(w, x)", w=matrix()) == "ids"


def test_the_user_beats_the_graph():
    assert role("float[N,48] a", "y = MatMul(x, w)", {"a*": "audio"}, w=matrix()) == "audio"


def test_a_role_that_the_input_cannot_have_is_refused_and_so_is_one_for_no_input(convert):
    with pytest.raises(InputError, match="'a' is float32 of rank 2, which cannot be 'ids'"):
        role("float[N,T] a", roles={"a": "ids"})
    with pytest.raises(InputError, match="no input matches 'b'"):
        convert(parse("(float[N,T] a) => (float[N,T] y) { y = Relu(a) }"), input_roles={"b": "audio"})


def test_the_flag_decides_which_probes_an_input_gets(cli, tmp_path):
    model = save(parse("(float[N,48] mask) => (float[N,48] y) { y = Mul(mask, w) }", w=normal(48)), tmp_path / "m.onnx")
    status, summary, _ = cli("optimize", model, "-o", tmp_path / "out.onnx", "--input-role", "mask=audio")
    assert (status, "mask: level" in summary) == (0, True)
    status, summary, _ = cli("optimize", model, "-o", tmp_path / "out.onnx", "--input-role", "mask=mask", "--force")
    assert (status, "mask: level" in summary) == (0, False)
    status, _, errors = cli("optimize", model, "-o", tmp_path / "other.onnx", "--input-role", "mask=sound")
    assert (status, "audio" in errors) == (2, True)
