"""What all sources that train their model share."""

import hashlib
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from haltwise.analysis.compare import operating_policy
from haltwise.analysis.evidence import Evidence, evidence
from haltwise.core.policy import Policy
from haltwise.core.positions import can_freeze
from haltwise.core.readouts import FIXED, READOUTS, find
from haltwise.core.trajectories import Trajectories, concatenate, without
from haltwise.experiments.analyse import Records
from haltwise.experiments.calibrate_positions import RealRuns, certify_positions
from haltwise.experiments.folder import RUN, RunFolder, differences
from haltwise.experiments.position_rules import compare_rules, training_work, with_policy
from haltwise.experiments.recipe import PATHS
from haltwise.experiments.results import Analysis, LogEntry, PositionResults, log_entries, read_result
from haltwise.experiments.settings import RunSettings
from haltwise.experiments.sources.base import Source
from haltwise.inference.runner import Runner
from haltwise.inference.timing import Timing
from haltwise.tasks.base import Dataset
from haltwise.training.loss_modules import LossModule
from haltwise.training.optimisers import FREE_TO_CHANGE
from haltwise.training.trainer import check_batch, check_dtype, read_log, train
from haltwise.utils.devices import choose_device, choose_dtype
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, error_context, import_extra
from haltwise.utils.progress import progress
from haltwise.utils.storage import Json, read_json

CURVE_POINTS = 40
PASSES_IN_A_STEP = 3  # the backward pass costs about two forward ones

POSITION_SETTINGS = ("objective.per_position", "analysis.positions")

BatchAtStep = Callable[[int], Any]  # each step's


class Setup(NamedTuple):
    """All that the trainer needs."""

    module: LossModule  # the network with its objective
    batches: BatchAtStep
    save: Callable[[Path], None]  # the trained network, in a folder


class Probe(NamedTuple):
    """A few steps' worth of a training, to be timed."""

    module: LossModule
    batches: BatchAtStep
    tokens: float  # in a row, on average
    other_seconds: float = 0.0  # for the work that is not in the steps, where that matters


class TrainedModel(Source):
    """A run of a recipe."""

    owner = RUN
    trains = True

    # The names that choose this source in a recipe. None is any.
    model_name: ClassVar[str | None] = None
    task_name: ClassVar[str | None] = None
    objective_kind: ClassVar[str | None] = None
    special_settings: ClassVar[Sequence[str]] = ()  # those of `_SPECIAL` that it takes
    # The task's settings that a folder keeps once it has begun, unless they are given.
    lasting_settings: ClassVar[Sequence[str]] = ()
    timed_readouts: ClassVar[Sequence[str] | None] = None  # beside the policy; by default the featured ones
    runs_users_code: ClassVar[bool] = False

    settings: RunSettings
    recipe: str | None = None  # the hash of the built-in recipe that gave the settings

    @classmethod
    def complete(cls, given: Json, folder: Path) -> RunSettings:
        """All the settings, from those that a recipe in this folder gives."""
        settings = RunSettings.parse(given)
        for name, (is_used, applies) in _SPECIAL.items():
            if is_used(settings) and name not in cls.special_settings:
                raise InputError(f"{name} applies only to {applies}")
        return settings

    @abstractmethod
    def setup(self, distributed: Distributed) -> Setup: ...

    @abstractmethod
    def probe(self, batch: int, distributed: Distributed) -> Probe:
        """The training with batches of this size, which writes nothing."""

    @abstractmethod
    def open_model(self, device: torch.device, dtype: torch.dtype) -> Runner:
        """The trained model in the run's folder."""

    @abstractmethod
    def overlap(self) -> float | None:
        """The fraction of test examples that the training set has too, if there is a fixed one."""

    @property
    def files(self) -> list[Path]:
        """The user's files that the run reads."""
        return self.settings.task.files

    @property
    def placement(self) -> Json:
        device = choose_device(self.options.device)
        return {"device": device, "dtype": choose_dtype(self.options.dtype, device)}

    @property
    def split_names(self) -> Sequence[str]:
        return self.settings.task.split_names

    @property
    def has_model(self) -> bool:
        return self.folder.model.exists()

    @property
    def is_private(self) -> bool:
        return bool(self.settings.task.files)

    @property
    def training_rows(self) -> int | None:
        """How many different rows train the model, if that is a fixed set."""
        return len(self.splits["train"]) if "train" in self.splits else None

    def describe_data(self) -> str:
        """What was read from the user's table, to be shown before training."""
        return self.settings.task.describe()

    def caution(self, has_ordinary: bool) -> str:
        """What a report must say of such runs, given whether its study has an ordinarily trained one."""
        return ""

    def read_splits(self) -> dict[str, Dataset]:
        return {split: self.settings.task.dataset(split) for split in self.split_names}

    def load(self) -> Runner:
        return self.open_model(**self.placement)

    def load_to_check(self, dtype: str | None) -> Runner:
        cpu = torch.device("cpu")
        stored = "float32" if dtype == "int8" else dtype  # a quantised graph is known by its model's weights
        return self.open_model(cpu, choose_dtype(stored or self.options.dtype, cpu))

    def check(self) -> None:
        check_dtype(self.options.dtype)
        if self.settings.train.tensorboard:
            import_extra("tensorboard", "tensorboard")

    def manifest(self) -> Json:
        manifest = {"settings": self.settings.model_dump(mode="json"), "dtype": self.options.dtype}
        return manifest | {"data": self._data_at_start} | ({"recipe": self.recipe} if self.recipe else {})

    def changes(self, stored: Json) -> Iterator[str]:
        # Read through today's classes, so that a key that was added since has its default.
        before = stored_settings(self.folder).model_dump(mode="json") | {"dtype": stored.get("dtype")}
        now = self.settings.model_dump(mode="json") | {"dtype": self.options.dtype}
        yield from (f"other settings: {text}" for text in changed_training(before, now).values())
        if stored.get("data") != self._data_at_start:
            yield "other data: one of its files has changed"

    def train(self, distributed: Distributed) -> None:
        settings = self.settings
        folder = self.folder
        self.splits  # noqa: B018  # they are read once, before the files are checked
        if folder.model.exists():
            self.check_files_are_unchanged()
            return
        check_batch(settings.train, distributed)
        torch.manual_seed(settings.seed)
        save = self.fit(distributed)
        if distributed.is_main:
            save(folder.scratch / "model")
            (folder.scratch / "model").rename(folder.model)
            folder.state.unlink(missing_ok=True)
            shutil.rmtree(folder.scratch, ignore_errors=True)  # Windows keeps a file that is still mapped
        distributed.barrier()

    def fit(self, distributed: Distributed) -> Callable[[Path], None]:
        """Train the model, and return what saves it."""
        module, batches, save = self.setup(distributed)
        self.check_files_are_unchanged()
        with progress("training", self.settings.train.steps) as advance:
            train(
                module,
                batches,
                self.settings.train,
                state_file=self.folder.state,
                log_file=self.folder.log,
                distributed=distributed,
                dtype=choose_dtype(self.options.dtype, distributed.device),
                advance=advance,
            )
        return save

    def described(self, analysis: Analysis, records: Records) -> Analysis:
        harder = self.folder.record("harder")
        entries = log_entries(self.folder.log)
        return replace(
            analysis,
            training_rows=self.training_rows,
            harder=_beyond_training(records[1], Trajectories.load(harder)) if harder.exists() else None,
            overlap=self.overlap(),
            positions=self.compare_positions(entries) if self.settings.compares_positions else None,
            training=entries[:: -(len(entries) // CURVE_POINTS + 1)][::-1],  # evenly spaced, with the last
        )

    def compare_positions(self, entries: Sequence[LogEntry]) -> PositionResults:
        """Run each rule for positions on the held-out rows, and save a certified one."""
        runner, splits = self.position_rows()
        by_position = True if self.runner.inputs.unit == "token" else self.analysis.by_position
        validation, test = (RealRuns(runner, each, by_position, self.options.batch_size) for each in splits)
        rule = self.settings.objective.exit_rule
        found = compare_rules(validation, test, rule, training_work(entries, self.settings))
        if runner is self.runner and can_freeze(runner.backend.module):  # else no user could run that policy
            policy = certify_positions(validation, find(rule if rule in READOUTS else "top1"), self.analysis)
            policy.save(self.folder.position_policy)
            found = with_policy(found, policy, test, show_texts=not self.is_private)
        return found

    def position_rows(self) -> tuple[Runner, list[Dataset]]:
        """The model as one whose rows have many positions, and its validation and test rows."""
        return self.runner, [self.dataset("validation"), self.dataset("test")]

    def time(self, policy: Policy, kept: Timing | None) -> Timing | None:
        """It also times the operating point of its own readout, or else those of `timed_readouts`."""
        if kept or not self.folder.record("test").exists():
            return kept
        analysis = read_result(self.folder.analysis, Analysis)
        featured = [each.name for each in (FIXED, *READOUTS.values()) if each.featured]
        own = self.settings.objective.own_readout
        names = [own] if own else self.timed_readouts or featured
        readouts = {
            name: operating_policy(analysis.frontiers[name], analysis.loops)
            for name in names
            if name in analysis.frontiers
        }
        return self.measure(policy, readouts, training_rows=self.training_passes, most=self.most_timed_rows)

    @property
    def training_passes(self) -> float:
        """The training's work, as the number of rows that could have been run instead."""
        return PASSES_IN_A_STEP * self.settings.train.steps * self.settings.train.batch

    @property
    def most_timed_rows(self) -> int | None:
        return None

    def work(self) -> tuple[int, int]:
        return sum(entry["step"] for entry in read_log(self.folder.log, last=1)), self.settings.train.steps

    @cached_property
    def _data_at_start(self) -> str | None:
        return self._data_fingerprint()

    def _data_fingerprint(self) -> str | None:
        files = self.files
        sha = hashlib.sha256()
        for path in files:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: sha)
        return sha.hexdigest()[:16] if files else None

    def check_files_are_unchanged(self) -> None:
        """A run of a grid may read its files long after the command claimed its folder for them."""
        if read_json(self.folder.path / RUN.manifest, "run").get("data") != self._data_fingerprint():
            raise InputError(
                f"{self.files[0]}, or another file that this run reads, has changed since the command began; "
                "restore it, or use another --out"
            )


_WITH_POSITIONS = "a sequence task, a text model and your own model"
# The settings that only some sources take: whether a run uses each, and what it applies to.
_SPECIAL: dict[str, tuple[Callable[[RunSettings], object], str]] = {
    "start": (lambda it: it.start, 'task.name = "text"'),
    'objective.gate = "own"': (lambda it: it.objective.gate == "own", 'model.name = "own"'),
    "distillation": (lambda it: it.objective.distils, "fine-tuning a pretrained model"),
    'objective.kind = "auto"': (lambda it: it.objective.kind == "auto", "fine-tuning an encoder"),
    "analysis.against, as a model or a column,": (
        lambda it: it.analysis.is_against_present_model,
        "fine-tuning an encoder",
    ),
    "objective.per_position": (lambda it: it.objective.per_position, _WITH_POSITIONS),
    "analysis.positions": (lambda it: it.analysis.positions, _WITH_POSITIONS),
    "train.head_lr": (lambda it: it.train.head_lr, "fine-tuning an encoder"),
    "train.epochs": (lambda it: it.train.epochs, "fine-tuning an encoder"),
}


def stored_settings(folder: RunFolder) -> RunSettings:
    manifest = folder.path / RUN.manifest
    try:
        stored = read_json(manifest, "run")
        with error_context(manifest):
            if "settings" not in stored:
                raise InputError("settings is missing")
            return RunSettings.parse(stored["settings"])
    except InputError as error:
        raise InputError(f"{error}; restore that file, or delete its folder to train again") from None


def changed_training(old: Json, new: Json) -> dict[str, str]:
    """The settings that differ and decide what a run learns. A file may move: its contents are compared."""
    free = (*(f"train.{key}" for key in FREE_TO_CHANGE), *PATHS)
    return {
        key: text
        for key, text in differences(old, new)
        if key not in free and not key.startswith("analysis.")
    }


def local_or_hub(source: str, folder: Path) -> str:
    """A model's folder, which starts at the recipe's, if there is one; and otherwise its hub name."""
    local = folder / Path(source).expanduser()
    return str(local) if local.exists() else source


def _beyond_training(test: Trajectories, harder: Trajectories) -> Evidence:
    """The harder split's evidence. Its ordering starts at the hardest trained level."""
    if test.difficulty is None or harder.difficulty is None:
        return evidence(harder)
    edge = without(test, "logits", "hidden").take(test.difficulty == test.difficulty.max())
    return replace(evidence(harder), ordering=evidence(concatenate([edge, harder])).ordering)
