"""Pieces as text for a terminal. Users' text stays text: no markup or control character in it is obeyed."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from haltwise.reporting.pieces import Facts, Note, Piece, Table
from haltwise.utils.errors import escape_control_characters

UNWRAPPED = 10_000  # a width for text that has none
NARROWEST_WORDS = 20  # the width to which a column of words may fold
_GAP = 3  # between columns
_FIGURE = re.compile(r"[-+]?\d|n/a|$", re.IGNORECASE)  # how a cell starts in a column of numbers


def print_pieces(pieces: Iterable[Piece], console: Console) -> None:
    """Print notes, facts and tables with a blank line between them. Figures are left out."""
    for index, piece in enumerate(each for each in pieces if isinstance(each, Note | Facts | Table)):
        if index:
            console.print()
        if isinstance(piece, Facts):
            grid = RichTable.grid(padding=(0, 2))
            for name, value in piece.values.items():
                grid.add_row(plain(name, "bold"), plain(value))
            console.print(grid)
            continue
        if piece.title:
            console.print(plain(piece.title, "bold"))
        if isinstance(piece, Table):
            for number, part in enumerate(_tables(piece, console.width)):
                if number:
                    console.print()
                console.print(part)
            continue
        console.print(plain(piece.text))
        for heading, items in piece.lists.items():
            if items:
                console.print(plain(f"\n{heading}:"))
            for item in items:
                lines = plain(item).wrap(console, console.width - 2)
                console.print(Text("- ") + Text("\n  ").join(lines))


def as_text(pieces: Iterable[Piece]) -> str:
    console = Console(width=UNWRAPPED, color_system=None, force_jupyter=False, highlight=False)
    with console.capture() as capture:
        print_pieces(pieces, console)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def plain(text: object, style: str = "") -> Text:
    return Text(escape_control_characters(text).expandtabs(), style=style)


def _tables(table: Table, width: int) -> Iterator[RichTable]:
    """The table, in parts if it is too wide. Each part repeats the first column, and no number folds."""
    lines = [[plain("n/a" if cell is None else cell) for cell in row] for row in table.rows]
    columns = range(len(table.header))
    numeric = [bool(at) and all(_FIGURE.match(line[at].plain) for line in lines) for at in columns]
    least = []
    widest = []
    for at, name in enumerate(table.header):
        cells = max((line[at].cell_len for line in lines), default=0)
        widest.append(max(cells, len(str(name))))
        word = max(map(len, str(name).split()), default=0)
        least.append(max(word, min(cells, width // 3 if numeric[at] else NARROWEST_WORDS)))
    parts: list[list[int]] = [[0]]
    for at in columns[1:]:
        if parts[-1][1:] and sum(least[each] + _GAP for each in parts[-1]) + least[at] > width:
            parts.append([0])
        parts[-1].append(at)
    for part in parts:
        made = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        is_tight = sum(widest[at] + _GAP for at in part) - _GAP > width  # then headings fold before words do
        for at in part:
            fixed = least[at] if numeric[at] and is_tight else None
            justify: Literal["left", "right"] = "right" if numeric[at] else "left"
            made.add_column(plain(table.header[at]), justify=justify, overflow="fold", width=fixed)
        for line in lines:
            made.add_row(*(line[at] for at in part))
        yield made
