"""The rows of a file in any format, or of standard input, a part at a time so that memory stays flat."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, count, groupby
from pathlib import Path
from typing import Any

from haltwise.tasks.tables.cells import Row, column_name, column_names
from haltwise.tasks.tables.delimited import ADD_HEADER, DELIMITERS, Headings, delimited_rows
from haltwise.tasks.tables.lines import arriving_lines, file_lines
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import UTF8

JSON = (".jsonl", ".ndjson", ".json")
CONLL = (".conll", ".iob", ".iob2", ".bio")
TABLES = (".csv", ".tsv", *JSON, *CONLL, ".parquet")
PART_ROWS = 4096
PART_CHARACTERS = 2**24  # a part of long texts has fewer rows
_NOT_READ = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".gz", ".zip", ".pkl")


@dataclass(frozen=True)
class GivenRows:
    """A table that a program gives as mappings."""

    mappings: Sequence[Mapping[Any, Any]]


Source = Path | GivenRows | None  # None is standard input


def describe(source: Source) -> str:
    """A source as a message names it."""
    if isinstance(source, GivenRows):
        return "the inputs"
    return "standard input" if source is None else str(source)


def is_table(source: Source, headings: Headings, encoding: str) -> bool:
    """Whether a source has columns. A file of another suffix, such as .txt, has if it opens with a header."""
    if not isinstance(source, Path):
        return source is not None
    if source.suffix.lower() in (*TABLES, *_NOT_READ):
        return True
    first = next(filter(str.strip, file_lines(source, encoding)), "") if source.is_file() else ""
    return _header_width(first, headings) > 1


def table_rows(source: Path | GivenRows, headings: Headings, encoding: str = UTF8) -> Iterator[Row]:
    """A table's rows. A JSON row has only the keys that it was given, and only CSV's cells are all text."""
    if isinstance(source, GivenRows):
        return (_given_row(f"row {number}", cells) for number, cells in enumerate(source.mappings, 1))
    if source.suffix.lower() in _NOT_READ:
        raise InputError("this file type is not supported; save it as .csv, .jsonl or .parquet")
    if source.suffix.lower() == ".parquet":
        return _parquet_rows(source)
    lines = partial(file_lines, source, encoding)
    if source.suffix.lower() in JSON:
        return _json_rows(lines())
    if source.suffix.lower() in CONLL:
        return _sentence_rows(lines())
    can_be_read_again = source.is_file()  # which a named pipe cannot
    return delimited_rows(lines if can_be_read_again else list(lines()).__iter__, source, headings)


def line_parts(path: Path | None, headings: Headings, encoding: str) -> Iterator[list[Row]]:
    """Each line as a row with one column, text. Blank lines count, except at the end of a file."""
    arrivals = [_without_blank_end(file_lines(path, encoding))] if path else arriving_lines(encoding)
    numbers = count(1)
    for lines in arrivals:
        rows = (Row(f"line {next(numbers)}", {"text": line.strip()}) for line in lines)
        for part in in_parts(rows):
            if part[0].place == "line 1" and _header_width(part[0].cells["text"], headings):
                raise InputError(
                    "line 1: is a table's header; give a table as a file named .csv or .tsv, or remove it"
                )
            yield part


def check_has_no_columns(rows: list[Row]) -> None:
    """Refuse lines of text that are a table without a header, whose labels would be read as text."""
    tabs = {row.cells["text"].count("\t") for row in rows if row.cells["text"]}
    if len(rows) > 1 and len(tabs) == 1 and tabs != {0}:
        raise InputError(f"every line has columns, separated by tabs; name it .tsv, and {ADD_HEADER}")


def in_parts(rows: Iterable[Row]) -> Iterator[list[Row]]:
    part: list[Row] = []
    characters = 0
    for row in rows:
        part.append(row)
        characters += sum([len(cell) for cell in row.cells.values() if isinstance(cell, str)])
        if len(part) == PART_ROWS or characters > PART_CHARACTERS:
            yield part
            part = []
            characters = 0
    if part:
        yield part


def label_names(source: Source, column: str) -> tuple[str, ...]:
    """The names of a column's numbers, where `datasets` wrote the file from one ClassLabel or a list."""
    if not (isinstance(source, Path) and source.suffix.lower() == ".parquet"):
        return ()
    with _open_parquet(source) as file:
        described = _parse((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    match described:
        case {"info": {"features": dict() as features}}:
            match {column_name(name): feature for name, feature in features.items()}.get(column):
                case (
                    {"_type": "ClassLabel", "names": [*names]}
                    | {"feature": {"names": [*names]}}
                    | [{"names": [*names]}]
                ):
                    return tuple(map(str, names))
    return ()


def _sentence_rows(lines: Iterable[str]) -> Iterator[Row]:
    """CoNLL has a word and, last, its tag on each line, and a blank line after each sentence."""
    numbered = ((number, line.split()) for number, line in enumerate(lines, 1))
    for is_a_word, run in groupby(numbered, lambda each: each[1][:1] not in ([], ["-DOCSTART-"])):
        numbers, cells = zip(*run, strict=True)
        if is_a_word:
            for number in compress(numbers, (len(each) < 2 for each in cells)):
                raise InputError(f"line {number}: must have a word and its tag")
            words = {"tokens": [each[0] for each in cells], "tags": [each[-1] for each in cells]}
            yield Row(f"line {numbers[0]}", words)


def _header_width(line: str, headings: Headings) -> int:
    """The number of columns that a line names, or 0 if it is a text such as "Input, output and ports"."""
    for delimiter in sorted(DELIMITERS, key=line[:1000].count, reverse=True):
        cells = [cell.strip('"\n') for cell in line[:1000].split(delimiter)]
        known = headings.among(cells)
        is_terse = all(len(cell.split()) <= 2 and not cell.startswith(" ") for cell in cells)
        if len(known) > 1 or (known and is_terse):
            return len(cells)
    return 0


def _without_blank_end(lines: Iterable[str]) -> Iterator[str]:
    blanks = 0
    for line in lines:
        if line.strip():
            yield from [""] * blanks + [line]
            blanks = 0
        else:
            blanks += 1


def _json_rows(lines: Iterator[str]) -> Iterator[Row]:
    """An object on each line, or one array of objects."""
    for number, line in enumerate(lines, 1):
        text = line.lstrip("\ufeff").strip()  # files that were joined keep their byte-order marks
        if text.startswith("["):
            with error_context(f"line {number}"):
                array = _parse("".join([text, "\n", *lines]))
            yield from (_json_row(f"row {index}", item) for index, item in enumerate(array, 1))
        elif text:
            with error_context(f"line {number}"):
                value = _parse(text)
            yield _json_row(f"line {number}", value)


def _parse(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"truncated, or not JSON ({error}); give one object on each line, or one array of objects"
        ) from None


def _json_row(place: str, value: Any) -> Row:
    if isinstance(value, str):
        return Row(place, {"text": value})
    with error_context(place):
        if not isinstance(value, dict):
            raise InputError(f"a row must be a JSON object, not {json.dumps(value):.40}")
        return Row(place, dict(zip(column_names(value), value.values(), strict=True)))


def _given_row(place: str, cells: Mapping[Any, Any]) -> Row:
    # A data frame's cells may be NumPy's arrays and numbers.
    plain = {str(name): cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in cells.items()}
    return _json_row(place, plain)


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # slow to import

    try:
        with path.open("rb") as file:  # given a name, pyarrow would also follow a URL
            yield pyarrow.parquet.ParquetFile(file)
    except (OSError, pyarrow.ArrowException) as error:
        cause = getattr(error, "strerror", None) or f"truncated, or not a Parquet file ({error})"
        raise InputError(cause) from None


def _parquet_rows(path: Path) -> Iterator[Row]:
    with _open_parquet(path) as file:
        names = column_names(file.schema_arrow.names)
        batches = (zip(*map(_cells, batch.columns), strict=True) for batch in file.iter_batches(256))
        for number, cells in enumerate(chain.from_iterable(batches), 1):
            yield Row(f"row {number}", dict(zip(names, cells, strict=True)))


def _cells(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        # Python has no such values, as for nanoseconds. The type stands in, and is refused if it is read.
        return [column.type] * len(column)
