"""A value beyond fp16's range on its way to a normalisation, through operators that are linear in it and that are not."""

import numpy as np

from tests.fuzz.script import Script


def passed_on(s, x, level):
    """From [rows, 2, 6] to the same shape."""
    constant = level / s.one_of(3, 100)
    place = [[[2]], [[0]]]
    return s.one_of(
        lambda: s.either_way(
            s.one_of("Add", "Sub", "Max", "Min"), x, s.one_of(constant, s.noise(6, scale=constant), "x")
        ),
        lambda: s.either_way(s.one_of("Mul", "Div"), x, 1 + np.abs(s.noise(6))),
        lambda: s("Mul", x, s("Sigmoid", s.one_of(x, "x"))),
        lambda: s(s.one_of("Relu", "Neg", "Abs", "Elu", "Softplus", "Ceil", "Trilu", "LeakyRelu"), x),
        lambda: s("Clip", x, -constant, level),
        lambda: s("Where", s("Less", s.one_of(x, "x"), s.one_of(0.5, constant)), x, constant),
        lambda: s("Slice", s("Pad", x, [0, 0, 2, 0, 0, 0], constant), [0], [6], [2]),
        lambda: s("Concat", s("Slice", x, [1], [6], [2]), s("Slice", "x", [0], [1], [2]), axis=2),
        lambda: s(
            "ScatterElements", x, place, [[[0.5]], [[2.0]]], axis=2, reduction=repr(s.one_of("add", "mul", "max"))
        ),
        lambda: s(s.one_of("MaxPool", "AveragePool"), x, kernel_shape=[3], pads=[1, 1]),
        lambda: s("Conv", x, s.noise(2, 2, 1), s.noise(2, scale=constant)),
        lambda: s.layer(x, 6, 6),
        lambda: s("Add", x, s.layer(normalised(s, x, level), 6, 6, level)),
        lambda: s("Sub", x, s.along("ReduceMean", x, 2)),
    )()


def normalised(s, x, level):
    epsilon = s.one_of(1e-5, level**2)
    kind = s.one_of("layer", "layer", "statistics", "instance", "spelled out")
    if kind == "instance":
        return s("InstanceNormalization", x, s.noise(2), s.noise(2), epsilon=epsilon)
    if kind == "spelled out":
        guarded = s("Add", s.along("ReduceMean", s("Mul", x, x), 2), epsilon)
        return s.one_of(
            lambda: s("Div", x, s("Sqrt", guarded)),
            lambda: s("Mul", x, s("Reciprocal", s("Sqrt", guarded))),
            lambda: s("Mul", x, s("Pow", guarded, -0.5)),
        )()
    result, mean, inverse = s("LayerNormalization", x, s.noise(6), s.noise(6), epsilon=epsilon, results=3)
    if kind == "statistics":
        s.returns(s.one_of(lambda: mean, lambda: s("Mul", inverse, level))(), 3)
    return result


def case(seed):
    s = Script(seed, [18, 23])
    level = s.one_of(1e5, 1e6)
    x = s.layer(s.takes("float[B,2,6]", "x"), 6, 6, level)
    for _ in range(s.one_of(1, 2, 3)):
        x = passed_on(s, x, level)
    s.returns(s.layer(normalised(s, x, level), 6, 6), 3)
    return s.model(), [{"x": s.noise(4, 2, 6, scale=scale)} for scale in (1, 0.1)]
