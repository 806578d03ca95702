"""Small detectors with known answers. Each finds the brightest cells of a grid, as red or blue objects."""

import numpy as np
from onnx import helper
from PIL import Image, ImageDraw

from tests.kit import parse

SIDE, CELL = 64, 16
CELLS = (SIDE // CELL) ** 2
NAMES = {0: "red", 1: "blue"}

_SCORES = f"""cells = AveragePool<kernel_shape=[{CELL},{CELL}], strides=[{CELL},{CELL}]>(images)  seen = Conv(cells, w, b)
    flat = Reshape(seen, shape)  sure = Sigmoid(flat)  scores = Mul(sure, gain)
    first = Slice(scores, zero, one, one)  none = Mul(first, nothing)  centres = Add(none, grid)  corners = Add(none, edges)"""
_TOP = """best = ReduceMax<axes=[1], keepdims=0>(scores)  kinds = ArgMax<axis=1, keepdims=0>(scores)  by_box = Transpose<perm=[0,2,1]>(corners)"""
_LAYOUTS = {
    "anchors last": ("float[N,?,?] output0", "output0 = Concat<axis=1>(centres, scores)"),
    "objectness": (
        "float[N,?,?] output0",
        "all = Add(none, whole) t = Concat<axis=1>(centres, all, scores) output0 = Transpose<perm=[0,2,1]>(t)",
    ),
    "masks": (
        "float[N,?,?] output0, float[N,3,?,?] output1",
        "m = Slice(centres, zero, three, one) output0 = Concat<axis=1>(centres, scores, m) output1 = Identity(cells)",
    ),
    "end to end": (
        "float[N,?,6] output0",
        f"{_TOP} k = Cast<to=1>(kinds) s = Unsqueeze(best, two) c = Unsqueeze(k, two) output0 = Concat<axis=2>(by_box, s, c)",
    ),
    "separate": (
        "int64[N,?] labels, float[N,?,4] boxes, float[N,?] confidence",
        f"{_TOP} labels = Identity(kinds) boxes = Identity(by_box) confidence = Identity(best)",
    ),
}
LAYOUTS = list(_LAYOUTS)


def detector(layout="anchors last", gain=1.0, has_metadata=True):
    outputs, last_nodes = _LAYOUTS[layout]
    y, x = np.mgrid[CELL // 2 : SIDE : CELL, CELL // 2 : SIDE : CELL].reshape(2, -1).astype(np.float32)
    stored = {"w": np.float32([[12, -12, 0], [0, -12, 12]]).reshape(2, 3, 1, 1), "b": [-6.0, -6.0], "shape": [0, 2, -1]}
    stored |= {
        "grid": np.stack([x, y, 0 * x + CELL, 0 * x + CELL]),
        "edges": np.stack([x, y, x + CELL, y + CELL]) - CELL / 2,
    }
    stored |= {"gain": gain, "nothing": 0.0, "whole": 1.0, "zero": [0], "one": [1], "two": [2], "three": [3]}
    model = parse(f"(float[N,3,{SIDE},{SIDE}] images) => ({outputs}) {{ {_SCORES} {last_nodes} }}", **stored)
    if has_metadata:
        helper.set_model_props(model, {"task": "detect", "imgsz": str([SIDE, SIDE]), "names": str(NAMES)})
    return model


def photographs(folder, count=4):
    """Wide images, so that a letterbox both scales and shifts them. Each has one object, and a label in YOLO's format."""
    folder.mkdir(parents=True)
    for number in range(count):
        image, kind, (column, row) = Image.new("RGB", (2 * SIDE, SIDE)), number % 2, (number % 4, number // 2 % 2)
        left, top, side = 2 * CELL * column, 2 * CELL * row, 2 * CELL
        ImageDraw.Draw(image).rectangle((left, top, left + side - 1, top + side - 1), NAMES[kind])
        image.save(folder / f"{number}.png")
        box = ((left + CELL) / image.width, (top + CELL) / image.height, side / image.width, side / image.height)
        (folder / f"{number}.txt").write_text(" ".join(map(str, (kind, *box))))
    return folder
