"""The options that every command which poses questions takes."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from haltwise.settings import Settings
from haltwise.tasks.choice.question import Normalisation

MAX_SHOTS = 100

AnswerForm = Literal["auto", "letter", "from-0", "from-1", "text"]


class QuestionOptions(Settings):
    """Where questions come from, and how they are posed and split."""

    data: Path | None = None
    """A folder with the benchmark's files, in the hub's or the authors' layout. Default: the hub."""
    shots: int | None = Field(default=None, ge=0, le=MAX_SHOTS)
    """Solved examples before each question. Default: the paper's number for a benchmark, else 0."""
    limit: int | None = Field(default=None, ge=1)
    """Keep a seeded sample of this many questions of each split."""
    seed: int = 42
    """Decides the split, the sample, and the shots of your own file."""
    validation_fraction: float | None = Field(default=None, gt=0, lt=1)
    """The share of the questions cut off for validation. Default: 0.5 of your file, 0.2 for HellaSwag and
    CommonsenseQA; the other benchmarks have a validation split of their own, which this replaces."""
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
    classes: tuple[str, ...] = ()
    """For classification, the words to score, in the order of numbered labels. Default: the labels."""
    answers: AnswerForm = "auto"
    """How your file gives its answers: as letters, numbers counted from 0 or from 1, or the choice's text."""
    text_column: str | None = None
    """The column of the question or text, where its name is not a usual one."""
    choice_columns: tuple[str, ...] = ()
    """The columns of the choices in order, or the one column that lists them."""
    answer_column: str | None = None
    """The column of the answer or label."""
    id_column: str | None = None
    """The column of unique ids. Default: id, or else the row's number."""
    difficulty_column: str | None = None
    """The column of a number that says how hard each question is. Default: difficulty."""
