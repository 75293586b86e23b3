"""A run's folder: what lies where, who may work in it, and how a failure or a damaged file is reported."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from haltwise.core.trajectories import Trajectories
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json, read_json, read_text, write_text

# The two names of a manifest, which says what a folder's results are of.
RUN, EVALUATION = "run.json", "evaluation.json"
DELETE = "delete that file to have it made again"


class RunFolder:
    """The files of one run. Each appears whole, and marks its stage as done."""

    def __init__(self, path: Path, manifest: str = RUN) -> None:
        self.path, self.manifest = path, path / manifest
        self.log, self.state, self.model = path / "log.jsonl", path / "state.safetensors", path / "model"
        self.scratch = path / "scratch"  # what training needs only until it ends, such as a text's tokens
        self.policy, self.analysis = path / "policy.json", path / "analysis.json"
        self.diagnosis, self.timing = path / "diagnosis.json", path / "timing.json"
        self.generation, self.summary = path / "generation.json", path / "summary.json"
        self.error = path / "error.txt"  # why the last attempt failed, if it did

    def record(self, split: str) -> Path:
        return self.path / f"{split}.safetensors"

    def records(self) -> tuple[Trajectories, Trajectories]:
        return Trajectories.load(self.record("validation")), Trajectories.load(self.record("test"))

    def claimed_for(self, results: Sequence[str], owner: str) -> Json | None:
        """The manifest, if the folder has a file that matches `results`. Results without one are refused."""
        result = next((path for pattern in results for path in self.path.glob(pattern)), None)
        if result is None:
            return None
        if not self.manifest.exists():
            raise InputError(f"{result} exists but is not {owner}'s; use another --out")
        try:
            return read_json(self.manifest, "run")
        except InputError as error:
            raise InputError(f"{error}; restore that file, or delete its folder") from None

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


def check_summary(folder: Path, kind: str) -> None:
    """Refuse a folder whose report is of another type. One of the same type is made again at will."""
    if kind != "evaluation" and (folder / EVALUATION).exists():  # an unfinished one has no summary yet
        raise InputError(f"{folder} holds results of another kind (evaluation); use another --out")
    if (file := folder / "summary.json").exists():
        try:
            stored = read_json(file, "summary").get("type")
        except InputError as error:
            raise InputError(f"{error}; delete that file, or use another --out") from None
        if stored not in (kind, None):
            raise InputError(f"{folder} holds results of another kind ({stored}); use another --out")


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
        was, now = old.get(name), new.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from differences(was, now, f"{prefix}{name}.")
        elif was != now:
            yield prefix + name, f"{prefix}{name} was {was!r} and is now {now!r}"
