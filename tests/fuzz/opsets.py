"""Operators whose attributes, inputs or defaults changed between opsets, spelled as the model's old opset has them."""

from tests.fuzz.script import Script


def resize(s, x):
    mode, scales = repr(s.one_of("nearest", "linear")), [1.0, 1.0, s.one_of(1.5, 2.0), s.one_of(1.0, 2.5)]
    if s.opset < 9:
        return s("Upsample", x, mode=mode, scales=scales)
    if s.opset < 11:
        return s("Upsample" if s.opset == 9 else "Resize", x, scales, mode=mode)
    return s("Resize", x, [0.0] * 4 + [1.0] * 4, scales, mode=mode)


def pad(s, x):
    pads, mode = [0, 0, 0, 1, 0, 0, 1, 0], repr(s.one_of("constant", "reflect", "edge"))
    return s("Pad", x, pads=pads, value=2.0, mode=mode) if s.opset < 11 else s("Pad", x, pads, 2.0, mode=mode)


def group_norm(s, x):
    groups = s.one_of(1, 2, 3)
    count = groups if s.opset < 21 else 6
    return s("GroupNormalization", x, s.noise(count), s.noise(count), num_groups=groups)


def step(s, x, may_branch=True):
    """From [2, 6, height, width] to the same batch and channels."""
    old = s.opset < 11
    axis = s.one_of({}, {"axis": 1}, {"axis": 2}, {"axis": 3})
    choices = [
        lambda: resize(s, x),
        lambda: pad(s, x),
        lambda: s(s.one_of("Softmax", "LogSoftmax", "Hardmax"), x, **axis),
        lambda: s("Clip", x, max=0.3) if old else s("Clip", x, -0.3),
        lambda: s("Slice", x, starts=[-3], ends=[100], axes=[3]) if s.opset < 10 else s("Slice", x, [-3], [100], [3]),
        lambda: s("Add", x, s.along(s.one_of("ReduceSum", "ReduceMean", "ReduceMin", "ReduceL1"), x, s.one_of(1, 2))),
        lambda: s.along("Squeeze", s.along("Unsqueeze", x, 2), 2),
        lambda: s(
            "Concat", *reversed(s("Split", x, axis=1, results=2, **{"num_outputs": 2} if s.opset > 17 else {})), axis=1
        ),
        lambda: s(s.one_of("MaxPool", "AveragePool"), x, kernel_shape=[2, 2], pads=[0, 1, 1, 0]),
        lambda: s("BatchNormalization", x, s.noise(6), s.noise(6), s.noise(6), 1 + s.noise(6) ** 2),
    ]
    if s.opset >= 10:
        choices.append(
            lambda: s("RoiAlign", x, [[0.0, 1, 2, 3], [0.5, 0, 3, 2]], [1, 0], output_height=3, output_width=4)
        )
    if s.opset >= 16:
        choices.append(lambda: s("GridSample", x, s.noise(2, 4, 4, 2), **s.one_of({}, {"mode": '"nearest"'})))
    if s.opset >= 18:
        choices.append(lambda: group_norm(s, x))
    if may_branch and not old:
        sides = [lambda: step(s, x, may_branch=False)] * 2
        choices.append(lambda: s.branches(s("Less", s("ReduceSum", "x", keepdims=0), 0.0), *sides))
    return s.one_of(*choices)()


def case(seed):
    """With the opset to raise it to."""
    s = Script(seed, [7, 8, 9, 10, 11, 12, 13, 16, 17, 18, 19, 20])
    x = s.takes("float[2,6,H,W]", "x")
    for _ in range(s.one_of(1, 2, 3)):
        x = step(s, x)
    s.returns(x, 4)
    feed = s.noise(2, 6, 4, 5)
    newest = 21 if "RoiAlign" in " ".join(s.lines) else 23  # onnxruntime has no kernel for its later revision.
    return s.model(), [{"x": feed}, {"x": -feed}], s.random.randint(max(s.opset + 1, 11), newest)
