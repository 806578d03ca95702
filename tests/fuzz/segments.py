"""Layers whose weights each fill a segment, with values of every kind alive between them."""

from tests.fuzz.script import Script

WIDTH = 48
SEGMENT_BYTES = 5000


def step(s, values, shared, depth=0):
    x, earlier = values[-1], s.one_of(*values)

    def layer():
        return s("Tanh", s.layer(x, WIDTH, WIDTH))

    def inner():
        return step(s, values, shared, depth + 1)

    def through_a_sequence():
        sequence = s("SequenceConstruct", earlier) if s.chance() else s("SequenceEmpty")
        return s("SequenceAt", s("SequenceInsert", sequence, layer()), s.one_of(0, -1))

    def past(made, use):
        """A value that is made before a layer and used after it."""
        return use(layer(), made)

    def loop():
        count, go, state = s.name(), s.name(), s.name()
        inputs = f"int64 {count}, bool {go}, float[] {state}"
        body = s.subgraph(lambda: s("Add", s("MatMul", state, shared), inner()), inputs, f"bool {go},")
        return s("Loop", 2, True, x, body=body)

    choices = [
        layer,
        through_a_sequence,
        lambda: s("MatMul", x, s.one_of(shared, s("Transpose", shared))),
        lambda: s("Add", layer(), earlier),
        lambda: past(s("Shape", x), lambda y, shape: s("Reshape", y, shape)),
        lambda: past(s("Less", x, 0.0), lambda y, flags: s("Where", flags, y, earlier)),
        lambda: past(s("ReduceMax", x, keepdims=0), lambda y, peak: s("Mul", y, peak)),
        lambda: past(s("Optional", x), lambda y, held: s("Sub", y, s("OptionalGetElement", held))),
        lambda: past(s("Cast", x, to=11), lambda y, wide: s("Add", y, s("Cast", s("Neg", wide), to=1))),
    ]
    if depth < 2:
        condition = s.one_of(lambda: "flag", lambda: s("Less", s("ReduceSum", "x", keepdims=0), 0.0))
        choices += [loop, lambda: s.branches(condition(), inner, inner)]
    return s.one_of(*choices)()


def case(seed):
    s = Script(seed, [18])
    values, shared = [s.takes(f"float[B,{WIDTH}]", "x")], s.store(s.noise(WIDTH, WIDTH, scale=WIDTH**-0.5))
    s.stored[s.takes("bool", "flag")] = s.chance()  # An input with a default.
    for _ in range(4):
        values.append(step(s, values, shared))
    s.returns(values[-1], 2)
    s.returns(s.one_of(*values, shared), 2)
    x = s.noise(3, WIDTH)
    return s.model(), [{"x": x}, {"x": -x}]
