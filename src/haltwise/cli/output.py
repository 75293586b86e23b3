"""Results go to standard output, and messages to standard error."""

import io
import json
import logging
import sys
from typing import Any

from rich.console import Console

from haltwise.reporting.pieces import Note, Piece
from haltwise.reporting.terminal import UNWRAPPED, print_pieces
from haltwise.utils.errors import escape_control_characters


def show(*pieces: Piece | str) -> None:
    """Print tables, notes and plain paragraphs."""
    console = Console(highlight=False, force_jupyter=False, width=None if sys.stdout.isatty() else UNWRAPPED)
    print_pieces((Note(piece) if isinstance(piece, str) else piece for piece in pieces), console)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def complain(message: str) -> None:
    print(f"haltwise: {escape_control_characters(message)}", file=sys.stderr)


class Messages(logging.Handler):
    """Prints the package's log. A warning is printed once, though a study may read one file for many runs."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING or record.getMessage() not in self.said:
            self.said.add(record.getMessage())
            complain(record.getMessage())


def use_utf8() -> None:
    """Write UTF-8. Pipes on Windows otherwise use a code page that lacks most of Unicode."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
