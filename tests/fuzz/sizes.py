"""Chains of operators that change dynamic sizes, with the sizes of each result as outputs."""

from tests.fuzz.script import Script


def count(s, values):
    """A vector of one size, or of some arithmetic on two."""
    first, second = (s.size(s.one_of(*values), s.one_of(0, 1, 1, -2)) for _ in range(2))
    return s.one_of(
        lambda: first,
        lambda: s(s.one_of("Add", "Sub", "Mul"), first, second),
        lambda: s("Sub", s("Add", first, second), s.one_of(first, second)),
        lambda: s(s.one_of("Add", "Sub", "Div", "Mul"), first, [s.one_of(1, 2)]),
        lambda: s.store([s.one_of(-2, -1, 0, 1, 3, 2**62)]),
    )()


def resized(s, values):
    """Another value of three axes, whose last is 4."""
    x, other = s.one_of(*values), s.one_of(*values)

    def ramp():
        limit = s.along("Squeeze", s.size(other, 1), 0)
        steps = s("Cast", s("Range", s.one_of(0, 1), limit, s.one_of(1, 1, 2)), to=1)
        return s("Mul", s("Slice", x, [0], [1], [1]), s.along("Unsqueeze", steps, 1))

    def biased_product():
        product = s("MatMul", s.along("Unsqueeze", x, 1), s.noise(1, 1, 4, 4))
        return s.along("Squeeze", s.either_way("Add", product, s.along("Unsqueeze", other, 1)), 1)

    return s.one_of(
        ramp,
        biased_product,
        lambda: s("Concat", x, other, axis=s.one_of(0, 1, -2)),
        lambda: s("Slice", x, s.one_of([0], count(s, values)), count(s, values), [1], [s.one_of(1, 1, 2, -1)]),
        lambda: s("Add", x, s("Slice", other, [0], s.size(x, 1), [1])),
        lambda: s("Slice", x, s("Neg", s.size(other, 1)), [2**62], [1]),
        lambda: s("ConstantOfShape", s("Concat", s.size(x, 0), s.size(other, 1), [4], axis=0)),
        lambda: s("Add", s("Slice", other, [0], s.size(x, 1), [1]), s("Slice", x, [0], [1], [1])),
        lambda: s(
            "Reshape", x, s("Concat", s.one_of([-1], [0], s.size(x, 1)), s.one_of([-1], s.size(x, 0)), [4], axis=0)
        ),
        lambda: s("Expand", s("Slice", x, [0], [1], [1]), s("Shape", other)),
        lambda: s("Expand", x, s("Concat", [1], s.size(other, 1), [1], axis=0)),
        lambda: s("Tile", x, s("Concat", s.size(other, 0), [2, 1], axis=0)),
        lambda: s("Transpose", x, perm=[1, 0, 2]),
        lambda: s("Pad", x, [0, s.one_of(-1, 2), 0, 0, 0, 0]),
        lambda: s("Where", s("Less", other, 0.0), x, 1.0),
    )()


def has_an_empty_value(outputs):
    """Level 2 takes a size that goes into a Reshape or a broadcast not to be 0, as docs/optimisation.md says."""
    return any(not sizes[:3].all() for sizes in outputs[1:-1])


def case(seed):
    s = Script(seed, [11, 13, 15, 18])
    values = [s.takes("float[B,S,4]", "x"), s.takes(s.one_of("float[B,T,4]", "float[N,T,4]"), "z")]
    heads = s("Transpose", s("Reshape", s.layer("x", 4, 16), [0, 0, 2, 8]), perm=[0, 2, 1, 3])
    scores = s("MatMul", heads, s("Transpose", heads, perm=[0, 1, 3, 2]))
    s.returns(s("MatMul", s("Softmax", scores, axis=3), heads), 4)  # Sizes are simplified only for a fused attention.
    for _ in range(3):
        values.append(resized(s, values))
        s.returns(s("Cast", s("Concat", s("Shape", values[-1]), count(s, values), axis=0), to=1), 1)
    s.returns(values[-1], 3)
    shapes = [((2, 3), (2, 3)), ((2, 1), (2, 4)), ((1, 4), (1, 1)), ((3, 2), (3, 5)), ((2, 5), (2, 2))]
    if "N" in s.inputs[1]:
        shapes += [((1, 3), (3, 3)), ((3, 1), (1, 2))]
    return s.model(), [{"x": s.noise(*x, 4), "z": s.noise(*z, 4)} for x, z in shapes]
