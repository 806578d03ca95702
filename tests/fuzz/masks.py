"""Scores with a constant beyond fp16's range where a key is masked, and arithmetic between that and its reader."""

import numpy as np

from tests.fuzz.script import Script


def masked(s, scores, fill):
    is_real = s("Greater", "mask", 0.5)
    spellings = [
        lambda: s("Where", is_real, scores, fill),
        lambda: s("Where", s("Not", is_real), fill, scores),
        lambda: s.either_way("Add", scores, s("Where", is_real, 0.0, fill)),
        lambda: s("Sub", scores, s("Where", is_real, 0.0, -fill)),
    ]
    if np.isfinite(fill):
        spellings.append(lambda: s.either_way("Add", scores, s("Mul", s("Sub", 1.0, "mask"), fill)))
    return s.one_of(*spellings)()


def changed(s, scores, fill):
    return s.one_of(
        lambda: scores,
        lambda: s(s.one_of("Mul", "Div"), scores, s.one_of(0.1, 0.5, 4.0)),
        lambda: s("Add", scores, "x"),
        lambda: s("Max", scores, fill),
        lambda: s("Sub", scores, s.along("ReduceMax", scores, 1)),
    )()


def case(seed):
    s = Script(seed, [13, 18])
    fill = s.one_of(-1e4, -1e5, -1e9, float(np.finfo(np.float32).min), -np.inf)
    scores = s.layer(s.takes("float[B,6]", "x"), 6, 6)
    s.takes("float[B,6]", "mask")
    for _ in range(s.one_of(1, 1, 2)):
        scores = changed(s, masked(s, scores, fill), fill)
    reader = s.one_of(
        lambda: s(s.one_of("Softmax", "Softmax", "Sigmoid", "Tanh", "Relu", "Softsign"), scores),
        lambda: s("Exp", s("LogSoftmax", scores)),
        lambda: s.along(s.one_of("ReduceMax", "ReduceLogSumExp"), scores, 1),
    )
    s.returns(reader(), 2)
    mask = (s.numbers.random((24, 6)) < 0.6).astype(np.float32)
    mask[:, 0] = 1
    return s.model(), [{"x": s.noise(24, 6), "mask": mask}]
