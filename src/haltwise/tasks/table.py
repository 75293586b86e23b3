"""Read users' tables from CSV, TSV, JSONL, JSON and Parquet, and convert their cells to text or numbers."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from pathlib import Path
from string import punctuation
from typing import Any, TextIO
from unicodedata import normalize

from haltwise.tasks.stream import PART_ROWS, Stream, in_parts
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import UTF8, PathLike, open_text

HEADER_SEARCH_ROWS = 50
JSON_BLOCK = 2**16  # characters
BOOLEANS = {"false": 0, "true": 1}  # as labels, they are the numbers of two classes
_DIFFICULTIES = {"easy": 1.0, "medium": 2.0, "hard": 3.0}
_BLANK = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte-order marks


@dataclass(frozen=True)
class Row:
    """A row of a table, with its place in the file for error messages."""

    place: str  # "line 7", or "row 7" where a file has no lines
    cells: dict[str, Any]  # by `column_name`


@dataclass(frozen=True)
class GivenRows:
    """A table given as Python mappings instead of a file. Unlike a file's, its blank rows are kept."""

    mappings: Sequence[Mapping[Any, Any]]

    def rows(self) -> Iterator[Row]:
        for number, cells in enumerate(self.mappings, 1):
            # A data frame's cells may be NumPy's arrays and numbers.
            plain = (cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells.values())
            yield _row(f"row {number}", dict(zip(map(str, cells), plain, strict=True)))

    def __str__(self) -> str:
        return "the inputs"


Source = PathLike | GivenRows
Lines = Callable[[], Iterator[str]]  # each call goes through a file's lines again


def column_name(heading: str) -> str:
    """Normalise a heading's case and spacing, so that " Choice 1" and "choice-1" become "choice_1"."""
    return re.sub(r"[\s_-]+", "_", heading.replace("\ufeff", "").strip().casefold())


def read_table(
    path: Source | Stream, *, columns: Collection[str], hint: str | None = None, encoding: str = UTF8
) -> list[Row]:
    """Read a file's non-blank rows, of which there must be at least one.

    A CSV's header is the first row with two of `columns`, or else with one. The caller checks for the
    columns that it requires. CSV cells are stripped text, and "" where empty. Other formats keep their
    types, and a JSON row has only the keys that it was given. Where no header is found, `hint` ends the
    message, in place of a list of the columns.
    """
    if isinstance(path, GivenRows):
        return list(path.rows())
    if isinstance(path, Stream):
        return path.next_part(lambda: _with_same_columns(in_parts(_rows(str(path), columns, hint, encoding))))
    return list(_rows(path, columns, hint, encoding))


def _with_same_columns(parts: Iterator[list[Row]]) -> Iterator[list[Row]]:
    """A JSON row has only its own keys, so a short last part might otherwise seem to lack a column."""
    known: dict[str, None] = {}
    for part in parts:
        known |= dict.fromkeys(name for row in part for name in row.cells)
        yield [Row(part[0].place, known | part[0].cells), *part[1:]]


def _rows(path: PathLike, columns: Collection[str], hint: str | None, encoding: str) -> Iterator[Row]:
    suffix = Path(path).suffix.lower()
    if suffix not in (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"):
        raise InputError(f"{path}: this file type is not supported; save it as .csv, .jsonl or .parquet")
    with nullcontext() if suffix == ".parquet" else open_text(path, encoding) as file, error_context(path):
        if file is None:
            rows = _parquet_rows(path)
        elif "json" in suffix:
            rows = _json_rows(file)
        else:
            rows = _csv_rows(file, path, [column_name(column) for column in columns], hint)
        filled = (row for row in rows if any(cell not in (None, "") for cell in row.cells.values()))
        if (first := next(filled, None)) is None:
            raise InputError("has no rows")
        yield from chain([first], filled)


def csv_records(
    text: str | Iterable[str], delimiter: str = ",", **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    """Yield each CSV record of a text, or of its lines, with the number of the line that it starts on."""
    line, length = 1, 0

    def measured(lines: Iterable[str]) -> Iterator[str]:
        nonlocal length
        for each in lines:
            length += len(each)
            yield each

    lines = measured(io.StringIO(text) if isinstance(text, str) else text)
    reader = csv.reader(lines, delimiter=delimiter, **{"strict": True, **dialect})
    try:
        for cells in reader:
            yield line, cells
            line, length = reader.line_num + 1, 0
    except csv.Error as error:
        # csv has one exception for all faults, so the record's length tells which this is.
        if length > csv.field_size_limit():
            raise InputError(
                f"line {line}: a cell is too long, with over {csv.field_size_limit():,} characters, or its "
                "quote is never closed; shorten or close it"
            ) from None
        raise InputError(
            f"line {line}: a quote is stray or never closed ({error}); "
            'put a cell that holds quotes in quotes, and double those inside: "a ""quoted"" word"'
        ) from None


def _column_names(headings: Iterable[str]) -> list[str]:
    names = [column_name(heading) for heading in headings]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"two columns are called {name!r:.80}; rename one")
        seen.add(name)
    return names


def _find_header(lines: Lines, columns: list[str], hint: str | None) -> tuple[str, int]:
    """Return the delimiter and the number of the header's line."""
    candidates = []
    for delimiter in ",;\t|":
        records = csv_records(lines(), delimiter, skipinitialspace=True, strict=False)
        with suppress(InputError):  # if this is the right delimiter, reading the rows reports the fault
            for line, cells in islice(records, HEADER_SEARCH_ROWS):
                names = {column_name(cell) for cell in cells} - {""}
                if known := len(names.intersection(columns)):
                    # A one-cell title or a later row may also hold a column's name, so both rank lower.
                    rank = (min(known, 2), len(names) > 1, -line, known, len(names))
                    candidates.append((rank, delimiter, line))
    if not candidates:
        first = next(filter(None, map(str.strip, lines())))
        wanted = ", ".join(columns) if hint is None else "that are usual"
        raise InputError(
            f"no header row names any of the columns {wanted}; the file starts {first[:80]!r}{hint or ''}"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _table_records(lines: Lines, delimiter: str, path: PathLike) -> Iterator[tuple[int, list[str]]]:
    """Parse the records. If all lines have equally many delimiters, allow for quotes that are plain text."""
    widths = {line.count(delimiter) for line in lines() if line.strip()}
    if len(widths) == 1 and widths != {0}:
        holds_a_row = re.compile(rf"{re.escape(delimiter)}\S.*\n").search
        try:
            records = csv_records(lines(), delimiter, skipinitialspace=True)
            joined = [line for line, cells in records if any(map(holds_a_row, cells))]
        except InputError:
            if delimiter != "\t":
                raise
            log.warning("%s: a quote does not enclose its cell, so all quotes are read as text", path)
            return csv_records(lines(), delimiter, quoting=csv.QUOTE_NONE)  # as Google Sheets writes TSV
        if joined:
            log.warning("%s: line %d: a quoted cell runs over lines that look like rows", path, joined[0])
    return csv_records(lines(), delimiter, skipinitialspace=True)


def _csv_rows(file: TextIO, path: PathLike, columns: list[str], hint: str | None) -> Iterator[Row]:
    file = file if file.seekable() else io.StringIO(file.read())

    def lines(first: int = 1) -> Iterator[str]:
        """The file from its start again, with the lines before `first` left blank."""
        file.seek(0)
        return (line if number >= first else "\n" for number, line in enumerate(file, 1))

    if not any(map(str.strip, lines())):
        return
    delimiter, header_line = _find_header(lines, columns, hint)
    if any(line.strip(f' "\n{delimiter}') for line in islice(lines(), header_line - 1)):
        log.warning("%s: the header is on line %d; what is above it is not read", path, header_line)
    records = _table_records(partial(lines, header_line), delimiter, path)
    header = next(cells for _, cells in records if cells)
    with error_context(f"line {header_line}"):
        names = _column_names(header)
    while not names[-1]:
        names.pop()
    # The first column may be a data frame's index.
    unnamed, warned_short = [index for index, name in enumerate(names) if index and not name], False
    for line, record in records:
        cells = [cell.strip() for cell in record]
        if any(cells[len(names) :]):
            raise InputError(
                f"line {line}: more cells than the header's {len(names)}; "
                f"name every column, and put a cell that holds {delimiter!r} in quotes"
            )
        if any(cells) and len(cells) < len(names) and not warned_short:
            warned_short = True
            log.warning("%s: line %d has fewer cells than the header; the rest are read as empty", path, line)
        cells = (cells + [""] * len(names))[: len(names)]
        if len(names) > 1 and all(column_name(cell) == name for cell, name in zip(cells, names, strict=True)):
            continue  # the header again, where two files were joined
        for index in [index for index in unnamed if cells[index]]:
            log.warning("%s: line %d: column %d has no name, so it is not read", path, line, index + 1)
            unnamed.remove(index)
        yield Row(f"line {line}", {name: cell for name, cell in zip(names, cells, strict=True) if name})


def _json_values(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Yield JSON values that follow one another on any number of lines, each with its first line."""
    decoder, text, line, counted, end = json.JSONDecoder(), "", 1, 0, 0
    while True:
        start = blank.end() if (blank := _BLANK.match(text, end)) else end
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # The value may go on in lines that are not yet read.
            if more := "".join(file.readlines(max(len(text) - start, JSON_BLOCK))):
                text, counted, end = text[start:] + more, 0, 0
                continue
            if start == len(text):
                return
            raise InputError(
                f"line {line}: truncated, or not JSON ({getattr(error, 'msg', error)})"
            ) from None
        yield line, value


def _json_rows(file: TextIO) -> Iterator[Row]:
    """Yield the rows of JSON objects, which may also fill arrays."""
    in_arrays = 0
    for line, value in _json_values(file):
        if _holds_columns(value):
            raise InputError(f'line {line}: holds columns, not rows; in pandas, save with orient="records"')
        if isinstance(value, list):
            yield from (_row(f"row {number}", item) for number, item in enumerate(value, in_arrays + 1))
            in_arrays += len(value)
        else:
            yield _row(f"line {line}", value)


def _holds_columns(value: Any) -> bool:
    """Detect pandas' default JSON layout, in which each column maps row numbers to cells."""
    columns = value.values() if isinstance(value, dict) else ()
    return bool(columns) and all(isinstance(column, dict) and "0" in column for column in columns)


def _parquet_rows(path: PathLike) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import

    try:
        # Given a name, pyarrow would also follow a URL.
        with Path(path).open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            names = _column_names(table.schema_arrow.names)
            parts = (each.rename_columns(names).to_pylist() for each in table.iter_batches(PART_ROWS))
            yield from (
                Row(f"row {number}", cells) for number, cells in enumerate(chain.from_iterable(parts), 1)
            )
    except (OSError, pyarrow.ArrowException) as error:
        cause = getattr(error, "strerror", None) or f"truncated, or not a Parquet file ({error})"
        raise InputError(cause) from None


def _row(place: str, value: Any) -> Row:
    with error_context(place):
        if not isinstance(value, dict):
            raise InputError(f"a row must be a JSON object, not {json.dumps(value):.40}")
        return Row(place, dict(zip(_column_names(value), value.values(), strict=True)))


def as_text(cell: Any) -> str:
    """Convert a scalar cell to text, which is empty if the value is missing."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float | Decimal | date):
        raise InputError(f"expected text or a number, not {cell!r:.60}")
    return str(cell).replace("\r\n", "\n").strip()


def as_label(cell: Any) -> str:
    """A label as text, so that a number reads the same from CSV and JSON. A data frame saves 3 as 3.0."""
    text = as_text(cell)
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdigit() else text


def placeholders(classes: Iterable[str]) -> set[str]:
    """The labels that mean "no label", unless they name one of these classes."""
    return {"-1", "-100"} - set(classes)


def as_difficulty(cell: Any) -> float | None:
    if not (text := as_text(cell)):
        return None
    if fold(text) in _DIFFICULTIES:
        return _DIFFICULTIES[fold(text)]
    with suppress(ValueError):
        # A decimal comma, unless it could as well separate thousands.
        number = float(re.sub(r"^(-?0),|,(?!\d{3}$)", r"\1.", text))
        if math.isfinite(number):
            return number
    raise InputError(
        f"the difficulty must be a number such as 2 or 0.5, or easy, medium or hard, not {text!r:.40}; "
        "correct it, or rename the column so that it is not read as the difficulty"
    )


def warn_of_similar_labels(classes: Iterable[str]) -> None:
    """Warn of class names that may be meant as one class, such as 1 and 1.0, or Yes and yes."""
    first_of: dict[str, str] = {}
    for name in classes:
        bare = re.sub(r"\.0+$", "", fold(name)).lstrip("\"'(").rstrip(punctuation)
        if bare and first_of.setdefault(bare, name) != name:
            log.warning("the labels %r and %r are taken as two classes", first_of[bare], name)


def fold(text: str) -> str:
    """Normalise a text for comparisons that ignore case and spacing."""
    return " ".join(normalize("NFKC", text).casefold().split())
