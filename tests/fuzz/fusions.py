"""Transformer blocks in many spellings. Each choice has a near miss, which must not be fused as if it were a match."""

import numpy as np

from tests.fuzz.script import Script

WIDTH, HEADS, SIZE, ROWS = 16, 2, 8, 12


def embedding(s):
    words = s("Gather", s.noise(ROWS, WIDTH), s.takes("int64[B,S]", "ids"))
    places = s("Gather", s.noise(ROWS, WIDTH), s.takes(s.one_of("int64[B,S]", "int64[1,S]", "int64[N,S]"), "places"))
    return s.either_way(s.one_of("Add", "Add", "Add", "Mul"), words, places)


def norm(s, x):
    epsilon, axis = s.one_of(1e-5, 0.3), s.one_of(-1, -1, 2, 1)
    gain, shift = s.noise(*s.one_of([WIDTH], [WIDTH], [1, 1, WIDTH], [1])), s.noise(WIDTH)
    if s.opset >= 17 and s.chance(0.4):
        return s("LayerNormalization", x, s.noise(WIDTH), shift, epsilon=epsilon)
    if s.chance(0.6):
        x = s("Sub", x, s.along("ReduceMean", x, s.one_of(axis, axis, axis, -1)))
    square = s.one_of(lambda: s("Mul", x, x), lambda: s("Pow", x, s.one_of(2.0, 2.0, 4.0)))()
    root = s("Sqrt", s.either_way("Add", s.along("ReduceMean", square, axis), epsilon))
    scaled = s("Div", x, root) if s.chance() else s.either_way("Mul", x, s("Reciprocal", root))
    scaled = s.either_way("Mul", scaled, gain)
    return s.either_way("Add", scaled, shift) if s.chance() else scaled


def gelu(s, x):
    half, one = s.one_of(0.5, 0.5, 0.5, 0.6), s.one_of(1.0, 1.0, 1.0, 0.9)
    if s.chance():
        curve = s("Erf", s("Div", x, s.one_of(2**0.5, 2**0.5, 1.5)))
    else:
        cubic = s.either_way("Add", x, s.either_way("Mul", s("Pow", x, 3.0), s.one_of(0.044715, 0.044715, 0.1)))
        curve = s("Tanh", s.either_way("Mul", cubic, (2 / np.pi) ** 0.5))
    gate = s.either_way("Add", curve, one)
    return s("Mul", s("Mul", x, half), gate) if s.chance() else s("Mul", s("Mul", x, gate), half)


def rotated(s, x):
    """The halves may be swapped, or the wrong one negated."""
    low, high = (s("Slice", x, [start], [start + SIZE // 2], [3]) for start in (0, SIZE // 2))
    turned = s.one_of(
        *[lambda: (s("Neg", high), low)] * 2, lambda: (high, s("Neg", low)), lambda: (s("Neg", low), high)
    )
    angles = np.tile(s.noise(1, 1, ROWS, SIZE // 2), 2) if s.chance(0.7) else s.noise(1, 1, ROWS, SIZE)
    cos, sin = (s("Slice", table, [0], s.size("ids", 1), [2]) for table in (np.cos(angles), np.sin(angles)))
    return s("Add", s("Mul", x, cos), s("Mul", s("Concat", *turned(), axis=3), sin))


def attention(s, x):
    def heads():
        return s("Transpose", s("Reshape", s.layer(x, WIDTH, WIDTH), [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3])

    query, key, value = heads(), heads(), heads()
    if s.chance(0.3):
        query, key = rotated(s, query), rotated(s, key)
    if s.chance(0.3):
        key, value = (
            s("Concat", s.takes("float[B,2,P,8]", name), new, axis=2) for name, new in (("k", key), ("v", value))
        )
        s.returns(key, 4)
    scores = s("MatMul", query, s("Transpose", key, perm=[0, 1, 3, 2]))
    scores = s(s.one_of("Mul", "Div"), scores, s.one_of(0.5, 2.0, -1.0))
    if s.chance(0.8):
        bias = s.takes(f"float[{s.one_of('B', 'B', '1', 'N')},{s.one_of(1, 2)},{s.one_of('1', 'S', 'Q')},K]", "bias")
        if s.chance():
            scores = s.either_way("Add", scores, bias)
        else:
            scores = s("Where", s("Less", bias, 1.0), scores, s.one_of(-1e9, -3e38, -2.0))
    weights = s("Softmax", scores, axis=s.one_of(3, 3, 3, -1, 2))
    if s.chance(0.1):
        s.returns(weights, 4)
    return s("Reshape", s("Transpose", s("MatMul", weights, value), perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def case(seed):
    s = Script(seed, [11, 13, 14, 17, 18, 20, 23])
    x = norm(s, embedding(s))
    total = s.either_way("Add", x, s.layer(attention(s, x), WIDTH, WIDTH))
    if s.chance(0.3):
        s.returns(total, 3)
    s.returns(gelu(s, s.layer(norm(s, total), WIDTH, WIDTH)), 3)
    model = s.model()

    def feed(**sizes):
        made = {}
        has_cache = any(value.name == "k" for value in model.graph.input)
        sizes.setdefault("K", sizes["S"] + sizes["P"] * has_cache)
        for value in model.graph.input:
            shape = [axis.dim_value or sizes[axis.dim_param] for axis in value.type.tensor_type.shape.dim]
            made[value.name] = s.numbers.integers(-ROWS, ROWS, shape) if len(shape) == 2 else s.noise(*shape)
        if "bias" in made:
            made["bias"][..., 0] = 0  # No query is without keys, for which a fused operator may give another result.
        return made

    return model, [
        feed(B=2, N=2, S=5, Q=5, P=3),
        feed(B=1, N=3, S=4, Q=4, P=2),
        feed(B=3, N=1, S=1, Q=4, P=0),
        feed(B=2, N=2, S=8, Q=1, P=1, K=1),
    ]
