"""Texts from plain or JSONL files, a line at a time, so that a corpus need not fit in memory."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from haltwise.errors import InputError, located, log
from haltwise.storage import PathLike, open_text
from haltwise.tasks.table import column_name

SUFFIXES = (".txt", ".raw", ".jsonl")  # of the files that are read from a folder
JSON_LINES = (".jsonl", ".ndjson")

# Plain text is cut at the first line end after this many characters. A text is the unit that splits,
# intervals and certificates take as independent.
TEXT_CHARACTERS = 1_000


def read_texts(path: PathLike) -> list[str]:
    return list(each_text(path))


def each_text(path: PathLike) -> Iterator[str]:
    """The texts of a file, or of the files in a folder. There is at least one."""
    found = False
    for file in text_files(path):
        with open_text(file) as lines, located(file):
            for text in _from_jsonl(lines) if file.suffix.lower() in JSON_LINES else _from_plain(lines):
                found = True
                yield text
    if not found:
        raise InputError(f"{path}: has no text; give a file, or a folder of {', '.join(SUFFIXES)} files")


def text_files(path: PathLike) -> list[Path]:
    if not Path(path).is_dir():
        if Path(path).suffix.lower() in (".json", ".csv", ".tsv"):
            log.warning("%s: is read as plain text, markup and all; give a text on each line as .jsonl", path)
        return [Path(path)]
    files = sorted(file for file in Path(path).rglob("[!.]*") if file.suffix.lower() in SUFFIXES)
    if hidden := [
        file for file in files if any(part.startswith(".") for part in file.relative_to(path).parts)
    ]:
        log.warning("%s: files in hidden folders are read too, such as %s", path, hidden[0])
    return files


def _from_plain(lines: Iterable[str]) -> Iterator[str]:
    """A short remainder joins the text before it."""
    ready, growing = "", ""
    for line in lines:
        growing += line
        if len(growing) >= TEXT_CHARACTERS and line.strip():
            if ready:
                yield ready
            ready, growing = growing, ""
    if (ready + growing).strip():
        yield ready + growing


def _from_jsonl(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {number}: not JSON ({error})") from None
        text = (
            {column_name(key): cell for key, cell in row.items()}.get("text")
            if isinstance(row, dict)
            else row
        )
        if not isinstance(text, str):
            raise InputError(f'line {number}: has no text; write each line as {{"text": "..."}}')
        if text.strip():
            yield text
