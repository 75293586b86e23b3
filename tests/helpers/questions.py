"""A file's questions as `predict` formats them, without a model."""

from haltwise.tasks.multiple_choice import parse_prompt
from haltwise.tasks.multiple_choice.files import file_layout, format_table
from haltwise.tasks.options import QuestionOptions
from haltwise.tasks.tables.reader import read_parts
from haltwise.utils.errors import error_context


def format_whole_file(path, options):
    (table,) = read_parts(path, file_layout(options), options, whole=True)
    with error_context(table):
        return format_table(table, options)


def format_like(path, stored, **options):
    """With the prompt that a policy has stored."""
    prompt = parse_prompt(stored)
    (table,) = read_parts(path, prompt.layout(), QuestionOptions(**options), whole=True)
    with error_context(table):
        return prompt.format(table, QuestionOptions(**options))
