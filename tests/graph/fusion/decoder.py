"""One layer of a decoder as exporters write it: rotary positions, grouped queries, a cache, and a causal mask."""

import numpy as np

from tests.graph.fusion.graphs import RMS_NORM, graph, renamed
from tests.kit import matrix, normal

HEADS, KEY_HEADS, SIZE = 6, 2, 8


def _rotated(x):
    return f"""
        {x}_low = Slice({x}, first, middle_at, last)  {x}_high = Slice({x}, middle_at, end_at, last)
        {x}_negated = Neg({x}_high)  {x}_turned = Concat<axis=-1>({x}_negated, {x}_low)
        {x}_cos = Mul({x}, cos)  {x}_sin = Mul({x}_turned, sin)  {x}_rotated = Add({x}_cos, {x}_sin)"""


def _repeated(x):
    return f"""
        {x}_open = Unsqueeze({x}, third)  {x}_grown = Expand({x}_open, groups)
        {x}_batch = Shape<end=1>({x})  {x}_length = Shape<start=2, end=3>({x})
        {x}_shape = Concat<axis=0>({x}_batch, heads, {x}_length, end_at)  {x}_all = Reshape({x}_grown, {x}_shape)"""


def decoder(edit=lambda body: body):
    projections = " ".join(
        f"{n}0 = MatMul(normed, w{n})  {n}1 = Reshape({n}0, {split})  {n} = Transpose<perm=[0,2,1,3]>({n}1)"
        for n, split in (("q", "split"), ("k", "key_split"), ("v", "key_split"))
    )
    body = f"""
        {renamed(RMS_NORM, y="normed")} {projections}
        places = Cast<to=1>(position_ids)  column = Unsqueeze(places, last)  angles = Mul(column, frequencies)
        twice = Concat<axis=-1>(angles, angles)  wide = Unsqueeze(twice, second)  cos = Cos(wide)  sin = Sin(wide)
        {_rotated("q")} {_rotated("k")}
        keys = Concat<axis=2>(past_k, k_rotated)  values = Concat<axis=2>(past_v, v)
        {_repeated("keys")} {_repeated("values")}
        kt = Transpose<perm=[0,1,3,2]>(keys_all)  qk = MatMul(q_rotated, kt)  scores = Mul(qk, quarter)
        bias = Where(mask, zero, lowest)  masked = Add(scores, bias)  p = Softmax<axis=-1>(masked)
        c = MatMul(p, values_all)  ct = Transpose<perm=[0,2,1,3]>(c)  joined = Reshape(ct, merge)
        o = MatMul(joined, wo)  y = Add(o, x)"""
    return graph(
        edit(body),
        "float[B,S,48] x, int64[B,S] position_ids, bool[B,1,S,T] mask, float[B,2,P,8] past_k, float[B,2,P,8] past_v",
        "float[B,S,48] y, float[B,2,T,8] keys, float[B,2,T,8] values",
        opset=18,
        **{name: matrix(48, KEY_HEADS * SIZE, seed) for seed, name in enumerate(["wk", "wv"])},
        **{"split": [0, 0, HEADS, SIZE], "key_split": [0, 0, KEY_HEADS, SIZE], "groups": [1, 1, 3, 1, 1]},
        **{"second": [1], "third": [2], "heads": [HEADS], "middle_at": [SIZE // 2], "end_at": [SIZE]},
        frequencies=np.float32([1, 0.3, 0.1, 0.03]),
    )


def decoder_feed(new, past):
    """Two rows, of which the second is padded on the left."""
    real = np.arange(past + new) >= np.array([[0], [min(2, past + new - 1)]])
    causal = np.arange(past + new) <= past + np.arange(new)[:, None]
    itself = np.arange(past + new) == past + np.arange(new)[:, None]
    return {
        "x": normal(2, new, 48),
        "position_ids": np.maximum(real.cumsum(axis=1) - 1, 0)[:, past:],
        "mask": causal & real[:, None, None] | itself,
        **{name: normal(2, KEY_HEADS, past, SIZE, seed=seed) for seed, name in enumerate(["past_k", "past_v"])},
    }
