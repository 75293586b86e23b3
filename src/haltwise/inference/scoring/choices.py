"""The runner that answers multiple-choice questions with a language model, with one exit for each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.core.arrays import describe_rows
from haltwise.core.labels import Labels, whole_numbers
from haltwise.core.policy import Policy, check_is_policy
from haltwise.core.readouts import Readout
from haltwise.core.record_format import Provenance
from haltwise.core.recorder import HIDDEN_BYTES, Recorder
from haltwise.inference.engine import FIELDS, Batches, Exits, LivePolicy, unroll
from haltwise.inference.recording import Recording, Rows
from haltwise.inference.runner import SPLITS, Runner
from haltwise.inference.scoring.questions import Encoder, as_questions, choice_lengths, refuse_lone_question
from haltwise.inference.scoring.scorer import LanguageRunner
from haltwise.inference.scoring.texts import TextRunner
from haltwise.tasks.base import Dataset
from haltwise.tasks.multiple_choice import format_questions, load_task
from haltwise.tasks.multiple_choice.benchmarks import BenchmarkPrompt
from haltwise.tasks.multiple_choice.files import format_whole_file
from haltwise.tasks.multiple_choice.questions import (
    LETTERS,
    Normalisation,
    PredictionOptions,
    Question,
    QuestionOptions,
    QuestionSet,
    sample,
)
from haltwise.tasks.stream import InputFile
from haltwise.tasks.table import GivenRows
from haltwise.utils.config import allow_only, given
from haltwise.utils.devices import dtype_name
from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.storage import Json, digest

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

    def sample(self, limit: int | None, seed: int) -> "Questions":
        return replace(self, inputs=sample(self.inputs, limit, seed))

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
    read, splits = load_task(task, options), {}
    for questions in (read.validation, read.test):
        with error_context(f"{questions.task}, {questions.split} split"):
            splits[questions.split] = Questions.of(questions).completed()
    return dict(splits)


class QuestionRunner(LanguageRunner):
    """Scores each question's choices. Questions are formatted as a policy's own were, if it says how."""

    row_name = "question"
    timed_rows = 100  # timing runs each question more than ten times

    def dataset(self, inputs: Any, *, labels: Any = None, **columns: Any) -> Questions:
        """A dataset of questions. A label is a choice's index, or its text."""
        data = Questions.of(inputs, **columns)
        if labels is not None and np.iterable(labels) and all(isinstance(label, str) for label in labels):
            labels = [_choice_index(data, row, label) for row, label in enumerate(labels)]
        return replace(data, labels=Labels.read(labels))

    def dataset_for(
        self, inputs: Any, policy: Policy | None, normalisation: Normalisation | None, force: bool
    ) -> Questions:
        """A program's inputs, which under a policy that stores its template may be dicts of columns."""
        if policy is not None:
            check_is_policy(policy)
        own = policy.calibrated_for if policy else Provenance()
        refuse_lone_question(inputs)
        if own.prompt and isinstance(inputs, Iterable):  # which a QuestionSet is not
            if not (inputs := list(inputs)):
                normalisation = own.normalisation
            elif all(isinstance(row, Mapping) for row in inputs):
                inputs = format_questions(
                    GivenRows(inputs), own.prompt, own.normalisation or "none", PredictionOptions()
                )
            elif not force:
                self.warn_once(
                    "these prompts are scored as they are, but the certificate covers only prompts with "
                    "the policy's template and shots; give each question as a dict of its columns to have "
                    "those applied"
                )
        return Questions.of(inputs, normalisation)

    def read_parts(
        self, file: Path | None, options: QuestionOptions, policy: Policy | None
    ) -> Iterator[Dataset]:
        """All at once: how a file's answers and classes are read depends on all of its rows."""
        yield self.read_file(file, options, policy)

    def read_file(self, file: InputFile, options: QuestionOptions, policy: Policy | None) -> Questions:
        if not isinstance(file, Path):
            raise InputError("give a file of questions; haltwise generate continues plain text")
        origin = policy.calibrated_for if policy else Provenance()
        if origin.prompt is None:
            reason = "to a whole file, which has no shots or splits"
            allow_only(options, QuestionOptions.model_fields.keys() - _FOR_SPLITS, reason)
            questions = format_whole_file(file, options)
        else:
            allowed = [
                "answers",
                "limit",
                "seed",
                "encoding",
                *(["data"] if "benchmark" in origin.prompt else []),
            ]
            allow_only(options, allowed, "here, where the policy says how questions are formatted")
            normalisation = origin.normalisation or "none"
            questions = format_questions(file, origin.prompt, normalisation, options)
        return Questions.of(questions).sample(options.limit, options.seed)

    def read_splits(self, task: str, options: QuestionOptions) -> dict[str, Dataset]:
        return question_splits(task, options)

    def read(
        self, task: str | None, split: str | None, options: QuestionOptions, policy: Policy | None
    ) -> Questions:
        """By default, a benchmark's test split or the whole of a file. The benchmark may be the policy's."""
        origin = policy.calibrated_for if policy else Provenance()
        if (task := task or (origin.prompt or {}).get("benchmark")) is None:
            raise InputError("a language model needs --task: a benchmark's name or a file")
        is_file = bool(Path(task).suffix)
        if (split := split or ("all" if is_file else "test")) not in SPLITS:
            raise unknown("split", split, SPLITS)
        if split == "all":
            if not is_file:
                raise InputError(f"--split all is for a file; {task} has validation and test")
            return self.read_file(Path(task), options, policy)
        if is_file and origin.prompt:
            raise InputError(f"{task}: with a policy, a file is read whole; leave out --split")
        options = QuestionOptions.parse(({} if is_file else _benchmark_options(origin)) | given(options))
        return Questions.of(getattr(load_task(task, options), split))

    def for_plain_text(self, window: int | None) -> Runner:
        return TextRunner(self.checkpoint, window)

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        """Checks and tokenises every question, so that a bad one is refused before any is run."""
        context, task = self.network.context_length, data.source.get("task")
        with error_context(task):
            encoded = Encoder(self.tokenizer, context).encode(data.inputs, data.source["normalisation"])
        if any(question.dropped_shots for question in encoded):
            self.warn_once(
                f"some prompts{f' of {task}' if task else ''} exceed the model's context of {context:,} "
                "tokens, and lose their first shots"
            )
        return self.tree_batches(encoded, batch_size)

    def resolve(self, policy: Policy | None, data: Dataset, *, force: bool = False) -> LivePolicy:
        live, dtype = super().resolve(policy, data, force=force), dtype_name(self.dtype)
        if (certified := ((policy and policy.calibration) or {}).get("dtype", dtype)) != dtype:
            self.warn_once(
                f"this policy was calibrated in {certified} and runs in {dtype} here; rounding may move "
                "exits and answers, so give the same dtype, or audit the policy in this one"
            )
        return live

    def answer_rows(self, data: Dataset, exits: Exits) -> list[Json]:
        lettered = not data.source["prompt"].get("classes")
        answered = any(question.answer is not None for question in data.inputs)
        rows = []
        for row, (question, answer) in enumerate(zip(data.inputs, exits.answers.tolist(), strict=True)):
            rows.append({"id": question.id, "input": data.text(row)})
            if lettered:
                rows[-1]["letter"] = LETTERS[answer : answer + 1] or None
            rows[-1] |= {"answer": data.answer(row, answer), "depth": int(exits.depths[row])}
            if answered:
                rows[-1]["correct"] = None if question.answer is None else answer == question.answer
        return rows

    def recording(
        self,
        data: Dataset,
        readouts: Sequence[Readout] = (),
        batch_size: int | None = None,
        hidden_bytes: float = HIDDEN_BYTES,
    ) -> Recording:
        assert isinstance(data, Questions)
        if not len(data):
            raise InputError("there are no questions to record")
        batches = self.batches(data, batch_size)
        with error_context(data.source.get("task")):
            data = data.completed()
        columns = {
            "ids": data.ids,
            "groups": data.groups,
            "difficulty": data.difficulty,
            "tokens": batches.tokens,
        }
        recorder = Recorder(
            describe_rows(len(data), columns), data.labels, readouts=readouts, hidden_bytes=hidden_bytes
        )
        scored = sum(len(choice) for each in batches.inputs for choice in each.choices) / int(
            batches.tokens.sum()
        )
        cost = self.network.logits_cost + min(scored, 1) * self.network.head_cost
        origin = self.origin(data).model_copy(update={"logits_cost": cost})
        return _QuestionRecording(self.module, data, batches, recorder, origin)

    def plain_inputs(self, data: Dataset) -> list[tuple[str, tuple[str, ...]]]:
        return [(question.prompt(), question.choices) for question in data.inputs]


class _QuestionRecording(Recording):
    """Also keeps the choices' sums and lengths, from which either normalisation can be computed."""

    def record_batch(self, items: Rows, inputs: Any) -> None:
        loops = list(unroll(self.model, inputs, (*FIELDS, "sums")))
        self.recorder.add(items, loops)
        sums = torch.stack([seen["sums"] for seen in loops], 1).numpy(force=True)
        lengths = np.stack([choice_lengths(self.data.inputs[row], sums.shape[-1]) for row in items])
        self.recorder.store(items, {"choice_sums": sums, "choice_lengths": lengths})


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
