"""Results go to standard output, and messages to standard error."""

import io
import json
import logging
import shlex
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from haltwise.reporting.pieces import Note, Piece, Table
from haltwise.reporting.terminal import print_pieces
from haltwise.utils.errors import escape_control_characters
from haltwise.utils.progress import PipeConsole, silence
from haltwise.utils.storage import Json, write_csv

WIDTH = 100  # columns, unless the terminal is narrower
MOST_DRAWN_ROWS = 200  # drawing a table takes longer than most models do


def show(*pieces: Piece | str) -> None:
    """Print tables, notes and plain paragraphs."""
    console = PipeConsole(highlight=False, force_jupyter=False)
    console.width = min(console.width, WIDTH) if sys.stdout.isatty() else WIDTH
    print_pieces((Note(piece) if isinstance(piece, str) else piece for piece in pieces), console)


def show_next(*command: object, more: bool = False, **files: Path) -> None:
    """End a result with its files and the next command, unwrapped so that they can be pasted."""
    lines = ["", *(f"{name.capitalize()}: {path}" for name, path in files.items())]
    lines += ["Add --verbose for the details."] if more else []
    lines += [f"Next: haltwise {shlex.join(map(str, command))}"] if command else []
    _write(escape_control_characters("\n".join(lines)), sys.stdout)


def print_json(content: Any) -> None:
    _write(json.dumps(content, indent=1, allow_nan=False), sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # the command still finishes, and gives its own exit code
        silence(stream)


def write_rows(parts: Iterator[list[Json]], out: Path | None, *, json: bool) -> None:
    """Print a table's parts as they come, or save them as CSV. The first part decides the columns."""
    first = next(parts)
    header = list(first[0])
    parts = chain([first], parts)
    parts = _as_json(parts) if json else parts
    tables = ([[row.get(name) for name in header] for row in part] for part in parts)
    if out:
        write_csv(out, header, chain.from_iterable(tables))
        return
    for number, rows in enumerate(tables):
        if not json and sys.stdout.isatty() and len(rows) <= MOST_DRAWN_ROWS:
            show(Table("", header, rows))
        elif not json:
            print(
                "\n".join("\t".join(map(_plain, row)) for row in ([] if number else [header]) + rows),
                flush=True,
            )


def _as_json(parts: Iterator[list[Json]]) -> Iterator[list[Json]]:
    """Pass the parts on, while printing them as one JSON array."""
    for number, part in enumerate(parts):
        print(
            "," if number else "[",
            json.dumps(part, indent=1, allow_nan=False)[1:-2],
            sep="",
            end="",
            flush=True,
        )
        yield part
    print("\n]")


def _plain(cell: object) -> str:
    text = "" if cell is None else escape_control_characters(cell)
    return text.replace("\t", "\\t").replace("\n", "\\n")


def complain(message: str) -> None:
    _write(f"haltwise: {escape_control_characters(message)}", sys.stderr)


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
