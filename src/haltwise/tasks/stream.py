"""A user's file, or standard input, that is read a part at a time, so that memory stays flat."""

import codecs
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from haltwise.utils.storage import UTF8, codec, open_text, undecodable

PART_ROWS = 4096
T = TypeVar("T")


class StreamEnded(Exception):  # noqa: N818
    """All of a stream's parts have been read."""


class Stream:
    """It stands for a path. Each call of `read_table` or `read_inputs` on it reads its next part."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.name, self.suffix = (
            path,
            path.name if path else "standard input",
            path.suffix if path else "",
        )
        self._parts: Iterator[list[Any]] | None = None

    def __str__(self) -> str:
        return str(self.path or self.name)

    def next_part(self, start: Callable[[], Iterator[list[T]]]) -> list[T]:
        """`start` gives all of the parts, and is called only the first time."""
        self._parts = self._parts or start()
        if (part := next(self._parts, None)) is None:
            raise StreamEnded
        return part


InputFile = Path | Stream | None  # None is standard input


def in_parts(rows: Iterable[T]) -> Iterator[list[T]]:
    rows = iter(rows)
    while part := list(islice(rows, PART_ROWS)):
        yield part


def lines_in_parts(path: Path | None, encoding: str = UTF8) -> Iterator[list[str]]:
    """A file's lines. A part of standard input is what has arrived, so that a slow writer is answered."""
    if path is not None or not hasattr(sys.stdin, "buffer"):
        with open_text(path, encoding) if path else nullcontext(sys.stdin) as file:
            yield from in_parts(file)
        return
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec(encoding))(), translate=True)
    stdin: Any = sys.stdin.buffer
    unfinished = ""
    try:
        while arrived := stdin.read1(2**18):
            *lines, unfinished = (unfinished + decoder.decode(arrived)).split("\n")
            yield from in_parts(lines)
        yield (unfinished + decoder.decode(b"", final=True)).split("\n")
    except UnicodeError as error:
        raise undecodable("standard input", error, encoding) from None
