"""The user's own file of questions: format its prompts, and split it into validation and test."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from haltwise.tasks.multiple_choice import parsing
from haltwise.tasks.multiple_choice.columns import QuestionLayout, find_choices
from haltwise.tasks.multiple_choice.questions import (
    Item,
    Question,
    QuestionSet,
    Splits,
    Template,
    cut,
    groups,
    sample,
    shuffled,
)
from haltwise.tasks.options import QuestionOptions
from haltwise.tasks.tables.cells import column_name
from haltwise.tasks.tables.columns import named_columns, present_columns
from haltwise.tasks.tables.reader import Table, read_table
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context, log

_QUESTION_TEMPLATE = "Question: {question}\nAnswer:"
_CLASSIFICATION_TEMPLATE = "Text: {text}\nLabel:"
_DEFAULT_TEMPLATES = (_QUESTION_TEMPLATE, _CLASSIFICATION_TEMPLATE)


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

    def layout(self) -> QuestionLayout:
        """New questions may lack the answers' column, or use the usual names."""
        fields = [*Template(self.template).fields, *map(column_name, self.choice_columns)]
        return QuestionLayout(remembered=named_columns(self), fields=fields, has_classes=bool(self.classes))

    def format(self, table: Table, options: QuestionOptions) -> list[Question]:
        """Format a table of new questions."""
        has_choices = set(map(column_name, self.choice_columns)) & set(present_columns(table.rows))
        stored = {
            "classes": self.classes,
            "choice_columns": options.choice_columns or (self.choice_columns if has_choices else ()),
            "text_column": options.text_column or self.text_column,
            "template": None if self.template in _DEFAULT_TEMPLATES else self.template,
        }
        options = options.model_copy(update=stored)
        return self.format_items(read_items(table, options, Template(self.template), self.classes))

    def format_items(self, items: Sequence[Item]) -> list[Question]:
        template = Template(self.template)
        return [
            template.format(item, shots=self.shots, header=self.header, group=group)
            for item, group in zip(items, groups(items), strict=True)
        ]


def file_layout(options: QuestionOptions) -> QuestionLayout:
    template = _template(options)
    fields = [*(template.fields if template else ()), *map(column_name, options.choice_columns)]
    return QuestionLayout(fields=fields, has_classes=bool(options.classes))


def load_file(path: Path, options: QuestionOptions) -> Splits:
    """Read a file of questions, take its shots, and split the other questions in two."""
    table = read_table(path, file_layout(options), options)
    with error_context(path):
        items, prompt = _with_prompt(table, options)
        if options.shuffle_choices and prompt.classes:
            raise InputError(
                "--shuffle-choices does not apply to classes, which all rows share; leave it out"
            )
        if options.shuffle_choices:
            items = [item.with_choices_shuffled(options.seed) for item in items]
        elif not prompt.classes:
            _warn_of_one_place(path, items)
        order = shuffled(items, options.seed)
        count = options.shots or 0
        validation, test = cut(order[count:], options.validation_fraction or 0.5)
        if spare := sum(len(group) - 1 for group in order[:count]):
            log.warning("%s: %d rows duplicate a shot, so they are left out of both splits", path, spare)
        shots = tuple(Template(prompt.template).shot(items[group[0]]) for group in order[:count])
        whole = _question_set(table, items, prompt.model_copy(update={"shots": shots}), options)

    def subset(split: str, members: list[int]) -> QuestionSet:
        questions = sample([whole.questions[index] for index in members], options.limit, options.seed)
        return replace(whole, questions=questions, split=split)

    return Splits(lambda: subset("validation", validation), subset("test", test))


def format_table(table: Table, options: QuestionOptions) -> QuestionSet:
    """Format every question of a table, without splits or shots, for use when no policy stores a prompt."""
    return _question_set(table, *_with_prompt(table, options), options)


def read_items(
    table: Table, options: QuestionOptions, template: Template, classes: tuple[str, ...]
) -> list[Item]:
    """A table's items. Unless the user has said which columns to read, no text may be left out."""
    table = parsing.with_rows_unnested(table)
    choices = find_choices(present_columns(table.rows), options)
    items = parsing.parse_items(table, choices, template, classes, options.answers)
    if not (options.template or options.text_column):
        parsing.check_all_text_is_read(table, choices, template)
    return items


def _with_prompt(table: Table, options: QuestionOptions) -> tuple[list[Item], FilePrompt]:
    """A table's items, and the prompt, still without shots, that the options and the table decide."""
    classes: tuple[str, ...] = ()
    if not find_choices(present_columns(parsing.with_rows_unnested(table).rows), options):
        is_asked_for = bool(options.template or options.answer_column)
        classes = parsing.classes_to_score(table, options.classes, is_asked_for=is_asked_for)
    template = _template(options) or Template(_CLASSIFICATION_TEMPLATE if classes else _QUESTION_TEMPLATE)
    items = read_items(table, options, template, classes)
    header = f"{_unescaped(options.header).strip()}\n\n" if options.header else ""
    named = options.model_dump(include={"text_column", "choice_columns", "answer_column", "id_column"})
    return items, FilePrompt(template=template.text, header=header, classes=classes, **named)


def _template(options: QuestionOptions) -> Template | None:
    return None if options.template is None else Template(_unescaped(options.template).rstrip(" "))


def _warn_of_one_place(path: Path, items: Sequence[Item]) -> None:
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
    table: Table, items: list[Item], prompt: FilePrompt, options: QuestionOptions
) -> QuestionSet:
    questions = tuple(prompt.format_items(items))
    scores_names = prompt.classes or Template(prompt.template).lettered
    normalisation = options.normalisation or ("none" if scores_names else "characters")
    stored = prompt.model_dump(mode="json", exclude_defaults=True)
    return QuestionSet(questions, table.name, "new", options.seed, stored, normalisation)


def _unescaped(typed: str) -> str:
    return typed.replace("\\n", "\n")  # a newline is hard to type in most shells
