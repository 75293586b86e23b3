"""The user's own file of questions: format its prompts, and split it into validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from haltwise.tasks.multiple_choice.parsing import (
    check_labelled_throughout,
    column_names,
    find_classes,
    find_columns,
    new_items,
    read_items,
    read_rows,
)
from haltwise.tasks.multiple_choice.questions import (
    AnswerForm,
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
from haltwise.utils.errors import error_context, log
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


@dataclass(frozen=True)
class _File:
    """A file's items, with the template and classes that the options or the file itself decide."""

    name: str
    options: QuestionOptions
    template: Template
    classes: tuple[str, ...]
    items: list[Item]

    @classmethod
    def read(cls, path: PathLike, options: QuestionOptions, *, partly_labelled: bool) -> Self:
        typed = None if options.template is None else Template(_unescaped(options.template).rstrip(" "))
        rows = read_rows(path, options, typed)
        with error_context(path):
            columns = find_columns(column_names(rows), options)
            if not partly_labelled:
                check_labelled_throughout(path, rows, columns)
            classes, form = ((), options.answers) if columns.choices else find_classes(rows, columns, options)
            template = typed or Template(_CLASSIFICATION_TEMPLATE if classes else _QUESTION_TEMPLATE)
            return cls(
                Path(path).name,
                options,
                template,
                classes,
                read_items(rows, columns, template, classes, form),
            )

    def format(self, shots: Sequence[Item] = ()) -> QuestionSet:
        """Format every item, in order."""
        options, scores_names = self.options, self.classes or self.template.lettered
        prompt = FilePrompt(
            template=self.template.text,
            header=f"{_unescaped(options.header).strip()}\n\n" if options.header else "",
            shots=tuple(map(self.template.shot, shots)),
            classes=self.classes,
            **options.model_dump(include={"text_column", "choice_columns", "answer_column", "id_column"}),
        )
        return QuestionSet(
            tuple(prompt.format(self.items)),
            task=self.name,
            split="new",
            seed=options.seed,
            prompt=prompt.model_dump(mode="json", exclude_defaults=True),
            normalisation=options.normalisation or ("none" if scores_names else "characters"),
        )


def load_file(path: PathLike, options: QuestionOptions) -> Splits:
    file = _File.read(path, options, partly_labelled=False)
    with error_context(path):
        order, shots = shuffled(file.items, options.seed), options.shots or 0
        validation, test = cut(order[shots:], options.validation_fraction or 0.5)
        if spare := sum(len(group) - 1 for group in order[:shots]):
            log.warning("%s: %d rows duplicate a shot, so they are left out of both splits", path, spare)
        whole = file.format([file.items[group[0]] for group in order[:shots]])

    def part(split: str, members: list[int]) -> QuestionSet:
        questions = sample([whole.questions[index] for index in members], options.limit, options.seed)
        return replace(whole, questions=questions, split=split)

    return Splits(lambda: part("validation", validation), part("test", test))


def format_whole_file(path: PathLike, options: QuestionOptions) -> QuestionSet:
    """Format every question of a file, without splits or shots, for use when no policy stores a prompt."""
    file = _File.read(path, options, partly_labelled=True)
    with error_context(path):
        return file.format()


def format_file(path: Source, prompt: FilePrompt, form: AnswerForm) -> list[Question]:
    template = Template(prompt.template)
    named = prompt.model_dump(exclude={"template", "header", "shots"})
    rows = read_rows(path, QuestionOptions(**named), template)
    # New questions may lack the answers' column, or use the usual names.
    present = column_names(rows)
    for option in ("text_column", "answer_column", "id_column"):
        if column_name(named[option] or "") not in present:
            named[option] = None
    if not any(column_name(name) in present for name in prompt.choice_columns):
        named["choice_columns"] = ()
    with error_context(path):
        return prompt.format(new_items(path, rows, QuestionOptions(**named, answers=form), template))


def _unescaped(typed: str) -> str:
    return typed.replace("\\n", "\n")  # a newline is hard to type in most shells
