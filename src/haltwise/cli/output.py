"""Results go to standard output and messages to standard error. Users' text stays text in both."""

import io
import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from haltwise.utils.errors import escape_control_characters

_FIGURE = re.compile(r"[-+]?\d|n/a|$", re.IGNORECASE)  # how a cell starts in a column of numbers


def say(*paragraphs: object) -> None:
    for paragraph in paragraphs:
        _console().print(Text(escape_control_characters(paragraph)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None) -> None:
    if title:
        _console().print(Text(f"\n{escape_control_characters(title)}", style="bold"))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    lines = [
        ["n/a" if cell is None else escape_control_characters(cell).expandtabs() for cell in row]
        for row in rows
    ]
    for column, name in enumerate(header):
        numbers = column and all(_FIGURE.match(line[column]) for line in lines)
        table.add_column(
            Text(escape_control_characters(name)), justify="right" if numbers else "left", overflow="fold"
        )
    for line in lines:
        table.add_row(*map(Text, line))
    _console().print(table)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def complain(message: str) -> None:
    print(f"haltwise: {escape_control_characters(message)}", file=sys.stderr)


class Notices(logging.Handler):
    """A warning is said once, though a study may read one file for many runs."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING or record.getMessage() not in self.said:
            self.said.add(record.getMessage())
            complain(record.getMessage())


def use_utf8() -> None:
    """Pipes on Windows otherwise use a code page that lacks most of Unicode."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _console() -> Console:
    # A pipe has no width, so nothing is wrapped there.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)
