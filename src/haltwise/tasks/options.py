"""The options that say how a task is read. They import no PyTorch, so that --help starts quickly.

Each kind of input has the class with just the options that apply to it.
"""

from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field

from haltwise.utils.config import Settings
from haltwise.utils.storage import UTF8

Normalisation = Literal["none", "characters"]
AnswerForm = Literal["auto", "letter", "from-0", "from-1", "text"]

MAX_SHOTS = 100


class FileOptions(Settings):
    """The options for any file."""

    model_config = ConfigDict(use_attribute_docstrings=True)  # they are the flags' help

    limit: int | None = Field(default=None, ge=1)
    """Keep a seeded sample of this many rows of each split."""
    encoding: str = UTF8
    """The encoding of your file, such as UTF-16 or cp1252."""


class ColumnOptions(FileOptions):
    """The options for any table."""

    text_column: str | None = None
    """The column of the question or text, where its name is not a usual one."""
    answer_column: str | None = None
    """The column of the answer or label; none ignores the labels."""
    id_column: str | None = None
    """The column of the rows' ids. Default: id."""
    difficulty_column: str | None = None
    """The column of a number that says how hard each row is. Default: difficulty."""


class TableOptions(ColumnOptions):
    """The options for a table that has classes, and is split at random."""

    classes: tuple[str, ...] = ()
    """The class that each of the labels' numbers means, in ascending order. Default: the labels."""
    seed: int = 42
    """Decides the split, the sample, and the shots of your own file."""
    validation_fraction: float | None = Field(default=None, gt=0, lt=1)
    """The fraction of the rows that are for validation. Default: 0.5 of your file, 0.2 for HellaSwag and
    CommonsenseQA; the other benchmarks have a validation split of their own, which this replaces."""


class TextOptions(TableOptions):
    """The options for texts to classify."""

    pair_column: str | None = None
    """For a classifier, the column of each pair's second text."""


class TextColumns(Settings):
    """The options for a table of texts to train on."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    text_column: str | None = None
    """The column of the texts, where its name is not a usual one."""
    pair_column: str | None = None
    """The column of each pair's second text."""
    answer_column: str | None = None
    """The column of the labels; none ignores them."""
    classes: tuple[str, ...] = ()
    """The class that each of the labels' numbers means, in ascending order."""
    encoding: str = UTF8
    """The encoding of your files, such as UTF-16 or cp1252."""


class QuestionOptions(TableOptions):
    """Where questions come from, and how they are formatted and split."""

    data: Path | None = None
    """A folder with the benchmark's files, in the hub's or the authors' layout. Default: the hub."""
    shots: int | None = Field(default=None, ge=0, le=MAX_SHOTS)
    """Solved examples before each question. Default: the paper's number for a benchmark, else 0."""
    extra_validation: int = Field(default=0, ge=0)
    """Move this many of a benchmark's training rows into validation, where they are no longer shots."""
    normalisation: Normalisation | None = None
    """Divide a choice's score by its characters (acc_norm), or not (acc). Default: the paper's metric for a
    benchmark; for your file, characters where a question's own choices are scored, else none."""
    template: str | None = None
    r"""Your file's prompt, with {question} or any {column}, and \n for a new line. With {choices} the
    choices are listed and their letters are scored. Default: "Question: {question}\nAnswer:"."""
    header: str | None = None
    """An instruction that opens each prompt of your file, before the shots."""
    answers: AnswerForm = "auto"
    """How your file gives its answers: as letters, numbers counted from 0 or from 1, or the choice's text."""
    choice_columns: tuple[str, ...] = ()
    """The columns of the choices in order, or the one column that lists them."""
    shuffle_choices: bool = False
    """Shuffle each question's choices, for a file that always has the right one in the same column."""


class ReadOptions(QuestionOptions, TextOptions):
    """All of them, as a command takes them before it knows its model."""
