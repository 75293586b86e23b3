"""The rows of a CSV or TSV file: its delimiter, its header and its quotes."""

import csv
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from haltwise.tasks.tables.cells import Row, column_name, column_names
from haltwise.utils.errors import InputError, error_context, log

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50
LONGEST_CELL = 2**24  # characters; a quote that is never closed stops here
ADD_HEADER = "add a header row such as text,label"

Lines = Callable[[], Iterator[str]]  # each call goes through a file's lines again
Record = tuple[int, list[str]]  # the line that it starts on, and its cells


class Headings(NamedTuple):
    """The column names by which a header is recognised."""

    named: Collection[str] = ()  # by the user
    usual: Collection[str] = ()

    def among(self, cells: Iterable[str]) -> set[str]:
        return {column_name(cell[:200]) for cell in cells} & {*self.named, *self.usual}


def delimited_rows(lines: Lines, path: Path, headings: Headings) -> Iterator[Row]:
    """The rows below the header. Cells are stripped text, and "" where they are empty."""
    if not any(map(str.strip, lines())):
        return
    delimiter, header_line = _find_header(lines, "\t" if path.suffix.lower() == ".tsv" else ",", headings)
    if any(line.strip(f' "\n{delimiter}') for line in islice(lines(), header_line - 1)):
        log.warning("%s: the header is on line %d; what is above it is not read", path, header_line)

    def table_lines() -> Iterator[str]:
        return (line if number >= header_line else "\n" for number, line in enumerate(lines(), 1))

    if delimiter == "\t" and _has_plain_quotes(table_lines):
        log.warning("%s: a quote does not enclose its cell, so all quotes are read as text", path)
        records = csv_records(table_lines(), delimiter, quoting=csv.QUOTE_NONE)
    else:
        records = csv_records(table_lines(), delimiter, skipinitialspace=True)
    header = next(cells for _, cells in records if cells)
    with error_context(f"line {header_line}"):
        names = column_names(header)
    while not names[-1]:
        names.pop()
    yield from _rows(_without_padding(records, len(names)), names, path, delimiter)


def csv_records(lines: Iterable[str], delimiter: str = ",", **dialect: Any) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))  # csv has one limit for a whole process
    reader = csv.reader(lines, delimiter=delimiter, **{"strict": True, **dialect})
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line}: a quote is stray or never closed, or a cell has over {LONGEST_CELL:,} characters "
            f'({error}); put a cell that holds quotes in quotes, and double those inside: "a ""quoted"" word"'
        ) from None


def _find_header(lines: Lines, usual_delimiter: str, headings: Headings) -> tuple[str, int]:
    """The delimiter, and the header's line: the first one that is a header under any delimiter."""
    candidates = []
    for delimiter in DELIMITERS:
        records: list[Record] = []
        with suppress(InputError):  # if this is the right delimiter, reading the rows reports the fault
            read = csv_records(lines(), delimiter, skipinitialspace=True, strict=False)
            records.extend(islice(read, HEADER_SEARCH_ROWS))
        rows = [[cell.strip() for cell in cells] for _, cells in records]
        for index, (line, _) in enumerate(records):
            width = _width(rows[index])
            if (width > 1 or delimiter == usual_delimiter) and _is_header(rows, index, headings):
                fits = _fits(rows, index)
                candidates.append(((fits, -line, len(headings.among(rows[index])), width), delimiter, line))
    if not candidates:
        first = next(filter(None, map(str.strip, lines())))
        raise InputError(
            f"no header row names a usual column; the file starts {first[:80]!r}. If that is data, "
            f"{ADD_HEADER}; otherwise name the columns with --text-column and --answer-column"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _is_header(rows: list[list[str]], index: int, headings: Headings) -> bool:
    """Whether a row names the columns. One usual name is weak evidence, since a label may be "question"."""
    row = rows[index]
    known = headings.among(row)
    if len(known) != 1 or known <= set(headings.named):
        return bool(known)
    above = [_width(each) for each in rows[:index]]
    if above and above[-1] and max(above) >= _width(row):
        return False  # what is above it is no title
    if _width(row) == 1:
        return True
    recurs = any(known <= headings.among(each) for each in rows[index + 1 :])
    is_sentence = any(len(cell.split()) > 3 for cell in row)
    return not (is_sentence or (recurs and any(" " in cell for cell in row)))


def _fits(rows: list[list[str]], index: int) -> bool:
    """Whether the rows below a header are no wider than it is. A title that names a column does not fit."""
    below = [_width(each) for each in rows[index + 1 :] if any(each)]
    return sum(width > _width(rows[index]) for width in below) <= len(below) / 2


def _width(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def _has_plain_quotes(lines: Lines) -> bool:
    """Whether a TSV's quotes are ordinary characters, as in GLUE's files and in those of Google Sheets."""
    if not any('"' in line for line in lines()):
        return False
    counts = {line.count("\t") for line in lines() if line.strip()}
    try:
        records = csv_records(lines(), "\t", skipinitialspace=True)
        tabs = len(next(cells for _, cells in records if cells)) - 1
        merged = next((line for line, cells in records if _holds_rows(cells, tabs)), None)
    except InputError:
        if len(counts) > 1:
            raise
        return True
    if merged and (len(counts) > 1 or not tabs):
        raise InputError(
            f"line {merged}: its quote joins lines that could each be a row; save the table as .csv or "
            ".jsonl, where quotes have one meaning"
        )
    return bool(merged)


def _holds_rows(cells: list[str], tabs: int) -> bool:
    """Whether a record runs over lines that all have a row's tabs, and none is an indented continuation."""
    first, *others = "\t".join(cells).split("\n")
    filled = [line for line in (first, *others) if line]
    is_indented = tabs == 1 and cells[0] in first and all(line.startswith("\t") for line in others)
    return len(filled) > 1 and all(line.count("\t") >= tabs for line in filled) and not is_indented


def _without_padding(records: Iterator[Record], width: int) -> Iterator[Record]:
    """Without blank lines, and without the empty rows that a spreadsheet leaves at the end.

    In a table of one column, a blank line between rows is how a spreadsheet saves an empty cell.
    """
    held: list[Record] = []
    for line, cells in records:
        is_blank = not any(map(str.strip, cells))
        if is_blank and len(cells) <= 1 < width:
            continue
        held.append((line, cells))
        if not is_blank or len(cells) == width == 1:
            yield from held
            held.clear()


def _rows(records: Iterator[Record], names: list[str], path: Path, delimiter: str) -> Iterator[Row]:
    width = len(names)
    unnamed = [index for index, name in enumerate(names) if index and not name]  # 0 may be a frame's index
    has_short_rows = False
    for line, record in records:
        cells = [cell.strip() for cell in record]
        if any(cells[width:]):
            raise InputError(
                f"line {line}: more cells than the header's {width}; "
                f"name every column, and put a cell that holds {delimiter!r} in quotes"
            )
        if len(cells) < width and any(cells) and not has_short_rows:
            has_short_rows = True
            log.warning("%s: line %d has fewer cells than the header; the rest are read as empty", path, line)
        cells = (cells + [""] * width)[:width]
        if width > 1 and _repeats(cells, names):
            raise InputError(f"line {line}: is the header again, as when two files are joined; delete it")
        for index in [index for index in unnamed if cells[index]]:
            log.warning("%s: line %d: column %d has no name, so it is not read", path, line, index + 1)
            unnamed.remove(index)
        yield Row(f"line {line}", {name: cell for name, cell in zip(names, cells, strict=True) if name})


def _repeats(cells: list[str], names: list[str]) -> bool:
    is_short = len(cells[-1]) <= len(names[-1]) + 2  # the quick test, which nearly every row fails
    return is_short and all(
        column_name(cell[:200]) == name for cell, name in zip(cells[::-1], names[::-1], strict=True)
    )
