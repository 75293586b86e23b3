"""A sequence task from the user's table, and the reader of its inputs from a table or from lines."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt

from haltwise.tasks.sequence import Examples, SequenceTask, Vocabulary
from haltwise.tasks.stream import InputFile, Stream, lines_in_parts
from haltwise.tasks.table import Row, as_difficulty, read_table, warn_of_similar_labels
from haltwise.utils.config import omitted
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.storage import UTF8

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
MOST_CLASSES = 10_000
_OTHER_NAMES = {"target": ("label", "answer", "output"), "difficulty": ("level",)}
_HEADER = re.compile(r'"?input"? *[,;\t|]', re.IGNORECASE)


class Input(NamedTuple):
    place: str
    text: str
    target: str | None = None
    difficulty: float | None = None


def read_inputs(path: InputFile, encoding: str = UTF8, *, analysed: bool = True) -> list[Input]:
    """The inputs in a file, or on standard input.

    Of rows that will be `analysed`, all or none have a target, and likewise a difficulty.
    """
    if path is None or path.suffix.lower() not in TABLES:
        if isinstance(path, Stream):
            return path.next_part(partial(_lines, path.path, encoding))
        return [each for part in _lines(path, encoding) for each in part]
    rows = read_table(path, columns=("input", "target", "difficulty"), encoding=encoding)
    given = {column for row in rows for column, cell in row.cells.items() if cell not in (None, "")}
    with error_context(path):
        if "input" not in given:
            raise InputError(f"there is no column named input, only {', '.join(sorted(given)):.200}")
        _warn_of_misnamed(path, given)
        return [
            Input(
                row.place,
                _cell(row, "input"),
                _cell(row, "target")
                if "target" in given and (analysed or row.cells.get("target") not in (None, ""))
                else None,
                _difficulty(row) if "difficulty" in given and analysed else None,
            )
            for row in rows
        ]


def _lines(path: Path | None, encoding: str) -> Iterator[list[Input]]:
    """The lines that are not blank, a part at a time."""
    name, numbers, is_first = path or "standard input", count(1), True
    for lines in lines_in_parts(path, encoding):
        numbered = zip(lines, numbers, strict=False)
        if inputs := [Input(f"line {number}", line.strip()) for line, number in numbered if line.strip()]:
            if is_first and _HEADER.match(inputs[0].text):
                raise InputError(
                    f"{name}: {inputs[0].place}: is a table's header; give a table as a file named .csv or "
                    ".tsv"
                )
            is_first = False
            yield inputs
    if is_first:
        raise InputError(f"{name}: there are no inputs; give one on each line")


def to_examples(
    inputs: Sequence[Input], encode: Callable[[str], list[int]], vocabulary: Vocabulary
) -> Examples:
    sequences, answers = [], []
    for row in inputs:
        with error_context(row.place):
            sequences.append(encode(row.text))
            answers.append(vocabulary.answer(row.target))
    has_difficulty = inputs and inputs[0].difficulty is not None
    return Examples.from_lists(
        sequences, answers, np.array([row.difficulty for row in inputs]) if has_difficulty else None
    )


def _warn_of_misnamed(path: InputFile, given: set[str]) -> None:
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
    with error_context(row.place):
        return as_difficulty(text)


class FileTask(SequenceTask):
    """A table with the columns input, target and optionally difficulty. Equal inputs stay in one split."""

    named_answers: ClassVar[bool] = True

    name: Literal["file"] = "file"
    path: str
    encoding: str = omitted(UTF8)
    symbols: Literal["words", "characters"] = "words"
    held_out: float = Field(0.1, gt=0, lt=0.5)  # the fraction for validation, and again for test
    seed: NonNegativeInt = 42

    def __str__(self) -> str:
        return f"the examples in {Path(self.path).name}"

    def vocabulary(self) -> Vocabulary:
        classes = sorted({row.target for row in self._rows if row.target}, key=lambda name: (len(name), name))
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise InputError(
                f"{self.path}: a task has from 2 to {MOST_CLASSES:,} different targets, not {len(classes):,}"
            )
        others = {symbol for row in self._rows for symbol in self._cut(row.text)} - set(classes)
        return Vocabulary(symbols=(*classes, *sorted(others)), classes=len(classes))

    @property
    def files(self) -> list[Path]:
        return [Path(self.path)]

    @property
    def longest(self) -> int:
        return int(self._examples.lengths.max())

    @property
    def mean_tokens(self) -> float:
        return float(self._examples.lengths.mean())

    def encode(self, text: str, vocabulary: Vocabulary) -> list[int]:
        return vocabulary.encode(self._cut(text))

    def split_seed(self, name: str) -> int:
        return self.seed

    def split(self, name: str) -> Examples:
        names = (*self.split_names, "train")
        if name not in names:
            raise unknown("split", name, names)
        distinct, which = np.unique(self._examples.ids, return_inverse=True)
        place = np.random.default_rng(self.seed).permutation(len(distinct))[which]
        held_out = math.ceil(self.held_out * len(distinct))
        if 2 * held_out >= len(distinct):
            raise InputError(
                f"{self.path}: {len(distinct)} different inputs are too few to make three splits"
            )
        return self._examples[np.flatnonzero((place // held_out).clip(max=2) == names.index(name))]

    def _cut(self, text: str) -> Sequence[str]:
        return text.split() if self.symbols == "words" else text.strip()

    @cached_property
    def _rows(self) -> list[Input]:
        rows = read_inputs(Path(self.path), self.encoding)
        if rows[0].target is None:
            raise InputError(f"{self.path}: there is no column named target")
        if self.symbols == "words" and all(len(row.text.split()) == 1 for row in rows):
            raise InputError(
                f"{self.path}: every input is a single word; put spaces between symbols, "
                'or set task.symbols = "characters"'
            )
        warn_of_similar_labels(sorted({row.target for row in rows if row.target}))
        return rows

    @cached_property
    def _examples(self) -> Examples:
        vocabulary = self.vocabulary()
        with error_context(self.path):
            return to_examples(self._rows, lambda text: self.encode(text, vocabulary), vocabulary)
