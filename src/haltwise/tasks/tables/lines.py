"""The lines of a text file or of standard input. Bytes that are not text are refused with their line."""

import codecs
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haltwise.tasks.tables.cells import SURROGATE
from haltwise.utils.errors import InputError
from haltwise.utils.storage import codec

_KEEP_BAD_BYTES = "surrogateescape"  # they become surrogates, which no decoded text has otherwise


def file_lines(path: Path, encoding: str) -> Iterator[str]:
    """A file's lines, each with its newline."""
    try:
        with path.open(encoding=codec(encoding), errors=_KEEP_BAD_BYTES) as file:
            for number, line in enumerate(file, 1):
                yield _checked(line, number, encoding)
    except UnicodeError:
        raise _not_text(encoding) from None
    except OSError as error:
        raise InputError(str(error.strerror)) from None


def arriving_lines(encoding: str) -> Iterator[list[str]]:
    """The lines of standard input, as many at a time as have arrived, so that a slow writer is answered."""
    count = 0
    unfinished: list[str] = []  # the pieces of a line that has not ended yet
    for text in _arriving_text(encoding):
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished.clear()
            yield [_checked(line, number, encoding) for number, line in enumerate(lines, count + 1)]
            count += len(lines)
        unfinished.append(rest)
    if any(unfinished):
        yield [_checked("".join(unfinished), count + 1, encoding)]


def _arriving_text(encoding: str) -> Iterator[str]:
    if not hasattr(sys.stdin, "buffer"):  # a program has replaced it with text of its own
        yield sys.stdin.read()
        return
    decode = codecs.getincrementaldecoder(codec(encoding))(_KEEP_BAD_BYTES)
    decoder = io.IncrementalNewlineDecoder(decode, translate=True)
    stdin: Any = sys.stdin.buffer
    try:
        while arrived := stdin.read1(2**18):
            yield decoder.decode(arrived)
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise _not_text(encoding) from None


def _checked(line: str, number: int, encoding: str) -> str:
    # UTF-16 without a byte-order mark is valid UTF-8, with a zero beside each letter.
    if (not line.isascii() and SURROGATE.search(line)) or (number == 1 and "\0" in line):
        raise InputError(f"line {number}: {_not_text(encoding)}")
    return line


def _not_text(encoding: str) -> InputError:
    return InputError(
        f"not {encoding} text; save it as UTF-8, or name its encoding with --encoding, such as UTF-16 or "
        "cp1252"
    )
