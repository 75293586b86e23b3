"""The inputs that a command is given for a model trained on a sequence task."""

import io
import sys
from pathlib import Path

from haltwise.errors import InputError, located
from haltwise.runtime.sequence import SequenceModel
from haltwise.tasks.sequence import Examples, Listed
from haltwise.tasks.sequence.rows import Input, parse_lines, read_inputs


def read_file(model: SequenceModel, file: Path | None) -> tuple[list[Input], Examples]:
    """From the file, or from standard input where there is none or it is named -."""
    if file is not None and str(file) != "-":
        inputs = read_inputs(file)
        with located(file):
            return inputs, model._examples(inputs)
    with located("standard input"):
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
        inputs = parse_lines(sys.stdin.read())
        return inputs, model._examples(inputs)


def read_task(model: SequenceModel, task: str | None, split: str) -> tuple[Examples, str, str | None]:
    """A split of the model's own task, or the whole of a file. Returns them with their task and split."""
    own = model._task
    if task is None or task == own.name:
        if isinstance(own, Listed) and own.alphabet() != model._alphabet:
            raise InputError(f"{own.path}: has changed since the model was trained; give it as --task")
        return own.split(split), str(own), split
    if not Path(task).suffix and not Path(task).exists():
        raise InputError(f"this model was trained on {own.name}; --task takes that, or a file, not {task!r}")
    return read_file(model, Path(task))[1], Path(task).name, None
