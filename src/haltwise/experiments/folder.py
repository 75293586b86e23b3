"""A run's folder: what lies where, who may work in it, and which settings it belongs to."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from haltwise.experiments.plan import RunSettings
from haltwise.experiments.recipe import PATHS
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import read_json, read_text, write_json

# These say how a run is watched and sped up, not what it learns, so they may change between sittings.
_FREE_TO_CHANGE = ("train.compile", "train.log_every", "train.checkpoint_seconds", "train.tensorboard")


EVALUATION = "evaluation.json"  # marks an evaluation's folder, as run.json does a run's
LOCK_PATIENCE = 3  # seconds, for the workers of a command that was just killed to notice


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out. The system frees the lock when its holder dies, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=LOCK_PATIENCE)
    except Timeout:
        raise InputError(
            f"{folder}: another process is working here; wait for it, or use another --out"
        ) from None
    with lock:
        for temporary in folder.glob(".*.draft"):  # left by a process that was killed while writing
            temporary.unlink()
        yield


def check_summary(folder: Path, kind: str) -> None:
    """A report is made again at will, but never in place of one of another type."""
    if kind != "evaluation" and (folder / EVALUATION).exists():  # an unfinished one has no summary yet
        raise InputError(f"{folder} holds results of another kind (evaluation); use another --out")
    if (file := folder / "summary.json").exists():
        try:
            stored = read_json(file, "summary").get("type")
        except InputError as error:
            raise InputError(f"{error}; delete that file, or use another --out") from None
        if stored not in (kind, None):
            raise InputError(f"{folder} holds results of another kind ({stored}); use another --out")


@dataclass(frozen=True)
class RunFolder:
    """Each file appears whole, and marks its stage as done."""

    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def manifest(self) -> Path:
        return self / "run.json"

    @property
    def log(self) -> Path:
        return self / "log.jsonl"

    @property
    def state(self) -> Path:
        return self / "state.safetensors"

    @property
    def model(self) -> Path:
        return self / "model"

    @property
    def scratch(self) -> Path:
        """What training needs only until it ends, such as a text's tokens."""
        return self / "scratch"

    def record(self, split: str) -> Path:
        return self / f"{split}.safetensors"

    @property
    def policy(self) -> Path:
        return self / "policy.json"

    @property
    def analysis(self) -> Path:
        return self / "analysis.json"

    @property
    def timing(self) -> Path:
        return self / "timing.json"

    @property
    def generation(self) -> Path:
        return self / "generation.json"

    @property
    def error(self) -> Path:
        """Why the last attempt failed, if it did."""
        return self / "error.txt"

    def cause_of_failure(self) -> str | None:
        return read_text(self.error).strip().partition("\n")[0] if self.error.exists() else None

    @property
    def untimed(self) -> bool:
        return self.analysis.exists() and self.policy.exists() and not self.timing.exists()

    def settings(self) -> RunSettings:
        try:
            stored = read_json(self.manifest, "run")
            with error_context(self.manifest):
                if "settings" not in stored:
                    raise InputError("settings is missing")
                return RunSettings.parse(stored["settings"])
        except InputError as error:
            raise InputError(f"{error}; restore that file, or delete its folder to train again") from None

    def claim(self, settings: RunSettings, *, dtype: str, data: str | None) -> None:
        """Tie the folder to these settings, unless it holds results of others. `data` is a fingerprint."""
        wanted = {"settings": settings.model_dump(mode="json"), "dtype": dtype, "data": data}
        results = (self.model, self.state, self.record("validation"), self.record("test"), self.analysis)
        result = next((path for path in results if path.exists()), None)
        if result and not self.manifest.exists():
            raise InputError(f"{result} exists but is not a run's; use another --out")
        if result:
            # Read through today's settings, so that a key added since has its default.
            stored = {"settings": self.settings().model_dump(mode="json")}
            self._allow(dict(differences(read_json(self.manifest, "run") | stored, wanted)))
        else:
            shutil.rmtree(self.scratch, ignore_errors=True)  # it may have been made for other settings
        write_json(self.manifest, "run", wanted)

    def _allow(self, changes: Mapping[str, str]) -> None:
        for key, change in changes.items():
            # Files may move: it is their contents that are compared.
            if key not in (*_FREE_TO_CHANGE, *PATHS) and not key.startswith("analysis."):
                raise InputError(
                    f"{self.path} holds a run with other settings: {change}. "
                    "Use another --out, or delete the folder"
                )
        redone = [change for key, change in changes.items() if key.startswith("analysis.")]
        if redone and self.analysis.exists():
            log.warning("%s: %s, so its policy and analysis are made again", self.path, "; ".join(redone))
        for derived in (self.timing, self.generation, self.analysis, self.policy) if redone else ():
            derived.unlink(missing_ok=True)


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Each dotted key whose value differs, with a phrase that says how."""
    for name, value in new.items():
        key = (prefix + name).removeprefix("settings.")
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            yield from differences(old[name], value, f"{prefix}{name}.")
        elif old.get(name) != value:
            yield (
                key,
                "its data has changed"
                if key == "data"
                else f"{key} was {old.get(name)!r} and is now {value!r}",
            )
