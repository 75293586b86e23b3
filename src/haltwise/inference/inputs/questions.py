"""The inputs of a language model that answers multiple-choice questions, with one exit for each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.core.arrays import describe_rows
from haltwise.core.labels import Labels, whole_numbers
from haltwise.core.policy import Policy
from haltwise.core.readouts import Readout
from haltwise.core.record_format import Provenance
from haltwise.core.recorder import Recorder
from haltwise.inference.engine import FIELDS, Batches, Rows, unroll
from haltwise.inference.inputs.base import SPLITS, Inputs
from haltwise.inference.inputs.tokens import TokenInputs
from haltwise.inference.recording import Recording
from haltwise.inference.scoring.questions import (
    QuestionEncoder,
    as_questions,
    choice_lengths,
    refuse_lone_question,
)
from haltwise.inference.scoring.scorer import tree_batches
from haltwise.models.lm.checkpoint import Checkpoint
from haltwise.tasks.base import Dataset
from haltwise.tasks.multiple_choice import load_task, parse_prompt
from haltwise.tasks.multiple_choice.benchmarks import BenchmarkPrompt
from haltwise.tasks.multiple_choice.files import file_layout, format_table
from haltwise.tasks.multiple_choice.questions import LETTERS, Question, QuestionSet, sample
from haltwise.tasks.options import ColumnOptions, Normalisation, QuestionOptions
from haltwise.tasks.tables.columns import NO_COLUMN, Layout
from haltwise.tasks.tables.formats import GivenRows
from haltwise.tasks.tables.labels import NO_CLASS
from haltwise.tasks.tables.reader import Table, read_parts
from haltwise.utils.config import check_apply, given
from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.storage import Json, digest

_UNDER_A_POLICY = {"answers", "seed", "choice_columns", *ColumnOptions.model_fields}
_FOR_SPLITS = {"data", "shuffle_choices", "shots", "validation_fraction", "extra_validation"}


@dataclass(frozen=True, kw_only=True)
class Questions(Dataset):
    """A dataset of questions. Unless others are given, its labels, ids and groups are the questions' own."""

    inputs: Sequence[Question]

    @classmethod
    def of(cls, inputs: Any, normalisation: Normalisation | None = None, **columns: Any) -> "Questions":
        """From a QuestionSet, or a list of Questions or (prompt, choices) pairs."""
        source: Json = {"normalisation": normalisation or "none"}
        if isinstance(inputs, QuestionSet):
            source = {name: getattr(inputs, name) for name in ("prompt", "task", "split", "seed")}
            source["normalisation"] = normalisation or inputs.normalisation
        return cls(inputs=as_questions(inputs), source=source, **columns)

    def text(self, row: int) -> str:
        return " ".join(self.inputs[row].text.split())

    def answer(self, row: int, number: Any, mask: NDArray[np.bool_] | None = None) -> str:
        question = self.inputs[row]
        return question.names[number] if question.names else question.choices[number].removeprefix(" ")

    def answer_columns(self, row: int, number: Any, mask: NDArray[np.bool_] | None) -> Json:
        answer = {"answer": None if number is None else self.answer(row, number)}
        if self.source["prompt"].get("classes"):
            return answer
        return {"letter": None if number is None else LETTERS[number : number + 1] or None} | answer

    def sample(self, limit: int | None, seed: int) -> "Questions":
        kept = {question.id for question in sample(self.inputs, limit, seed)}
        return self.take(np.flatnonzero([question.id in kept for question in self.inputs]))

    def fingerprint(self) -> list[str]:
        return [digest(astuple(question)) for question in self.inputs]

    def completed(self) -> "Questions":
        """With the questions' own values in every column that was not given."""
        # Ids and groups do not depend on a question's index, so a question is recognised in any set.
        ids = [question.id or digest(question.text, question.choices) for question in self.inputs]
        groups = [question.group or id_ for question, id_ in zip(self.inputs, ids, strict=True)]
        numbers = self.without_placeholders().labels.numbers
        labels = self._own("answer") if numbers is None else numbers
        classes = tuple((self.source.get("prompt") or {}).get("classes", ()))
        return replace(
            self,
            labels=Labels(None if labels is None else self._checked(labels), classes or None),
            ids=ids if self.ids is None else self.ids,
            groups=groups if self.groups is None else self.groups,
            difficulty=self._own("difficulty") if self.difficulty is None else self.difficulty,
        )

    def _own(self, name: str) -> list[Any] | None:
        values = [getattr(question, name) for question in self.inputs]
        if all(value is None for value in values):
            return None
        if None in values:
            row = values.index(None)
            raise InputError(
                f"question {self.inputs[row].id or row + 1} has no {name}, but others do; give all or none"
            )
        return values

    def _checked(self, values: Any) -> NDArray[np.int64]:
        labels = whole_numbers("labels", values)
        if labels.shape != (len(self),):
            raise InputError(f"there are {len(self)} questions, but labels has shape {list(labels.shape)}")
        for row, (label, question) in enumerate(zip(labels, self.inputs, strict=True)):
            if not 0 <= label < len(question.choices):
                raise InputError(
                    f"question {question.id or row + 1} has the answer {label}, but its choices count from "
                    f"0 to {len(question.choices) - 1}"
                )
        return labels


def question_splits(task: str, options: QuestionOptions) -> dict[str, Dataset]:
    """The validation and test questions of a benchmark or a file. Reading them needs no model."""
    read = load_task(task, options)
    splits: dict[str, Dataset] = {}
    for questions in (read.validation, read.test):
        with error_context(f"{questions.task}, {questions.split} split"):
            splits[questions.split] = Questions.of(questions).completed()
    return splits


class QuestionInputs(Inputs):
    """Questions are formatted as a policy's own were, if it says how."""

    options = QuestionOptions
    unit = "question"
    timed_rows = 100  # timing runs each question more than ten times
    reads_in_parts = False  # how a file's answers are written shows only in all of its rows

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.network = checkpoint.network

    def layout(self, options: QuestionOptions, policy: Policy | None) -> Layout:
        prompt = _origin(policy).prompt
        if prompt is None:
            for_files = QuestionOptions.model_fields.keys() - _FOR_SPLITS
            check_apply(given(options), for_files, "to a whole file, which has no shots or splits")
            return file_layout(options)
        allowed = _UNDER_A_POLICY | ({"data"} if "benchmark" in prompt else set())
        check_apply(given(options), allowed, "here, where the policy says how questions are formatted")
        return parse_prompt(prompt).layout()

    def from_table(self, table: Table, options: QuestionOptions, policy: Policy | None) -> Questions:
        if table.source is None:
            raise InputError("give a file of questions; haltwise generate continues plain text")
        origin = _origin(policy)
        if origin.prompt is None:
            data = Questions.of(format_table(table, options))
        else:
            questions = tuple(parse_prompt(origin.prompt).format(table, options))
            normalisation = origin.normalisation or "none"
            data = Questions.of(QuestionSet(questions, table.name, "new", 0, origin.prompt, normalisation))
        answers = [NO_CLASS if question.answer is None else question.answer for question in data.inputs]
        labels = Labels(np.array(answers) if max(answers) != NO_CLASS else None)
        return replace(data, labels=labels, given_ids=[question.id for question in data.inputs])

    def from_program(
        self, data: Dataset, labels: Any, policy: Policy | None, normalisation: Normalisation | None = None
    ) -> Questions:
        """A label is a choice's index, or its text. Under a policy's template, a question may be a dict."""
        inputs = data.inputs
        refuse_lone_question(inputs)
        origin = _origin(policy)
        if origin.prompt and isinstance(inputs, Iterable):  # which a QuestionSet is not
            inputs = list(inputs)
            if not inputs:
                normalisation = origin.normalisation
            elif all(isinstance(row, Mapping) for row in inputs):
                return self._from_mappings(inputs, policy, normalisation)
        if data.mask is not None:
            raise InputError("a question has one answer, so it takes no mask")
        data = Questions.of(
            inputs, normalisation, difficulty=data.difficulty, ids=data.ids, groups=data.groups
        )
        if np.iterable(labels) and all(isinstance(label, str) for label in labels):
            labels = [_choice_index(data, row, label) for row, label in enumerate(labels)]
        return replace(data, labels=Labels.read(labels))

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        """Checks and tokenises every question, so that a bad one is refused before any is run."""
        context = self.network.context_length
        task = data.source.get("task")
        with error_context(task):
            encoder = QuestionEncoder(self.checkpoint.tokenizer, context)
            encoded = encoder.encode(data.inputs, data.source["normalisation"])
        if any(question.dropped_shots for question in encoded):
            self.warn_once(
                f"some prompts{f' of {task}' if task else ''} exceed the model's context of {context:,} "
                "tokens, and lose their first shots"
            )
        return tree_batches(self.network, encoded, batch_size)

    def for_baseline(self, data: Dataset) -> list[tuple[str, tuple[str, ...]]]:
        return [(question.prompt(), question.choices) for question in data.inputs]

    def for_plain_text(self, window: int | None) -> Inputs:
        return TokenInputs(self.checkpoint, window)

    def splits(self, task: str, options: QuestionOptions) -> dict[str, Dataset]:
        return question_splits(task, options)

    def task(
        self, task: str | None, split: str | None, options: Any, policy: Policy | None, *, timed: bool = False
    ) -> Dataset:
        """By default, a benchmark's test split or the whole of a file. The benchmark may be the policy's."""
        origin = _origin(policy)
        task = task or (origin.prompt or {}).get("benchmark")
        if task is None:
            raise InputError("a language model needs --task: a benchmark's name or a file")
        is_file = bool(Path(task).suffix)
        split = split or ("all" if is_file else "test")
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        if split == "all":
            if not is_file:
                raise InputError(f"--split all is for a file; {task} has validation and test")
            return super().task(task, split, options, policy, timed=timed)
        if is_file and origin.prompt:
            raise InputError(f"{task}: with a policy, a file is read whole; leave out --split")
        options = QuestionOptions.parse(({} if is_file else _benchmark_options(origin)) | given(options))
        return Questions.of(getattr(load_task(task, options), split))

    def recording(
        self,
        module: Any,
        data: Dataset,
        origin: Provenance,
        readouts: Sequence[Readout],
        batch_size: int | None,
        hidden_bytes: float,
    ) -> Recording:
        assert isinstance(data, Questions)
        if not len(data):
            raise InputError("there are no questions to record")
        batches = self.batches(data, batch_size)
        with error_context(data.source.get("task")):
            data = data.completed()
        columns = {"ids": data.ids, "groups": data.groups, "difficulty": data.difficulty}
        described = describe_rows(len(data), columns | {"tokens": batches.tokens})
        recorder = Recorder(described, data.labels, readouts=readouts, hidden_bytes=hidden_bytes)
        # Only the choices' tokens go through the head.
        scored = sum(len(choice) for each in batches.inputs for choice in each.choices)
        cost = self.network.logits_cost + min(scored / int(batches.tokens.sum()), 1) * self.network.head_cost
        origin = origin.model_copy(update={"logits_cost": cost})
        return _QuestionRecording(module, data, batches, recorder, origin)

    def _from_mappings(
        self, rows: list[Mapping], policy: Policy | None, normalisation: Normalisation | None
    ) -> Questions:
        options = QuestionOptions(answer_column=NO_COLUMN)  # they are only answered
        (table,) = read_parts(GivenRows(rows), self.layout(options, policy), options, whole=True)
        with error_context(table):
            data = self.from_table(table, options, policy)
        return replace(data, source=data.source | ({"normalisation": normalisation} if normalisation else {}))


class _QuestionRecording(Recording):
    """Also keeps the choices' sums and lengths, from which either normalisation can be computed."""

    def record_batch(self, items: Rows, inputs: Any) -> None:
        loops = list(unroll(self.model, inputs, (*FIELDS, "sums")))
        self.recorder.add(items, loops)
        sums = torch.stack([seen["sums"] for seen in loops], 1).numpy(force=True)
        lengths = np.stack([choice_lengths(self.data.inputs[row], sums.shape[-1]) for row in items])
        self.recorder.store(items, {"choice_sums": sums, "choice_lengths": lengths})


def _origin(policy: Policy | None) -> Provenance:
    return policy.calibrated_for if policy else Provenance()


def _choice_index(data: Questions, row: int, label: str) -> int:
    if row >= len(data):
        raise InputError(f"there are more labels than the {len(data)} questions")
    names = [data.answer(row, number) for number in range(len(data.inputs[row].choices))]
    if (label := label.removeprefix(" ")) not in names:
        raise InputError(f"question {row + 1}: {unknown('label', label, names)}")
    return names.index(label)


def _benchmark_options(origin: Provenance) -> Json:
    """The options that format and split a benchmark as a policy's was."""
    if "benchmark" not in (origin.prompt or {}):
        return {}
    with error_context("the policy's prompt"):
        prompt = BenchmarkPrompt.parse(origin.prompt)
    options: Json = {"shots": prompt.shots, "extra_validation": prompt.held_out}
    options |= {"seed": origin.seed, "normalisation": origin.normalisation}
    return {name: value for name, value in options.items() if value is not None}
