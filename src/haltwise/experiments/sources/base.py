"""`Source`, which is all that a job knows of where its model and its rows come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.losses import Reference
from haltwise.core.policy import Policy, is_certified
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.analyse import Records, certify_record
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.present_model import NAME, PresentModel, present_model
from haltwise.experiments.results import Analysis
from haltwise.experiments.settings import AnalysisSettings, RunOptions
from haltwise.experiments.timing import time_job
from haltwise.inference.runner import Runner
from haltwise.inference.timing import Timing
from haltwise.tasks.base import Dataset
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError
from haltwise.utils.folders import Owner
from haltwise.utils.storage import Json

FEWEST_TIMED_ROWS = 32
MOST_TIMED_ROWS = 256


class Source(ABC):
    """A model and its rows, for the job in one folder."""

    owner: ClassVar[Owner]
    trains: ClassVar[bool]

    is_in_memory = False  # whether the model is a program's own object, which no worker can rebuild

    def __init__(self, settings: Any, path: Path, options: RunOptions) -> None:
        self.settings = settings
        self.folder = RunFolder(path)
        self.options = options

    @property
    def analysis(self) -> AnalysisSettings:
        return self.settings.analysis

    @property
    def split_names(self) -> Sequence[str]:
        """The splits that are recorded."""
        return ("validation", "test")

    @property
    def has_model(self) -> bool:
        """A finished run is still reported after its weights have been deleted."""
        return True

    @property
    def is_private(self) -> bool:
        """Whether the rows are the user's own, so that no file that may be shared can quote them."""
        return True

    @property
    def keeps_texts(self) -> bool:
        """Whether the folder may have files of their own for such rows."""
        return True

    @cached_property
    def splits(self) -> dict[str, Dataset]:
        return self.read_splits()

    @cached_property
    def runner(self) -> Runner:
        return self.load()

    @abstractmethod
    def read_splits(self) -> dict[str, Dataset]: ...

    @abstractmethod
    def load(self) -> Runner: ...

    @abstractmethod
    def check(self) -> None:
        """Refuse, before anything is written, whatever would fail after work has begun."""

    @abstractmethod
    def manifest(self) -> Json:
        """What decides the folder's records."""

    @abstractmethod
    def changes(self, stored: Json) -> Iterable[str]:
        """A phrase for each way in which a folder's manifest is of other work."""

    @abstractmethod
    def described(self, analysis: Analysis, records: Records) -> Analysis:
        """An analysis with what only this source knows."""

    @abstractmethod
    def time(self, policy: Policy, kept: Timing | None) -> Timing | None:
        """The policy's timing, which may be the one that the folder has `kept`."""

    def dataset(self, split: str) -> Dataset:
        return self.splits[split]

    def train(self, distributed: Distributed) -> None:  # noqa: B027
        """Make the model, unless it is there."""

    def load_to_check(self, dtype: str | None) -> Runner:
        """The model, only to be compared with the folder's records, which were made in this dtype."""
        return self.runner

    def keep_rows(self) -> None:  # noqa: B027
        """Save the validation rows in the folder, if an export may need them."""

    def export(self, policy: Policy) -> None:  # noqa: B027
        """Write the model with this policy as an export, if the job ends in one."""

    def read_column(self, column: str) -> Iterable[Dataset]:
        """The rows of the task's files, with this column as their labels."""
        raise InputError(f"give last, best or a model; this task has no columns, such as {column}")

    @cached_property
    def present(self) -> PresentModel | None:
        """The user's present model, if that is the reference."""
        if not self.analysis.is_against_present_model:
            return None
        return present_model(self.analysis.against, self.options, self.read_column)

    @cached_property
    def present_answers(self) -> dict[str, Reference]:
        assert self.present
        answers = {split: self.present.answers(self.dataset(split)) for split in ("validation", "test")}
        fingerprint = self.present.fingerprint
        return {split: Reference(NAME, each, None, fingerprint, "record") for split, each in answers.items()}

    @property
    def references(self) -> dict[str, Reference] | None:
        """By split, if the reference is another model."""
        return self.present_answers if self.present else None

    def check_reference(self) -> None:
        """Refuse a present model that cannot answer these rows."""
        if self.present:
            for split in ("validation", "test"):
                self.present.answers(self.dataset(split).sample(self.present.checked_rows, 0))

    def certify(self, records: Records) -> Policy:
        references = self.references
        return certify_record(records, self.analysis, references["validation"] if references else None)

    def with_other_metrics(self, analysis: Analysis, policy: Policy | None, test: Trajectories) -> Analysis:
        """With what else its kind of input measures, such as nDCG, under the policy and for the reference."""
        if not (policy and analysis.policy and test.origin.unit == "candidate"):
            return analysis

        def measured(record: Trajectories, depths: NDArray[np.int64]) -> dict[str, float]:
            assert record.logits is not None
            logits = record.logits[np.arange(len(record)), depths - 1]
            return self.runner.inputs.other_metrics(self.dataset("test"), logits, depths)

        own = measured(test, policy.depths(test))
        full = measured(self.original_record(test), np.full(len(test), test.loops))
        found = replace(
            analysis.policy.test, other_metrics={name: (own[name], full[name]) for name in own} or None
        )
        return replace(analysis, policy=replace(analysis.policy, test=found))

    def original_record(self, test: Trajectories) -> Trajectories:
        """The test record whose full depth is the original model."""
        return test

    def work(self) -> tuple[int, int]:
        """The work done and the work in all, read from the folder: a worker may be on another machine."""
        return int(self.folder.analysis.exists()), 1

    def unload(self) -> None:
        """Free the memory of the model and the rows."""
        for name in ("runner", "splits", "present"):
            vars(self).pop(name, None)

    def measure(
        self,
        policy: Policy,
        readouts: dict[str, Policy],
        *,
        training_rows: float = 0,
        fewest: int = FEWEST_TIMED_ROWS,
        most: int | None = None,
    ) -> Timing:
        """Time policies on test rows. `training_rows` is the training's work, in rows at full depth."""
        timing = time_job(
            self.runner,
            self.dataset("test"),
            Trajectories.load(self.folder.record("test")),
            policy,
            readouts,
            options=self.options,
            job_rows=training_rows + sum(len(self.splits[split]) for split in self.split_names),
            fewest=fewest,
            most=most or self.runner.inputs.timed_rows or MOST_TIMED_ROWS,
        )
        return replace(timing, policy=str(policy), certified=is_certified(policy))
