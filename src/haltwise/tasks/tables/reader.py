"""The table reader: a source's rows, with the role of each column."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path
from typing import Any, Self

from haltwise.tasks.tables import formats
from haltwise.tasks.tables.cells import Row, as_text, is_empty
from haltwise.tasks.tables.columns import NO_COLUMN, Columns, Layout, named_columns, present_columns
from haltwise.tasks.tables.formats import Source, describe
from haltwise.utils.errors import InputError, error_context, log

MOST_CLASSES = 10_000


@dataclass(frozen=True, kw_only=True)
class Table:
    """Rows of a source: all of them, or one part. Its errors name a row's place, but not the source."""

    source: Source
    layout: Layout
    rows: list[Row]
    columns: Columns
    analysed: bool  # whether its rows are trained on or scored, and so must be complete
    class_names: tuple[str, ...] = ()  # the file's own names for its labels' numbers
    different_labels: tuple[Any, ...] = ()  # in the whole source, up to just over MOST_CLASSES

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return describe(self.source)

    @property
    def name(self) -> str:
        return self.source.name if isinstance(self.source, Path) else str(self)

    def column(self, role: str, convert: Callable[[Any], Any] = as_text) -> list[Any]:
        """Each row's cell, converted. Without such a column, every cell is missing."""
        name = self.columns.get(role, "")
        values = []
        try:
            for row in self.rows:
                values.append(convert(row.cells.get(name)))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
        return values

    def labels(self) -> list[Any]:
        """Each row's label, by name where the file has names, and "" where it is empty."""
        labels = self.column("answer", self.layout.label)
        if not self.class_names or any(isinstance(label, tuple) for label in labels[:1]):
            return labels
        names = {str(number): name for number, name in enumerate(self.class_names)} | {"-1": ""}
        return [names.get(label, label) for label in labels]

    def has_input(self) -> list[bool]:
        return [not self.layout.lacks_input(row, self.columns) for row in self.rows]

    def where(self, kept: Iterable[bool]) -> Self:
        return replace(self, rows=list(compress(self.rows, kept)))

    def leaving_out(self, kept: Sequence[bool], lacking: str) -> Self:
        """The rows that are kept, with a warning that counts the others."""
        others = [row for row, is_kept in zip(self.rows, kept, strict=True) if not is_kept]
        if others:
            log.warning(
                f"{self}: rows with no {lacking} are left out: {len(others):,}, the first at "
                f"{others[0].place}"
            )
        return self.where(kept)


def read_table(source: Source, layout: Layout, options: Any) -> Table:
    """A whole table, for training or scoring. Rows that have no input are left out.

    `options` have the `encoding`, and any of `text_column` and the like.
    """
    with error_context(describe(source)):
        parts, is_table = _row_parts(source, layout, options)
        rows = [row for part in parts for row in part if not all(map(is_empty, row.cells.values()))]
        table = _table(source, layout, options, rows, is_table=is_table, analysed=True)
        has_input = table.has_input()
        if not any(has_input):
            raise InputError("every row's text is empty; name its column with --text-column")
        table = table.leaving_out(has_input, "text")
        unread = [name for name in present_columns(rows) if name not in table.columns.values()]
        has_answers = any(
            role.startswith(("answer", "mark ")) for role in table.columns | named_columns(options)
        )
        if unread and not has_answers:
            log.warning(
                f"{table}: no answers were read; if one of the columns {', '.join(unread):.200} has them, "
                "name it with --answer-column"
            )
        return replace(table, different_labels=_different_labels([table]))


def sample_table(source: Source, layout: Layout, options: Any) -> Table:
    """The first part of a table, to tell what it holds. Nothing is said of its flaws."""
    parts, is_table = _row_parts(source, layout, options)
    rows = [row for row in next(parts, []) if not all(map(is_empty, row.cells.values()))]
    return _table(source, layout, options, rows, is_table=is_table, analysed=False)


def read_parts(source: Source, layout: Layout, options: Any, *, whole: bool = False) -> Iterator[Table]:
    """Every row of a table, a part at a time, for answering. The first part decides the columns."""
    with error_context(describe(source)):
        parts, is_table = _row_parts(source, layout, options)
        can_be_read_again = isinstance(source, Path) and source.is_file()
        if whole or (is_table and not can_be_read_again):
            parts = iter([list(chain.from_iterable(parts))])
        table = _table(source, layout, options, next(parts, []), is_table=is_table, analysed=False)
        second = None
        if "answer" in table.columns:  # what a label means depends on the others, in any part
            second = next(parts, None)
            again = _row_parts(source, layout, options)[0] if second else [table.rows]
            scanned = (replace(table, rows=rows) for rows in again)
            table = replace(table, different_labels=_different_labels(scanned))
        yield table
        for rows in chain([second] if second else [], parts):
            yield replace(table, rows=rows)


def _row_parts(source: Source, layout: Layout, options: Any) -> tuple[Iterator[list[Row]], bool]:
    """A source's rows, and whether it is a table. Otherwise each line is a text."""
    named = named_columns(options)
    headings = layout.headings(named)
    if source is not None and (layout.needs_columns or formats.is_table(source, headings, options.encoding)):
        return formats.in_parts(formats.table_rows(source, headings, options.encoding)), True
    assert not isinstance(source, formats.GivenRows)
    return formats.line_parts(source, headings, options.encoding), False


def _table(
    source: Source, layout: Layout, options: Any, rows: list[Row], *, is_table: bool, analysed: bool
) -> Table:
    if not rows:
        raise InputError("has no rows")
    named = named_columns(options)
    if is_table:
        columns = layout.find(rows, named)
    elif named.keys() - {"answer"} or named.get("answer", NO_COLUMN) != NO_COLUMN:
        raise InputError("has no header, and so no columns to name; give a table as a .csv or .jsonl file")
    else:
        columns = {"text": "text"}
        if "pair" in layout.roles:
            formats.check_has_no_columns(rows)
    class_names = formats.label_names(source, columns.get("answer", ""))
    return Table(
        source=source, layout=layout, rows=rows, columns=columns, analysed=analysed, class_names=class_names
    )


def _different_labels(parts: Iterable[Table]) -> tuple[Any, ...]:
    found: dict[Any, None] = {}
    for part in parts:
        found |= dict.fromkeys(filter(None, part.labels()))
        if len(found) > MOST_CLASSES:
            break
    return tuple(found)
