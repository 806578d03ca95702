"""Aligned columns of plain text, for the summaries."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_ANY_WIDTH = 1_000_000  # A line is never wrapped or cut, so that it can be copied and searched for.


def printable(text: str) -> str:
    """Names come from a model's author, and must not reach a terminal as escape codes or new lines."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def table(rows: Sequence[Sequence[str]], of_figures: bool = False) -> str:
    """In a table `of_figures`, all columns but the first are aligned on the right."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="right" if of_figures and at else "left") for at in range(len(rows[0])))
    grid = Table.grid(*columns, padding=(0, 2 if of_figures else 1))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    lines = Console(width=_ANY_WIDTH).render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def labelled(sections: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Each label stands beside the first of its lines. A section without lines is left out."""
    return table([("" if at else label, line) for label, lines in sections for at, line in enumerate(lines)])
