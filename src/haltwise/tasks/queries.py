"""Reranking: queries with their candidate documents, and any relevance labels."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.tasks.base import Dataset
from haltwise.tasks.tables.cells import Row, as_list, as_text, is_empty
from haltwise.tasks.tables.columns import Columns, Layout, present_columns
from haltwise.tasks.tables.delimited import Headings
from haltwise.tasks.tables.reader import Table
from haltwise.tasks.texts import text_rows
from haltwise.utils.errors import InputError

MOST_DOCUMENTS = 2000  # of one query
_NAMES = {
    "text": ("query", "question"),
    "pair": (
        "documents",
        "document",
        "docs",
        "doc",
        "passages",
        "passage",
        "candidates",
        "text_pair",
        "text",
    ),
    "answer": ("relevance", "relevant", "labels", "label"),
}


class Query(NamedTuple):
    text: str
    documents: tuple[str, ...]
    relevance: tuple[float, ...] | None = None

    def __str__(self) -> str:
        return self.text


class Queries(Dataset):
    """Its inputs are `Query` objects. Their record has a row for each document."""

    def answer(self, row: int, number: Any, mask: NDArray[np.bool_] | None = None) -> str:
        """The indices of the top documents, best first."""
        return " ".join(str(each) for each in number if each >= 0)

    def _content(self, row: int) -> str:
        return repr(self.inputs[row])


@dataclass(frozen=True, kw_only=True)
class QueryLayout(Layout):
    """A query on each row, with one document or a list of them."""

    needs_columns = True

    roles: tuple[str, ...] = ("text", "pair", "answer", "id", "group")

    def headings(self, named: Columns) -> Headings:
        return Layout(own_names=_NAMES).headings(named)

    def usual_names(self, role: str, present: list[str]) -> list:
        return [[name] for name in _NAMES.get(role, (role,))]

    def find(self, rows: list[Row], named: Columns) -> Columns:
        found = self.columns_among(present_columns(rows), named)
        if not {"text", "pair"} <= found.keys():
            raise InputError(
                "a reranker needs the columns query and document, or query and a list of documents; name "
                "them with --text-column and --pair-column"
            )
        return found

    def lacks_input(self, row: Row, columns: Columns) -> bool:
        """An empty list is a query that nothing was found for."""
        return is_empty(row.cells.get(columns["text"]))

    def label(self, cell: Any) -> str:
        return ""  # relevance is no class


def from_table(table: Table, *_: Any) -> Queries:
    """Rows of one document each are gathered by their query."""
    documents, relevance = table.column("pair", _documents), table.column("answer", _relevance)
    rows_of: dict[Any, list[int]] = defaultdict(list)
    for row, (text, (_, is_list)) in enumerate(zip(table.column("text"), documents, strict=True)):
        rows_of[row if is_list else text].append(row)
    firsts = replace(table, rows=[table.rows[rows[0]] for rows in rows_of.values()])
    data = text_rows(
        replace(firsts, columns={role: name for role, name in table.columns.items() if role != "pair"})
    )
    queries = []
    for text, first, rows in zip(data.inputs, firsts.rows, rows_of.values(), strict=True):
        own = tuple(each for row in rows for each in documents[row][0])
        grades = tuple(each for row in rows for each in relevance[row])
        if grades and len(grades) != len(own):
            raise InputError(
                f"{first.place}: the query has {len(own)} documents, but {len(grades)} relevance labels; "
                "give a number for each document, or ignore them with --answer-column none"
            )
        queries.append(as_query((text, own))._replace(relevance=grades or None))
    made = replace(Queries(**vars(data)), inputs=queries)
    return made.take(np.flatnonzero([bool(each.documents) for each in queries])) if table.analysed else made


def as_query(given: Any) -> Query:
    """From a query and its documents, as a pair or as a dict."""
    match given.tolist() if isinstance(given, np.ndarray) else given:
        case Query():
            return given
        case [str() as text, documents] | {"query": str() as text, "documents": documents} if np.iterable(
            documents
        ) and not isinstance(documents, str | dict):
            documents = tuple(documents)
            if len(documents) > MOST_DOCUMENTS:
                raise InputError(
                    f"a query may have at most {MOST_DOCUMENTS:,} documents, not {len(documents):,}"
                )
            if all(isinstance(each, str) for each in documents):
                return Query(text, documents)
    raise InputError(f"must be a query and a list of its documents as texts, not {given!r:.60}")


def ndcg(order: NDArray, relevance: tuple[float, ...], top_k: int) -> float:
    """Of the documents in this order, against their best order. It is NaN where none is relevant."""
    gains = np.array(relevance).clip(min=0)
    ours = gains[order[:top_k]]
    best = np.sort(gains)[::-1][:top_k]
    discounts = 1 / np.log2(np.arange(len(best)) + 2)
    return float(ours @ discounts / (best @ discounts)) if best.any() else math.nan


def _documents(cell: Any) -> tuple[list[str], bool]:
    """A cell's documents, and whether it is a list."""
    listed = as_list(cell)
    if listed is None or (isinstance(cell, str) and not all(isinstance(each, str) for each in listed)):
        return [as_text(cell)], False
    return [as_text(each.get("text", each) if isinstance(each, dict) else each) for each in listed], True


def _relevance(cell: Any) -> list[float]:
    listed = as_list(cell)
    words = {"true": "1", "false": "0"}
    texts = [
        as_text(each).lower() for each in ([] if is_empty(cell) else [cell] if listed is None else listed)
    ]
    try:
        return [float(words.get(text, text)) for text in texts]
    except ValueError:
        raise InputError(
            f"relevance must be a number for each document, not {cell!r:.60}; or give --answer-column none"
        ) from None
