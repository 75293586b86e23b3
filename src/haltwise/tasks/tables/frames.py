"""A list, a DataFrame or a `datasets.Dataset` in the place of a file.

It is saved as Parquet for as long as its job runs, so that worker processes read it as they would any file,
and a run's folder is tied to its contents.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from haltwise.tasks.tables.cells import checked, is_empty
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import PathLike, temporary_folder_beside


@contextmanager
def as_file(table: Any, name: str, out: PathLike | None) -> Iterator[Any]:
    """A name or a path as it is, or else a temporary file beside `out`, which a cluster's nodes share."""
    if table is None or isinstance(table, str | os.PathLike):
        yield table
        return
    import pyarrow.parquet  # slow to import

    with error_context(f"the {name}"):
        arrow = _as_arrow(table)
    with temporary_folder_beside(out or "runs") as folder:
        path = folder / f"{name}.parquet"
        pyarrow.parquet.write_table(arrow, path)
        yield path


def _as_arrow(table: Any) -> Any:
    import pyarrow

    if hasattr(table, "features") and hasattr(table, "num_rows"):  # a Dataset, whose features name its labels
        rows = table.with_format("arrow")[:].combine_chunks()
        return rows.replace_schema_metadata(table.features.arrow_schema.metadata)
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        frame = table.reset_index() if table.index.name not in (None, *table.columns) else table
        columns = [_column(cells) for _, cells in frame.items()]
        return pyarrow.table(columns, names=[*map(str, frame.columns)])
    if isinstance(table, list | tuple) and table:
        return _as_arrow_rows(table)
    splits = ". Take one of its splits" if isinstance(table, dict) and hasattr(table, "num_rows") else ""
    raise InputError(
        f"must be a path, a list of texts, a pandas DataFrame or a datasets.Dataset, not a "
        f"{type(table).__name__}{splits}"
    )


def _as_arrow_rows(rows: Sequence[Any]) -> Any:
    """From texts, pairs of texts, or dicts of columns."""
    import pyarrow

    names = ("text", "text_pair")
    try:
        cells = ([row] if isinstance(row, str) else row for row in rows)
        dicts = [
            row if isinstance(row, dict) else dict(zip(names[: len(row)], row, strict=True)) for row in cells
        ]
        return pyarrow.Table.from_struct_array(pyarrow.array(dicts))
    except (TypeError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise InputError(f"a list must hold texts, pairs of texts or dicts of columns ({error})") from None


def _column(cells: Any) -> Any:
    import pyarrow

    try:
        return pyarrow.array(cells, from_pandas=True)
    except (pyarrow.ArrowException, UnicodeError, OverflowError):
        pass  # Arrow has one type for a column, so mixed cells become text, as they would in a CSV
    texts = []
    for number, (cell, is_missing) in enumerate(zip(cells, cells.isna(), strict=True), 1):
        with error_context(f"row {number}"):
            texts.append(None if is_missing or is_empty(cell) else checked(str(cell)))
    return pyarrow.array(texts, pyarrow.string())
