"""The source that is a model which exists already, on a task."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from haltwise.analysis.calibrate import warn_if_too_few
from haltwise.analysis.compare import held_out_losses, lead_over_gate, operating_policy
from haltwise.core.policy import Policy, is_certified
from haltwise.core.protocols import check_has_logits
from haltwise.core.trajectories import Trajectories, columns_of
from haltwise.experiments.analyse import Records, with_labels
from haltwise.experiments.folder import EVALUATION
from haltwise.experiments.privacy import without_paths
from haltwise.experiments.results import Analysis, LoadedModel, OperatingPoint, read_result
from haltwise.experiments.settings import METRICS, EvaluationSettings, RunOptions
from haltwise.experiments.sources.base import FEWEST_TIMED_ROWS, Source
from haltwise.inference.engine import unroll
from haltwise.inference.inputs.questions import QuestionInputs, Questions, question_splits
from haltwise.inference.loading import LANGUAGE_MODEL, Request, find_loader, load_with, locate_language_model
from haltwise.inference.model import Model, runner_of
from haltwise.inference.runner import Runner
from haltwise.inference.timing import Timing
from haltwise.models.hub import locate_config
from haltwise.tasks.base import Dataset
from haltwise.utils.config import check_apply, given
from haltwise.utils.devices import choose_device, choose_dtype, describe, dtype_name
from haltwise.utils.errors import InputError, log
from haltwise.utils.folders import claim, stored_manifest
from haltwise.utils.imports import is_reference
from haltwise.utils.result import convert
from haltwise.utils.storage import Json, digest

FEWEST_TIMED_QUESTIONS = 4
UNEVEN = 1.5  # a first loop of this many mean ones makes depths flatter a policy
PROBED_LOGITS = 32

# What decides a record, in the order in which a change is reported.
_CHANGES = {
    "prompt": "other prompts (shots, template, classes or columns)",
    "normalisation": "another --normalisation",
    "questions": "other {unit}s (the data, --limit, --seed or the split has changed)",
    "model": "another model (its weights, --revision, --exits, --loops or --state-seed)",
    "dtype": "another --dtype",
    "signals": "other --signal options",
}


class ExistingModel(Source):
    """`model` is a program's own object, in place of the one that `settings` name."""

    owner = EVALUATION
    trains = False

    settings: EvaluationSettings

    def __init__(
        self, settings: EvaluationSettings, path: Path, options: RunOptions, model: Model | None = None
    ) -> None:
        super().__init__(settings, path, options)
        self.model = model
        self.is_in_memory = model is not None
        if model is not None:
            check_apply(given(settings.loading), (), "to a model that is loaded already")

    @cached_property
    def is_checkpoint(self) -> bool:
        """Whether it is a language model, whose data is read and checked before its long download."""
        request = Request(self.settings.model, self.settings.loading)
        return self.model is None and find_loader(request) is LANGUAGE_MODEL

    @property
    def unit(self) -> str:
        return "question" if isinstance(self.dataset("test"), Questions) else "example"

    @property
    def shots(self) -> int | None:
        return len(self.dataset("test").inputs[0].shots) if self.unit == "question" else None

    def read_splits(self) -> dict[str, Dataset]:
        task = self.settings.task
        options = self.settings.reading
        if self.is_checkpoint:
            return question_splits(task, QuestionInputs.accept(options))
        inputs = self.runner.inputs
        inputs.joins_copies = self._joins_copies
        try:
            return inputs.splits(task, inputs.accept(options))
        finally:
            del inputs.joins_copies  # the model may be the program's own

    def load(self) -> Runner:
        settings = self.settings
        placement: Json = {"device": self.options.device, "dtype": self.options.dtype}
        if self.is_checkpoint:
            unversioned = settings.loading.model_copy(update={"revision": None})
            runner = runner_of(load_with(self._checkpoint, unversioned, **placement))
        else:
            runner = runner_of(self.model or load_with(settings.model, settings.loading, **placement))
        if runner.backend.info.own_policy:
            raise InputError(
                f"{settings.model} is an export, whose policy is settled. Evaluate the model that it was "
                "made from, or check it with haltwise audit"
            )
        if runner.loops < 2:
            raise InputError(
                f"{settings.model} has a depth of 1, so no earlier exit; see --loops and --exits"
            )
        if settings.mean_depth is not None and settings.mean_depth > runner.loops:
            raise InputError(
                f"--mean-depth must be from 1 to the full depth, {runner.loops}, not {settings.mean_depth:g}"
            )
        if (first := runner.backend.info.work(1)) >= UNEVEN:
            log.warning(
                f"a depth counts exits, which are unevenly spaced here: the first already takes "
                f"{first / runner.loops:.0%} of the layers, so judge savings by the measured time"
            )
        return runner

    def check(self) -> None:
        known = self._about_the_rows()
        if self.is_checkpoint and self.options.slurm is None:
            known["dtype"] = dtype_name(choose_dtype(self.options.dtype, choose_device(self.options.device)))
        claim(self.folder.path, self.owner, lambda stored: self._changes(stored, known))
        if self.settings.mean_depth is None:
            rows = self.dataset("validation")
            distinct = len(rows) if rows.groups is None else len(np.unique(rows.groups))
            warn_if_too_few(distinct, self.unit, self.settings.max_drop, self.settings.confidence)
        if self.is_checkpoint:
            self._checkpoint  # noqa: B018  # a mistyped name leaves no folder behind

    def check_folder(self) -> None:
        """Make every check, with those that need the model."""
        self.check()
        self.runner  # noqa: B018  # a model that cannot be loaded leaves no folder behind
        self.check_reference()
        claim(self.folder.path, self.owner, self.changes)

    def manifest(self) -> Json:
        rows = self._about_the_rows()
        runner = self.runner
        manifest = rows | {"dtype": dtype_name(runner.dtype), "model": runner.fingerprint}
        if runner.backend.info.is_users_code:
            manifest |= {"model": f"{runner.fingerprint}, {runner.loops} loops", "outputs": self._probe()}
        found = runner.backend.info.fingerprints()
        return manifest | {"weights": found.weights, "tokenizer": found.tokenizer}

    def changes(self, stored: Json) -> Iterator[str]:
        return self._changes(stored, self.manifest())

    def read_column(self, column: str) -> Iterable[Dataset]:
        inputs = self.runner.inputs
        path = Path(self.settings.task)
        if not path.is_file() or path.suffix == ".npz":
            return super().read_column(column)
        options = self.settings.reading.model_copy(update={"answer_column": column})
        if self.unit == "question":  # whose formatting follows from the split
            return question_splits(str(path), QuestionInputs.accept(options)).values()
        return [inputs.read(path, inputs.accept(options))]

    def certify(self, records: Records) -> Policy:
        """With what a later command needs to load the same model."""
        policy = super().certify(records)
        if self.model or not policy.certificate:
            return policy
        return replace(policy, certificate=replace(policy.certificate, loaded_as=self._loaded_as()))

    def described(self, analysis: Analysis, records: Records) -> Analysis:
        test = records[1]
        metric = (
            METRICS.get(test.origin.normalisation or "", "accuracy") if analysis.labelled else "agreement"
        )
        model = LoadedModel(
            name=self.settings.model_name,
            **self._loaded_as(),
            fingerprint=test.origin.model,
            dtype=dtype_name(self.runner.dtype),
        )
        return replace(
            analysis,
            model=model,
            task=self.dataset("test").source["task"],
            shots=self.shots,
            settings=without_paths(self.settings.model_dump(mode="json")),
            metric=f"{metric} by position" if analysis.by_position else metric,
            **_harness_metrics(test, analysis.labelled),
            max_drop=self.settings.max_drop,
            table=_operating_points(analysis),
            lead_over_gate=lead_over_gate(
                *held_out_losses(*with_labels(records), bool(analysis.by_position))
            ),
        )

    def time(self, policy: Policy, kept: Timing | None) -> Timing:
        """A timing is kept until the policy, the hardware, the batch size or the baseline changes."""
        options = self.options
        policy = _worth_timing(policy, read_result(self.folder.analysis, Analysis))
        baseline = getattr(options.baseline, "__name__", "the baseline") if options.baseline else None
        asked: Json = {"policy": str(policy), "batch_size": options.batch_size, "baseline_name": baseline}
        if kept and kept == replace(kept, **asked, hardware=describe(self.runner.device)):
            return replace(kept, certified=is_certified(policy))
        log.info(f"timing {policy}")
        fewest = FEWEST_TIMED_QUESTIONS if self.unit == "question" else FEWEST_TIMED_ROWS
        return replace(self.measure(policy, {}, fewest=fewest), **asked)

    @cached_property
    def _checkpoint(self) -> Path:
        return locate_language_model(self.settings.model, self.settings.revision)

    @cached_property
    def _joins_copies(self) -> bool:
        """A folder keeps to the split that it began with."""
        stored = stored_manifest(self.folder.path, self.owner)
        return stored is None or bool(stored.get("joins_copies"))

    def _about_the_rows(self) -> Json:
        source = self.dataset("test").source
        return {
            "prompt": source.get("prompt"),
            "normalisation": source.get("normalisation"),
            "questions": digest([data.fingerprint() for data in self.splits.values()]),
            "joins_copies": self._joins_copies,
            "signals": sorted({readout.name for readout in self.options.readouts}),
        }

    def _changes(self, stored: Json, known: Json) -> Iterator[str]:
        for key, phrase in _CHANGES.items():
            if key not in stored:
                manifest = self.folder.path / self.owner.manifest
                raise InputError(f"{manifest}: {key} is missing; restore that file, or delete its folder")
            if key in known and stored[key] != known[key]:
                yield phrase.format(unit=self.unit)
        for key in ("weights", "tokenizer"):
            if stored.get(key) and known.get(key, stored[key]) != stored[key]:
                yield f"another model (its {key})"
        if "outputs" in known and not _alike(stored.get("outputs", []), known["outputs"], known["dtype"]):
            yield "a model that gave other outputs (its code has changed, or it is not deterministic)"

    @torch.inference_mode()
    def _probe(self) -> list[float]:
        """Some of the logits that the first test row has after two loops."""
        ((_, inputs),) = self.runner.inputs.batches(self.dataset("test").take(np.arange(1)))
        loops = unroll(self.runner.backend.module, inputs, ("logits",))
        _, seen = next(loops), next(loops)
        check_has_logits(seen)
        logits = seen["logits"][seen["mask"].bool()] if "mask" in seen else seen["logits"]
        return logits.float().flatten()[:PROBED_LOGITS].nan_to_num(0, 0, 0).tolist()

    def _loaded_as(self) -> Json:
        """How to load just this model again. A hub name's revision becomes the commit that it means now."""
        source = self.settings.model
        downloaded = not (self.model or is_reference(source) or Path(source).expanduser().exists())
        revision = locate_config(source, self.settings.revision).parent.name if downloaded else None
        options = self.settings.loading.model_dump(mode="json")
        return {"source": without_paths(source), **options, "revision": revision}


def _worth_timing(policy: Policy, analysis: Analysis) -> Policy:
    """The policy or, if that is full depth, the cheapest uncertified point that saves anything."""
    cheapest = min(filter(None, (analysis.table or {}).values()), key=lambda point: point.validation_cost)
    if policy != Policy.fixed(analysis.loops) or cheapest.validation_cost >= analysis.loops:
        return policy
    return operating_policy(analysis.frontiers[cheapest.readout], analysis.loops)


def _alike(stored: Any, outputs: list[float], dtype: str) -> bool:
    """Equal but for the rounding that another device or number of threads brings."""
    tolerance = (1e-2 if dtype == "float32" else 1e-1) * max(map(abs, outputs), default=0)
    return len(stored) == len(outputs) and bool(np.allclose(stored, outputs, rtol=0, atol=tolerance))


def _harness_metrics(test: Trajectories, labelled: bool) -> Json:
    """For questions, acc and acc_norm at full depth, whichever of the two the readouts saw."""
    columns = columns_of(test)
    if not labelled or "choice_sums" not in columns:
        return dict.fromkeys(METRICS.values())
    sums = columns["choice_sums"][:, -1]
    lengths = columns["choice_lengths"]
    scores = {"acc": sums, "acc_norm": sums / lengths.clip(min=1).astype(np.float32)}
    return {name: float((each.argmax(-1) == test.labels).mean()) for name, each in scores.items()}


def _operating_points(analysis: Analysis) -> dict[str, OperatingPoint | None]:
    table: dict[str, OperatingPoint | None] = {}
    for role, name in {"gate": "gate", "best": analysis.best_readout, "fixed": "fixed"}.items():
        table[role] = None
        if frontier := analysis.frontiers.get(name or ""):
            point = frontier.operating_point
            at = {
                "threshold": point.threshold,
                "max_depth": point.max_depth,
                "validation_cost": point.validation.cost,
            }
            measures = {"accuracy": point.test.accuracy, "depth": point.test.depth, "cost": point.test.cost}
            table[role] = convert(frontier, OperatingPoint, **at, **measures)
    return table
