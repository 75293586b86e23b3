"""The inputs that a command is given for a model trained on a sequence task."""

import io
import sys
from pathlib import Path
from typing import Any

from haltwise.cli.language import allow_only
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.inference.sequence import SequenceModel
from haltwise.tasks.file_task import FileTask, Input, parse_lines, read_inputs
from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.tasks.sequence import Examples
from haltwise.utils.errors import InputError, error_context, log


class Sequences:
    """A limit keeps the first rows."""

    def __init__(self, model: SequenceModel, options: QuestionOptions) -> None:
        allow_only(options, ["limit"], "to a model trained on a sequence task")
        self.model, self.limit = model, options.limit

    def predict(self, file: Path | None, **options: Any) -> list[dict[str, Any]]:
        inputs, examples = self._read_file(file)
        found = self.model.predict(examples, **options)
        rows = [{"input": row.text, **each._asdict()} for row, each in zip(inputs, found, strict=True)]
        if inputs[0].target is None:
            return rows
        marks = found.answers == self.model._answers[examples.answers]
        return [row | {"correct": bool(mark)} for row, mark in zip(rows, marks, strict=True)]

    def record(self, task: str | None, split: str | None, **options: Any) -> Trajectories:
        examples, name, part = self._read_task(task, split or "test")
        if part is None and split not in (None, "all"):
            log.warning(
                f"{task}: a file is recorded whole; for the model's own {split} split, leave out --task"
            )
        return self.model._record_examples(examples, task=name, split=part, **options)

    def record_text(self, file: Path, *, window: int | None, **options: Any) -> Trajectories:
        """To this model, a plain file lists inputs."""
        if window is not None:
            raise InputError("--window applies only to a language model; leave it out")
        return self.record(str(file), None, **options)

    def for_timing(self, task: str | None) -> Examples:
        return self._read_task(task, "test")[0]

    def _read_file(self, file: Path | None) -> tuple[list[Input], Examples]:
        """From the file, or from standard input where there is none or it is named -."""
        if file is not None and str(file) != "-":
            inputs = read_inputs(file)[: self.limit]
            with error_context(file):
                return inputs, self.model._examples(inputs)
        with error_context("standard input"):
            if isinstance(sys.stdin, io.TextIOWrapper):
                sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
            inputs = parse_lines(sys.stdin.read())[: self.limit]
            return inputs, self.model._examples(inputs)

    def _read_task(self, task: str | None, split: str) -> tuple[Examples, str, str | None]:
        """A split of the model's own task, or the whole of a file. Returns them with their task and split."""
        own = self.model._task
        if task is None or task == own.name:
            if isinstance(own, FileTask) and self._has_changed(own):
                raise InputError(f"{own.path}: has changed since the model was trained; give it as --task")
            return own.split(split)[: self.limit], str(own), split
        if not Path(task).suffix and not Path(task).exists():
            raise InputError(
                f"this model was trained on {own.name}; --task takes that, or a file, not {task!r}"
            )
        return self._read_file(Path(task))[1], Path(task).name, None

    def _has_changed(self, task: FileTask) -> bool:
        """Any new row deals the splits anew, and so moves training rows into the others."""
        if task.vocabulary() != self.model._alphabet:
            return True
        run = RunFolder(self.model._folder.parent)
        if not (run.manifest.exists() and run.record("test").exists()):
            log.warning(
                f"{task.path}: away from its run's folder, the model cannot tell whether this file has "
                "changed; if it has, these splits may hold rows that it was trained on"
            )
            return False
        return set(Trajectories.load(run.record("test")).ids) != set(task.split("test").ids)
