"""Reads an Einsum's equation. An ellipsis is written as one dot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.shapes import Shape


class AsMatMul(NamedTuple):
    """The letters of an Einsum that is a MatMul of two transposed operands, by the part that their axes play."""

    batch: str
    rows: str
    summed: str
    columns: str


def sides(node: NodeProto) -> tuple[list[str], str]:
    """The letters of each operand, and those of the result."""
    given, arrow, result = (
        walk.attribute(node, "equation").decode().replace(" ", "").replace("...", ".").partition("->")
    )
    if not arrow:
        single = (letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "." * ("." in given) + "".join(sorted(single))
    return given.split(","), result


def summed_letters(node: NodeProto) -> list[str]:
    operands, result = sides(node)
    return [letter for letter in dict.fromkeys("".join(operands)) if letter not in result]


def as_matmul(node: NodeProto) -> AsMatMul | None:
    operands, result = sides(node)
    if len(operands) != 2:
        return None
    (first, second), summed = operands, "".join(summed_letters(node))
    if "." in summed or not set(summed) <= set(first) & set(second):
        return None
    letters = result.replace(".", "")
    rows = "".join(letter for letter in letters if letter not in second)
    columns = "".join(letter for letter in letters if letter not in first)
    return AsMatMul("".join(letter for letter in letters if letter not in rows + columns), rows, summed, columns)


def terms(node: NodeProto, shapes: Mapping[str, Shape]) -> int | None:
    """How many terms each element adds up. None if that is not known."""
    sizes: dict[str, int] = {}
    for name, letters in zip(node.input, sides(node)[0], strict=True):
        shape, (leading, _, trailing) = shapes.get(name, ()), letters.partition(".")
        pairs = (*zip(leading, shape, strict=False), *zip(trailing[::-1], shape[::-1], strict=False))
        sizes |= {letter: max(size, sizes.get(letter, 0)) for letter, size in pairs if isinstance(size, int)}
    count = 1
    for letter in summed_letters(node):
        if letter not in sizes:
            return None
        count *= sizes[letter]
    return count
