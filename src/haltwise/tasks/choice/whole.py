"""Pose every question of a file when no policy says how, and so without splits or shots."""

from pathlib import Path

from haltwise.errors import located
from haltwise.storage import PathLike
from haltwise.tasks.choice import files
from haltwise.tasks.choice.columns import find_columns
from haltwise.tasks.choice.item import Template
from haltwise.tasks.choice.options import QuestionOptions
from haltwise.tasks.choice.question import QuestionSet


def pose_whole(path: PathLike, options: QuestionOptions) -> QuestionSet:
    """In the file's order, with the prompts that `load_task` would give them. Any may lack an answer."""
    typed = None if options.template is None else Template(files._unescaped(options.template).rstrip(" "))
    rows = files.read_rows(path, options, typed)
    with located(path):
        columns = find_columns(files._present(rows), options)
        classes, form = ((), options.answers) if columns.choices else files._classes(rows, columns, options)
        template = typed or Template(files._CLASSIFICATION_TEMPLATE if classes else files._QUESTION_TEMPLATE)
        prompt = files.FilePrompt(
            template=template.text,
            header=f"{files._unescaped(options.header).strip()}\n\n" if options.header else "",
            classes=classes,
            **options.model_dump(include={"text_column", "choice_columns", "answer_column", "id_column"}),
        )
        questions = prompt.pose(files._items(rows, columns, template, classes, form))
    return QuestionSet(
        tuple(questions),
        task=Path(path).name,
        split="new",
        seed=options.seed,
        prompt=prompt.model_dump(mode="json", exclude_defaults=True),
        normalisation=options.normalisation or ("none" if classes or template.lettered else "characters"),
    )
