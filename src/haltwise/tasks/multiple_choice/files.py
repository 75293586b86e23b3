"""The user's own file of questions: format its prompts, and split it into validation and test."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from haltwise.tasks.multiple_choice import parsing
from haltwise.tasks.multiple_choice.columns import column_names, find_columns
from haltwise.tasks.multiple_choice.questions import (
    Item,
    Question,
    QuestionOptions,
    QuestionSet,
    Splits,
    Template,
    cut,
    groups,
    sample,
    shuffled,
)
from haltwise.tasks.table import Source, column_name
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import PathLike

_QUESTION_TEMPLATE = "Question: {question}\nAnswer:"
_CLASSIFICATION_TEMPLATE = "Text: {text}\nLabel:"


class FilePrompt(Settings):
    """The settings that a policy stores, so that new questions are formatted like a file's."""

    template: str
    header: str = ""
    shots: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    # The columns that the user had to name.
    text_column: str | None = None
    choice_columns: tuple[str, ...] = ()
    answer_column: str | None = None
    id_column: str | None = None

    def format(self, items: Sequence[Item]) -> list[Question]:
        template = Template(self.template)
        return [
            template.format(item, shots=self.shots, header=self.header, group=group)
            for item, group in zip(items, groups(items), strict=True)
        ]


def load_file(path: PathLike, options: QuestionOptions) -> Splits:
    """Read a file of questions, take its shots, and split the other questions in two."""
    items, prompt = _read(path, options, partly_labelled=False)
    if options.shuffle_choices and prompt.classes:
        raise InputError("--shuffle-choices does not apply to classes, which every row shares; leave it out")
    if options.shuffle_choices:
        items = [item.with_choices_shuffled(options.seed) for item in items]
    elif not prompt.classes:
        _warn_of_one_place(path, items)
    with error_context(path):
        order, count = shuffled(items, options.seed), options.shots or 0
        validation, test = cut(order[count:], options.validation_fraction or 0.5)
        if spare := sum(len(group) - 1 for group in order[:count]):
            log.warning("%s: %d rows duplicate a shot, so they are left out of both splits", path, spare)
        shots = tuple(Template(prompt.template).shot(items[group[0]]) for group in order[:count])
    whole = _question_set(path, items, prompt.model_copy(update={"shots": shots}), options)

    def subset(split: str, members: list[int]) -> QuestionSet:
        questions = sample([whole.questions[index] for index in members], options.limit, options.seed)
        return replace(whole, questions=questions, split=split)

    return Splits(lambda: subset("validation", validation), subset("test", test))


def format_whole_file(path: PathLike, options: QuestionOptions) -> QuestionSet:
    """Format every question of a file, without splits or shots, for use when no policy stores a prompt."""
    return _question_set(path, *_read(path, options, partly_labelled=True), options)


def format_file(path: Source, prompt: FilePrompt, options: QuestionOptions) -> list[Question]:
    """Format a file of new questions with a stored prompt."""
    template = Template(prompt.template)
    named = prompt.model_dump(exclude={"template", "header", "shots"})
    rows = parsing.read_rows(path, options.model_copy(update=named), template)
    # New questions may lack the answers' column, or use the usual names.
    present = column_names(rows)
    for option in ("text_column", "answer_column", "id_column"):
        if column_name(named[option] or "") not in present:
            named[option] = None
    if not any(column_name(name) in present for name in prompt.choice_columns):
        named["choice_columns"] = ()
    with error_context(path):
        return prompt.format(parsing.new_items(path, rows, options.model_copy(update=named), template))


def _read(
    path: PathLike, options: QuestionOptions, *, partly_labelled: bool
) -> tuple[list[Item], FilePrompt]:
    """Return a file's items, and the prompt, still without shots, that the options and the file decide."""
    given = None if options.template is None else Template(_unescaped(options.template).rstrip(" "))
    rows = parsing.read_rows(path, options, given)
    with error_context(path):
        columns = find_columns(rows, options)
        if not partly_labelled:
            parsing.check_labelled_throughout(path, rows, columns, options.classes)
        classes, form = (
            ((), options.answers) if columns.choices else parsing.find_classes(rows, columns, options)
        )
        template = given or Template(_CLASSIFICATION_TEMPLATE if classes else _QUESTION_TEMPLATE)
        items = parsing.read_items(rows, columns, template, classes, form)
        parsing.warn_of_unread_text(rows, columns, template, any_prose=given is None)
    header = f"{_unescaped(options.header).strip()}\n\n" if options.header else ""
    named = options.model_dump(include={"text_column", "choice_columns", "answer_column", "id_column"})
    return items, FilePrompt(template=template.text, header=header, classes=classes, **named)


def _warn_of_one_place(path: PathLike, items: Sequence[Item]) -> None:
    """Warn where the right answer is in the same place too often for that to be chance."""
    chance = math.prod(1 / len(item.choices) for item in items[1:])
    for places in (
        {item.answer for item in items},
        {(item.answer or 0) - len(item.choices) for item in items},
    ):
        if items[0].answer is not None and len(places) == 1 and chance < 0.01:
            log.warning(
                f"{path}: the right answer is always in the same place, so lettered choices give it away, "
                f"and always guessing that place scores 100%; add --shuffle-choices"
            )
            return


def _question_set(
    path: PathLike, items: list[Item], prompt: FilePrompt, options: QuestionOptions
) -> QuestionSet:
    with error_context(path):
        questions = tuple(prompt.format(items))
    scores_names = prompt.classes or Template(prompt.template).lettered
    normalisation = options.normalisation or ("none" if scores_names else "characters")
    stored = prompt.model_dump(mode="json", exclude_defaults=True)
    return QuestionSet(questions, Path(path).name, "new", options.seed, stored, normalisation)


def _unescaped(typed: str) -> str:
    return typed.replace("\\n", "\n")  # a newline is hard to type in most shells
