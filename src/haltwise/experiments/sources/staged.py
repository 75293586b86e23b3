"""The default fine-tuning: an ordinary one, and the cheapest model that can be certified against it.

1. The model is fine-tuned ordinarily, in the folder `ordinary`.
2. It is frozen, and gets a head for each depth. Its full depth is still the ordinary model's.
3. If that leaves much to save, the whole model is distilled from there with the fixed prior.

The selection rows choose between the last two. Each stage is a run of its own, and resumes as one does.
"""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from haltwise.analysis.calibrate import examples_needed, expected_cost
from haltwise.analysis.frontiers import at_exit
from haltwise.analysis.losses import Reference, default_reference
from haltwise.analysis.statistics import Groups
from haltwise.core.policy import Policy, is_certified
from haltwise.core.trajectories import Trajectories, untrained_rows
from haltwise.experiments.analyse import Records, calibrate_record
from haltwise.experiments.job import Job
from haltwise.experiments.linear_probe import linear_probe
from haltwise.experiments.results import Analysis, CheapBaseline, Choice, read_result, write_result
from haltwise.experiments.sources.cached_exits import last_states
from haltwise.experiments.sources.finetuning import Finetuning
from haltwise.experiments.sources.finetuning_defaults import WHOLE_MODEL_PRIOR, paced
from haltwise.experiments.sources.trained import PASSES_IN_A_STEP
from haltwise.models.encoder.checkpoint import read_encoder
from haltwise.training.objectives import Distillation, FixedPrior, LastLoop, Objective
from haltwise.utils.devices import autocast
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import log
from haltwise.utils.storage import Json, atomic

ORDINARY = "the ordinary fine-tuning"
MOST_HEAD_STEPS = 1000
HEAD_BATCH = 160
HEAD_LR = 5e-3
DISTILLED_STEPS = 0.5  # of the ordinary fine-tuning's, which keeps the job under twice as long as that
SHALLOW_ENOUGH = 2.5  # a mean depth at which distilling has too little left to save


class _Stage(Finetuning):
    """A stage's run. It has the job's rows, and records only those that may choose."""

    @property
    def split_names(self) -> Sequence[str]:
        return ("validation",)

    def keep_rows(self) -> None:
        """The job keeps them."""


class StagedFinetuning(Finetuning):
    objective_kind = "auto"

    @property
    def extra_passes(self) -> float:
        """The heads' and the baseline's readings of the rows, and at most the distillation's steps."""
        steps = DISTILLED_STEPS * self.settings.train.steps * self.settings.train.batch
        return 2 * len(self.rows) + (PASSES_IN_A_STEP + 1) * steps * self._may_distil

    def train(self, distributed: Distributed) -> None:
        if self.has_model:
            return super().train(distributed)
        self.splits  # noqa: B018  # they are read once, before the files are checked
        self.check_files_are_unchanged()
        self._run(self._ordinary, "fine-tuning ordinarily", distributed)
        stages = {"heads": self._heads}
        self._run(stages["heads"], "training a head for each depth", distributed)
        costs = {"heads": self._expected_cost(stages["heads"])}
        if self._may_distil and costs["heads"] > SHALLOW_ENOUGH:
            stages["distilled"] = self._distilled
            self._run(stages["distilled"], "distilling it with the fixed prior", distributed)
            costs["distilled"] = self._expected_cost(stages["distilled"])
        if distributed.is_main:
            choice = self._choose(costs)
            write_result(self.folder.choice, choice)
            shutil.copy(self._ordinary.folder.log, self.folder.log)
            self._adopt(stages[choice.shipped])
        distributed.barrier()
        return None

    def certify(self, records: Records) -> Policy:
        choice = read_result(self.folder.choice, Choice)
        reference = self._reference(records[0], is_ordinary=choice.shipped == "heads")
        return calibrate_record(records[0], self.analysis, reference, share=1 / choice.tries)

    @property
    def references(self) -> dict[str, Reference] | None:
        if self.present or read_result(self.folder.choice, Choice).shipped == "heads":
            return super().references
        return {split: self._ordinary_answers(split) for split in self.split_names}

    def described(self, analysis: Analysis, records: Records) -> Analysis:
        choice = read_result(self.folder.choice, Choice)
        return replace(
            super().described(analysis, records),
            choice=choice,
            baseline=self._baseline(records[1]) if self.task.kind == "classification" else None,
        )

    def work(self) -> tuple[int, int]:
        return self._ordinary.work()

    @property
    def _may_distil(self) -> bool:
        """A model's own best depth is no fair reference for one that has been trained further."""
        analysis = self.analysis
        has_rows = len(set(self.splits["validation"].groups)) >= examples_needed(
            analysis.max_drop, analysis.confidence
        )
        return has_rows and analysis.certify and analysis.mean_depth is None and analysis.against != "best"

    @property
    def _ordinary(self) -> Finetuning:
        objective = LastLoop(smoothing=self.settings.objective.smoothing)
        return self._stage(Finetuning, self.folder.path / "ordinary", objective, model={"head_width": 0})

    @property
    def _heads(self) -> Finetuning:
        steps = min(self.settings.train.steps, MOST_HEAD_STEPS)
        return self._stage(
            _Stage,
            self.folder.scratch / "heads",
            FixedPrior(smoothing=self.settings.objective.smoothing),
            model=_continuing(self._ordinary) | {"frozen": True, "dropout": 0.0},
            train=_schedule(steps) | {"batch": HEAD_BATCH, "head_lr": HEAD_LR, "optimiser": "adamw"},
        )

    @property
    def _distilled(self) -> Finetuning:
        steps = math.ceil(DISTILLED_STEPS * self.settings.train.steps)
        return self._stage(
            _Stage,
            self.folder.scratch / "distilled",
            Distillation(**WHOLE_MODEL_PRIOR),
            model=_continuing(self._heads),
            train=_schedule(steps),
        )

    def _stage(self, kind: type[Finetuning], path: Path, objective: Objective, **changes: Json) -> Finetuning:
        tables = {
            name: getattr(self.settings, name).model_copy(update=each) for name, each in changes.items()
        }
        analysis = self.analysis.model_copy(update={"against": "last"})
        settings = self.settings.model_copy(update=tables | {"objective": objective, "analysis": analysis})
        return kind(settings, path, self.options)

    def _run(self, stage: Finetuning, doing: str, distributed: Distributed) -> None:
        if distributed.is_main:
            log.info(doing)
            Job(stage).claim()
        distributed.barrier()
        stage.splits = self.splits
        Job(stage).run(distributed, "record")
        stage.unload()
        distributed.barrier()

    def _reference(self, validation: Trajectories, *, is_ordinary: bool) -> Reference | None:
        """`is_ordinary` says that the record's own last depth is the ordinary model."""
        if self.present:
            return self.present_answers["validation"]
        if not is_ordinary:
            return self._ordinary_answers("validation")
        return (
            None if self.analysis.against == "best" else replace(default_reference(validation), name=ORDINARY)
        )

    def _ordinary_answers(self, split: str) -> Reference:
        record = Trajectories.load(self._ordinary.folder.record(split))
        return Reference(
            ORDINARY, record.predictions[:, -1], fingerprint=record.origin.model, against="record"
        )

    def _expected_cost(self, stage: Finetuning) -> float:
        record = Trajectories.load(stage.folder.record("validation"))
        reference = self._reference(record, is_ordinary=stage.model.frozen)
        return expected_cost(record, self.analysis, reference)

    def _choose(self, costs: dict[str, float]) -> Choice:
        """If the distilled model is chosen and then fails its test, the other is tested: two tries."""
        if min(costs, key=costs.__getitem__) == "heads":
            return Choice(shipped="heads", expected_costs=costs, tries=1)
        record = Trajectories.load(self._distilled.folder.record("validation"))
        policy = calibrate_record(
            record, self.analysis, self._reference(record, is_ordinary=False), share=0.5
        )
        return Choice(shipped="distilled" if is_certified(policy) else "heads", expected_costs=costs, tries=2)

    def _adopt(self, stage: Finetuning) -> None:
        """The model comes last, since it marks the training as done."""
        for file in (stage.folder.trained_on, stage.folder.record("validation")):
            with atomic(self.folder.path / file.name) as temporary:
                shutil.copy(file, temporary)
        stage.folder.model.rename(self.folder.model)
        shutil.rmtree(self.folder.scratch, ignore_errors=True)

    def _baseline(self, test: Trajectories) -> CheapBaseline:
        checkpoint = read_encoder(self.source, loops=self.model.loops, longest=self.model.block)
        device, dtype = self.placement["device"], self.placement["dtype"]
        network = checkpoint.network.to(device)
        splits = self.splits | {"train": self.cacheable_rows(network, depths=1)}
        with autocast(device, dtype):
            states = {
                name: last_states(network, checkpoint.tokenizer.encode(data.inputs)[0])
                for name, data in splits.items()
            }
        labels = {name: np.asarray(data.labels.numbers) for name, data in splits.items()}
        rows = untrained_rows(test)
        right = (linear_probe(states, labels, len(self.classes)) == labels["test"])[rows]
        ours = at_exit(test.correct, Policy.load(self.folder.policy).depths(test))[rows]
        return CheapBaseline(
            accuracy=float(right.mean()), lead=Groups(test.groups[rows]).interval(ours - right)
        )


def _continuing(stage: Finetuning) -> Json:
    """The model's settings for a stage that starts from this one's."""
    return {"source": str(stage.folder.model), "revision": None, "new_head": False, "heads": "each"}


def _schedule(steps: int) -> Json:
    return paced(steps) | {"epochs": None}
