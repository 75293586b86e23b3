"""The questions or texts that a command is given for a language model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from haltwise.cli.language import allow_only, given
from haltwise.core.policy import Policy
from haltwise.core.trajectories import Provenance, Trajectories
from haltwise.inference.language import LanguageModel
from haltwise.tasks.multiple_choice import format_questions, load_task
from haltwise.tasks.multiple_choice.benchmarks import BenchmarkPrompt
from haltwise.tasks.multiple_choice.files import format_whole_file
from haltwise.tasks.multiple_choice.questions import LETTERS, Question, QuestionOptions, QuestionSet, sample
from haltwise.tasks.text import read_texts
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.progress import progress

SPLITS = ("validation", "test", "all")
TIMED_QUESTIONS = 100  # unless there is a --limit: timing runs each question more than ten times
_FOR_SPLITS = {"data", "shots", "validation_fraction", "extra_validation"}


@dataclass(frozen=True)
class Questions:
    """Questions are posed as the policy's own were, if it says how."""

    model: LanguageModel
    options: QuestionOptions
    policy: Policy | None

    def predict(self, file: Path | None, **options: Any) -> list[dict[str, Any]]:
        if file is None or str(file) == "-":
            raise InputError("give a file of questions; haltwise generate continues plain text")
        posed = self._whole(file)
        with error_context(file):
            found = self.model.predict(posed, **options)
        lettered = not posed.prompt.get("classes")
        answered = any(question.answer is not None for question in posed.questions)
        rows = []
        for question, (answer, depth) in zip(posed.questions, found, strict=True):
            row = {"id": question.id, "input": " ".join(question.text.split())}
            letter = {"letter": LETTERS[answer : answer + 1] or None} if lettered else {}
            right = {"correct": None if question.answer is None else answer == question.answer}
            rows.append(
                row
                | letter
                | {"answer": _name(question, answer), "depth": depth}
                | (right if answered else {})
            )
        return rows

    def record(self, task: str | None, split: str | None, **options: Any) -> Trajectories:
        posed = self._read(task, split)
        with progress("recording", len(posed.questions)) as advance, error_context(posed.task):
            return self.model.record(posed, advance=advance, **options)

    def record_text(self, file: Path, **options: Any) -> Trajectories:
        if self._origin.prompt is not None:
            raise InputError(
                f"{file}: is read as plain text, but the policy is for questions; save them as .csv"
            )
        allow_only(self.options, ["limit"], "to plain text")
        log.info(f"{file} is read as plain text, with a row for each token; questions go in a .csv file")
        texts = read_texts(file)[: self.options.limit]
        with error_context(file):
            read = self.model._reader.texts(texts)
            with progress("recording", sum(len(ids) - 1 for ids in read)) as advance:
                return self.model.record_text(read, task=file.name, advance=advance, **options)

    def for_timing(self, task: str | None) -> QuestionSet:
        limited = self.options.model_copy(update={"limit": self.options.limit or TIMED_QUESTIONS})
        return replace(self, options=limited)._read(task, None)

    @property
    def _origin(self) -> Provenance:
        return self.policy.calibrated_for if self.policy else Provenance()

    def _read(self, task: str | None, split: str | None) -> QuestionSet:
        """By default, a benchmark's test split or the whole of a file."""
        prompt = self._origin.prompt or {}
        if (task := task or prompt.get("benchmark")) is None:
            raise InputError("a language model needs --task: a benchmark's name or a file")
        is_file = bool(Path(task).suffix)
        if (split := split or ("all" if is_file else "test")) not in SPLITS:
            raise unknown("split", split, SPLITS)
        if split == "all":
            if not is_file:
                raise InputError(f"--split all is for a file; {task} has validation and test")
            return self._whole(Path(task))
        if is_file and prompt:
            raise InputError(f"{task}: with a policy, a file is posed whole; leave out --split")
        options = {} if is_file else self._benchmark_options()
        return getattr(load_task(task, QuestionOptions.parse(options | given(self.options))), split)

    def _benchmark_options(self) -> dict[str, Any]:
        """Those that pose and split a benchmark as the policy's was."""
        origin = self._origin
        if "benchmark" not in (origin.prompt or {}):
            return {}
        with error_context("the policy's prompt"):
            prompt = BenchmarkPrompt.parse(origin.prompt)
        options: dict[str, Any] = {
            "shots": prompt.shots,
            "extra_validation": prompt.held_out,
            "seed": origin.seed,
        }
        options |= {"normalisation": origin.normalisation}
        return {name: value for name, value in options.items() if value is not None}

    def _whole(self, file: Path) -> QuestionSet:
        options, origin = self.options, self._origin
        if origin.prompt is None:
            reason = "to a whole file, which has no shots or splits"
            allow_only(options, QuestionOptions.model_fields.keys() - _FOR_SPLITS, reason)
            posed = format_whole_file(file, options)
        else:
            allowed = ["answers", "limit", "seed", *["data"] * ("benchmark" in origin.prompt)]
            allow_only(options, allowed, "here, where the policy says how questions are posed")
            normalisation = origin.normalisation or "none"
            posed = format_questions(
                file, origin.prompt, normalisation, data=options.data, answers=options.answers
            )
        return replace(posed, questions=sample(posed.questions, options.limit, options.seed))


def _name(question: Question, choice: int) -> str:
    return question.names[choice] if question.names else question.choices[choice].removeprefix(" ")
