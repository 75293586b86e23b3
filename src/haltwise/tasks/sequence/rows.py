"""Inputs from a user's file: a table with an input column, or plain text with one input a line."""

import math
import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import numpy as np

from haltwise.errors import InputError, located, log
from haltwise.storage import PathLike, read_text
from haltwise.tasks.sequence.examples import Alphabet, Examples
from haltwise.tasks.table import Row, read_table
from haltwise.tasks.values import as_difficulty

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_OTHER_NAMES = {"target": ("label", "answer", "output"), "difficulty": ("level",)}
_HEADER = re.compile(r'"?input"? *[,;\t|]', re.IGNORECASE)


class Input(NamedTuple):
    place: str
    text: str
    target: str | None = None
    difficulty: float | None = None


def read_inputs(path: PathLike) -> list[Input]:
    """At least one input. Either all have a target or none has, and likewise a difficulty."""
    if Path(path).suffix.lower() not in TABLES:
        text = read_text(path)
        with located(path):
            return parse_lines(text)
    rows = read_table(path, columns=("input", "target", "difficulty"))
    given = {column for row in rows for column, cell in row.cells.items() if cell not in (None, "")}
    with located(path):
        if "input" not in given:
            raise InputError(f"there is no column named input, only {', '.join(sorted(given)):.200}")
        _warn_of_misnamed(path, given)
        return [
            Input(
                row.place,
                _cell(row, "input"),
                _cell(row, "target") if "target" in given else None,
                _difficulty(row) if "difficulty" in given else None,
            )
            for row in rows
        ]


def parse_lines(text: str) -> list[Input]:
    lines = enumerate(text.split("\n"), start=1)
    inputs = [Input(f"line {number}", line.strip()) for number, line in lines if line.strip()]
    if not inputs:
        raise InputError("there are no inputs; give one on each line")
    if _HEADER.match(inputs[0].text):
        raise InputError(f"{inputs[0].place}: is a table's header; give a table as a file named .csv or .tsv")
    return inputs


def to_examples(inputs: Sequence[Input], encode: Callable[[str], list[int]], alphabet: Alphabet) -> Examples:
    sequences, answers = [], []
    for row in inputs:
        with located(row.place):
            sequences.append(encode(row.text))
            answers.append(alphabet.answer(row.target))
    has_difficulty = inputs and inputs[0].difficulty is not None
    return Examples.from_lists(
        sequences, answers, np.array([row.difficulty for row in inputs]) if has_difficulty else None
    )


def _warn_of_misnamed(path: PathLike, given: set[str]) -> None:
    unread = sorted(given - {"input", *_OTHER_NAMES})
    for wanted, others in _OTHER_NAMES.items():
        alike = [name for name in unread if name in others] or get_close_matches(wanted, unread, cutoff=0.8)
        if alike and wanted not in given:
            log.warning("%s: the column %r is not read; if it is the %s, name it so", path, alike[0], wanted)


def _cell(row: Row, column: str) -> str:
    cell = row.cells.get(column)
    if isinstance(cell, float) and cell.is_integer():  # as a data frame saves a column of integers
        cell = int(cell)
    # Unlike a question's text, an input may be any JSON value, such as a list of edges.
    if cell is None or (isinstance(cell, float) and math.isnan(cell)) or not str(cell).strip():
        raise InputError(f"{row.place}: the {column} is empty")
    return " ".join(map(str, cell)) if isinstance(cell, list) else str(cell).strip()


def _difficulty(row: Row) -> float | None:
    text = _cell(row, "difficulty")
    with located(row.place):
        return as_difficulty(text)
