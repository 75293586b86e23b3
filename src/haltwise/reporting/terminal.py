"""Pieces as text for a terminal. Users' text stays text: no markup or control character in it is obeyed."""

import re
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from haltwise.reporting.pieces import Note, Piece, Table
from haltwise.utils.errors import escape_control_characters

UNWRAPPED = 10_000  # a width for output that has none, such as a pipe
_FIGURE = re.compile(r"[-+]?\d|n/a|$", re.IGNORECASE)  # how a cell starts in a column of numbers


def print_pieces(pieces: Iterable[Piece], console: Console) -> None:
    """Print notes and tables with a blank line between them. Figures are left out."""
    for index, piece in enumerate(each for each in pieces if isinstance(each, Note | Table)):
        if index:
            console.print()
        if piece.title:
            console.print(plain(piece.title, "bold"))
        if isinstance(piece, Table):
            console.print(_table(piece))
            continue
        console.print(plain(piece.text))
        for heading, items in piece.lists.items():
            for line in [f"{heading}:", *(f"- {item}" for item in items)] if items else ():
                console.print(plain(line))


def as_text(pieces: Iterable[Piece]) -> str:
    console = Console(width=UNWRAPPED, color_system=None, force_jupyter=False, highlight=False)
    with console.capture() as capture:
        print_pieces(pieces, console)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def plain(text: object, style: str = "") -> Text:
    return Text(escape_control_characters(text).expandtabs(), style=style)


def _table(table: Table) -> RichTable:
    made = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    lines = [[plain("n/a" if cell is None else cell) for cell in row] for row in table.rows]
    for column, name in enumerate(table.header):
        numbers = column and all(_FIGURE.match(line[column].plain) for line in lines)
        made.add_column(plain(name), justify="right" if numbers else "left", overflow="fold")
    for line in lines:
        made.add_row(*line)
    return made
