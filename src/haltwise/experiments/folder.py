"""A run's folder: what lies where, and how a failure or a damaged file is reported."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories
from haltwise.models.encoder.trained_on import TRAINED_ON
from haltwise.utils.errors import InputError
from haltwise.utils.folders import Owner
from haltwise.utils.storage import read_text, write_text

DELETE = "delete that file to have it made again"

_RECORDED = ("validation.safetensors", "test.safetensors", "analysis.json")
RUN = Owner(
    "a run", "run.json", "run", ("model", "state.safetensors", "ordinary", *_RECORDED, "evaluation.json")
)
EVALUATION = Owner(
    "an evaluation",
    "evaluation.json",
    "run",
    ("*.safetensors", "*.parts/*.safetensors", "policy.json", "summary.json", "report.html", "run.json"),
)
REPORT = Owner("a report", "summary.json", "summary", ("summary.json", "evaluation.json"))


class RunFolder:
    """The files of one run. Each appears whole, and marks its stage as done."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "log.jsonl"
        self.state = path / "state.safetensors"
        self.scratch = path / "scratch"  # what training needs only until it ends, such as a text's tokens
        self.model = path / "model"
        self.trained_on = path / TRAINED_ON
        self.choice = path / "choice.json"
        self.reference = path / "reference.safetensors"  # another model's answers to the validation rows
        self.policy = path / "policy.json"
        self.position_policy = path / "position-policy.json"
        self.analysis = path / "analysis.json"
        self.diagnosis = path / "diagnosis.json"
        self.timing = path / "timing.json"
        self.generation = path / "generation.json"
        self.summary = path / "summary.json"
        self.error = path / "error.txt"  # why the last attempt failed, if it did
        # Only these hold the user's texts.
        self.validation_texts = path / "validation-texts.json"
        self.mistakes = path / "mistakes.csv"
        self.samples = path / "samples.json"

    def record(self, split: str) -> Path:
        return self.path / f"{split}.safetensors"

    def records(self) -> tuple[Trajectories, Trajectories]:
        return Trajectories.load(self.record("validation")), Trajectories.load(self.record("test"))

    def saved_policy(self) -> Policy | None:
        return Policy.load(self.policy) if self.policy.exists() else None

    def holds_a_job(self) -> bool:
        return any((self.path / owner.manifest).exists() for owner in (RUN, EVALUATION))

    def cause_of_failure(self) -> str | None:
        return read_text(self.error).strip().partition("\n")[0] if self.error.exists() else None

    @contextmanager
    def failure_noted(self) -> Iterator[None]:
        """Keep a failure in the folder, cause first, so that it stops no other run."""
        try:
            yield
        except Exception as error:
            foreseen = isinstance(error, InputError | OSError)
            note = (
                f"{error}\n" if foreseen else f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"
            )
            try:
                write_text(self.error, note)
            except OSError:
                raise error from None  # a full disk must not hide what failed first


def check_file(file: Path, read: Callable[[Path], object], fix: str = DELETE) -> None:
    """Open a file that an earlier invocation may have left, and say how to replace it if it is damaged."""
    if file.exists():
        try:
            read(file)
        except InputError as error:
            raise InputError(f"{error}; {fix}") from None


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Each dotted key whose value differs, with a phrase that says how."""
    for name in [*new, *(name for name in old if name not in new)]:
        was = old.get(name)
        now = new.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from differences(was, now, f"{prefix}{name}.")
        elif was != now:
            yield prefix + name, f"{prefix}{name} was {was!r} and is now {now!r}"
