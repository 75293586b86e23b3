"""The job that evaluates a model which exists already: a run without training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from haltwise.analysis.calibrate import warn_if_too_few
from haltwise.analysis.compare import lead_over_gate, operating_policy
from haltwise.analysis.scores import scored
from haltwise.core.policy import Policy
from haltwise.core.protocols import check_has_logits
from haltwise.core.trajectories import Trajectories, columns_of
from haltwise.experiments.analyse import analyse_records, diagnose_records, is_labelled, with_labels
from haltwise.experiments.folder import EVALUATION, RunFolder, check_file, check_summary
from haltwise.experiments.pipeline import Job, RunOptions, unfinished_recordings
from haltwise.experiments.plan import METRICS, AnalysisSettings, EvaluationSettings
from haltwise.experiments.summary import (
    Analysis,
    EvaluationAnalysis,
    EvaluationSummary,
    EvaluationTiming,
    LoadedModel,
    OperatingPoint,
    PolicyOnTest,
    read_result,
    write_result,
)
from haltwise.inference.engine import unroll
from haltwise.inference.inputs.questions import QuestionInputs, Questions, question_splits
from haltwise.inference.loading import LANGUAGE_MODEL, Request, find_loader, load_with, locate_language_model
from haltwise.inference.model import Model, runner_of
from haltwise.inference.runner import Runner
from haltwise.models.hub import locate_config
from haltwise.tasks.base import Dataset
from haltwise.utils.config import check_apply, given
from haltwise.utils.devices import choose_device, choose_dtype, describe, dtype_name
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, log
from haltwise.utils.imports import is_reference
from haltwise.utils.result import convert
from haltwise.utils.storage import Json, digest, write_json

REPEATS = 3
PASSES = 3 + 2 * REPEATS  # over the timed rows: two warm-ups, one to time the loops, and both sides in turn
TIMING_FRACTION = 0.1  # of the recording's work, for a model that is too expensive to time on more
FEWEST_TIMED_QUESTIONS = 4
UNEVEN = 1.5  # a first loop of this many mean ones makes depths flatter a policy
PROBED_LOGITS = 32

RESULTS = ("*.safetensors", "*.parts/*.safetensors", "policy.json", "summary.json", "report.html", "run.json")
# What decides a record, in the order in which a change is reported.
_CHANGES = {
    "prompt": "other prompts (shots, template, classes or columns)",
    "normalisation": "another --normalisation",
    "questions": "other {unit}s (the data, --limit, --seed or the split has changed)",
    "model": "another model (its weights, --revision, --exits, --loops or --state-seed)",
    "dtype": "another --dtype",
    "signals": "other --signal options",
}


class EvaluationJob(Job):
    """A model on a task. `model` is a program's own object, in place of the one that `settings` name."""

    one_for_each_core, progress_name = False, "evaluating"
    split_names: Sequence[str] = ("validation", "test")

    def __init__(
        self, settings: EvaluationSettings, path: Path, options: RunOptions, model: Model | None = None
    ) -> None:
        self.settings, self.folder, self.options, self.model = (
            settings,
            RunFolder(path, EVALUATION),
            options,
            model,
        )
        if model is not None:
            check_apply(given(settings.loading), (), "to a model that is loaded already")

    @cached_property
    def is_checkpoint(self) -> bool:
        """Whether it is a language model, whose data is read and checked before its long download."""
        request = Request(self.settings.model, self.settings.loading)
        return self.model is None and find_loader(request) is LANGUAGE_MODEL

    @cached_property
    def splits(self) -> dict[str, Dataset]:
        task, options = self.settings.task, self.settings.reading
        if self.is_checkpoint:
            return question_splits(task, QuestionInputs.accept(options))
        return self.runner.inputs.splits(task, self.runner.inputs.accept(options))

    def dataset(self, split: str) -> Dataset:
        return self.splits[split]

    @cached_property
    def checkpoint(self) -> Path:
        return locate_language_model(self.settings.model, self.settings.revision)

    @cached_property
    def runner(self) -> Runner:
        settings = self.settings
        placement: Json = {"device": self.options.device, "dtype": self.options.dtype}
        if self.is_checkpoint:
            unversioned = settings.loading.model_copy(update={"revision": None})
            runner = runner_of(load_with(self.checkpoint, unversioned, **placement))
        else:
            runner = runner_of(self.model or load_with(settings.model, settings.loading, **placement))
        if runner.loops < 2:
            raise InputError(f"{settings.model} has one loop, so no earlier exit; see --loops and --exits")
        if settings.mean_depth is not None and settings.mean_depth > runner.loops:
            raise InputError(
                f"--mean-depth must be from 1 to the model's {runner.loops} loops, not "
                f"{settings.mean_depth:g}"
            )
        if (first := runner.backend.info.work(1)) >= UNEVEN:
            log.warning(
                f"a depth counts exits, which are unevenly spaced here: the first already takes "
                f"{first / runner.loops:.0%} of the layers, so judge savings by the measured time"
            )
        return runner

    def check(self) -> None:
        folder, known = self.folder, self._manifest()
        if self.is_checkpoint and self.options.slurm is None:
            known["dtype"] = dtype_name(choose_dtype(self.options.dtype, choose_device(self.options.device)))
        self._check_manifest(known)
        check_summary(folder.path, "evaluation")
        for split in self.split_names:
            check_file(folder.record(split), Trajectories.load)
        check_file(folder.policy, Policy.load)
        check_file(folder.timing, partial(read_result, kind=EvaluationTiming))
        if self.settings.mean_depth is None:
            rows = self.dataset("validation")
            distinct = len(rows) if rows.groups is None else len(np.unique(rows.groups))
            warn_if_too_few(distinct, self._unit, self.settings.max_drop, self.settings.confidence)
        if self.is_checkpoint:
            self.checkpoint  # noqa: B018  # a mistyped name leaves no folder behind
        self._checked = True

    def reserve(self) -> None:
        """An evaluation is always analysed again, since that is quick and its settings may have changed."""
        if self.folder.manifest.exists():
            self.folder.analysis.unlink(missing_ok=True)
        self.folder.error.unlink(missing_ok=True)

    def prepare(self, distributed: Distributed) -> None:
        write_json(self.folder.manifest, "run", self._checked_manifest())

    def analyse(self) -> None:
        log.info("comparing, diagnosing and calibrating")
        settings, records, data = self.settings, self.folder.records(), self.dataset("test")
        # The diagnosis refits gates; the table and the figure have none.
        rates = AnalysisSettings.parse(settings.model_dump(include={"max_drop", "confidence", "by_position"}))
        unfitted = rates.model_copy(update={"fit_gates": False})
        analysis, policy = analyse_records(records, unfitted, data=data, mean_depth=settings.mean_depth)
        assert policy
        validation, scored_test = (scored(each, bool(analysis.by_position)) for each in with_labels(records))
        test, labelled, dtype = records[1], is_labelled(records), dtype_name(self.runner.dtype)
        metric = METRICS.get(test.origin.normalisation or "", "accuracy") if labelled else "agreement"
        self._save_policy(policy, {"dtype": dtype} | ({} if self.model else {"loaded_as": self._loaded_as()}))
        task, unit = data.source["task"], self._unit
        results = convert(
            analysis,
            EvaluationAnalysis,
            name=f"{settings.model_name} on {task}",
            description="Each question exits once, for all of its choices." if unit == "question" else "",
            model=LoadedModel(
                name=settings.model_name, **self._loaded_as(), fingerprint=test.origin.model, dtype=dtype
            ),
            task=task,
            unit=unit,
            shots=self._shots,
            settings=settings.model_dump(mode="json"),
            labelled=labelled,
            metric=f"{metric} by position" if analysis.by_position else metric,
            accuracy=analysis.evidence.forced_exits.accuracy[-1] if labelled else None,
            **_harness_metrics(test, labelled),
            max_drop=settings.max_drop,
            table=_operating_points(analysis),
            lead_over_gate=lead_over_gate(validation, scored_test),
            diagnosis=diagnose_records(records, rates, policy),
        )
        write_result(self.folder.analysis, results)

    def time(self) -> None:
        """The timing is kept until the policy, the hardware, the batch size or the baseline changes."""
        file, options = self.folder.timing, self.options
        policy, _ = self._worth_timing(read_result(self.folder.analysis, EvaluationAnalysis))
        baseline = getattr(options.baseline, "__name__", "the baseline") if options.baseline else None
        asked = {"policy": str(policy), "batch_size": options.batch_size, "baseline_name": baseline}
        if file.exists():
            stored = vars(read_result(file, EvaluationTiming))
            if (asked | {"hardware": describe(self.runner.device)}).items() <= stored.items():
                return
        data = self._timed_rows()
        log.info("timing %s on a sample of %d", policy, len(data))
        (timing,) = self.runner.time(
            data, [policy], batch_size=options.batch_size, repeats=REPEATS, baseline=options.baseline
        )
        write_result(file, convert(timing, EvaluationTiming, **asked))

    def summary(self) -> EvaluationSummary:
        """All that the folder's stages found, once they are done."""
        results = read_result(self.folder.analysis, EvaluationAnalysis)
        timing = replace(
            read_result(self.folder.timing, EvaluationTiming), certified=self._worth_timing(results)[1]
        )
        return convert(results, EvaluationSummary, timing=timing, finding=_finding(results))

    def estimate(self) -> Json:
        """Make every check, and run a few batches to estimate the time that is left. Nothing is written."""
        dtype, recordings = self._checked_manifest()["dtype"], unfinished_recordings(self).values()
        remaining = sum(int((~each.done).sum()) for each in recordings)
        tokens = sum(int(each.batches.tokens[~each.done].sum()) for each in recordings)
        seconds = sum(each.estimate_seconds() for each in recordings)
        return {
            "model": self.settings.model,
            "task": self.dataset("test").source["task"],
            "unit": self._unit,
            "loops": self.runner.loops,
            "shots": self._shots,
            **{f"{split}_rows": len(data) for split, data in self.splits.items()},
            "remaining_rows": remaining,
            "tokens": tokens,
            "seconds": seconds * (1 + PASSES * len(self._timed_rows()) / max(remaining, 1)),
            "hardware": f"{describe(self.runner.device)}, {dtype}",
        }

    def spec(self) -> Json | None:
        return None if self.model else {"evaluate": self.settings.model_dump(mode="json")}

    def unload(self) -> None:
        for name in ("runner", "splits"):
            vars(self).pop(name, None)

    @property
    def _unit(self) -> str:
        return "question" if isinstance(self.dataset("test"), Questions) else "example"

    @property
    def _shots(self) -> int | None:
        return len(self.dataset("test").inputs[0].shots) if self._unit == "question" else None

    def _manifest(self) -> Json:
        """What decides the records, apart from the model."""
        source = self.dataset("test").source
        return {
            "prompt": source.get("prompt"),
            "normalisation": source.get("normalisation"),
            "questions": digest([data.fingerprint() for data in self.splits.values()]),
            "signals": sorted({readout.name for readout in self.options.readouts}),
        }

    def _checked_manifest(self) -> Json:
        if not hasattr(self, "_checked"):
            self.check()
        runner = self.runner
        manifest = self._manifest() | {"dtype": dtype_name(runner.dtype), "model": runner.fingerprint}
        if runner.backend.info.is_users_code:
            manifest |= {"model": f"{runner.fingerprint}, {runner.loops} loops", "outputs": self._probe()}
        self._check_manifest(manifest)
        return manifest

    def _check_manifest(self, known: Json) -> None:
        """Refuse a folder that holds results of anything else."""
        if (stored := self.folder.claimed_for(RESULTS, "an evaluation")) is None:
            return
        for key in _CHANGES:
            if key not in stored:
                raise InputError(
                    f"{self.folder.manifest}: {key} is missing; restore that file, or delete its folder"
                )
        changes = [text for key, text in _CHANGES.items() if key in known and stored[key] != known[key]]
        if "outputs" in known and not _alike(stored.get("outputs", []), known["outputs"], known["dtype"]):
            changes.append(
                "a model that gave other outputs (its code has changed, or it is not deterministic)"
            )
        if changes:
            change = changes[0].format(unit=self._unit)
            raise InputError(
                f"{self.folder.path} holds results for {change}. Use another --out, or delete the folder"
            )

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
        return {
            "source": self.settings.model,
            **self.settings.loading.model_dump(mode="json"),
            "revision": revision,
        }

    def _save_policy(self, policy: Policy, loading: Json) -> None:
        """With how its model was loaded, so that `predict` and `bench` can do the same."""
        calibration, file = policy.calibration or {}, self.folder.policy
        if file.exists():
            old = Policy.load(file)
            rates = {key: (old.calibration or {}).get(key) for key in ("max_drop", "confidence")}
            if old != policy or not rates.items() <= calibration.items():
                promise = " and ".join(f"--{key.replace('_', '-')} {rate}" for key, rate in rates.items())
                log.warning(f"{file} held {old}, for {promise}; it is replaced, and the records are kept")
        replace(policy, calibration=calibration | loading).save(file)

    def _worth_timing(self, results: EvaluationAnalysis) -> tuple[Policy, bool]:
        """The policy or, if that is full depth, the cheapest other point; and whether it is certified."""
        policy = Policy.load(self.folder.policy)
        cheapest = min(filter(None, results.table.values()), key=lambda point: point.validation_cost)
        if policy != Policy.fixed(results.loops) or cheapest.validation_cost >= results.loops:
            return policy, results.policy.calibration.mean_depth_budget is None
        return operating_policy(results.frontiers[cheapest.readout], results.loops), False

    def _timed_rows(self) -> Dataset:
        affordable = round(TIMING_FRACTION * sum(map(len, self.splits.values())) / PASSES)
        fewest = FEWEST_TIMED_QUESTIONS if self._unit == "question" else self.runner.inputs.timed_rows
        return self.dataset("test").sample(fewest and max(affordable, fewest), self.settings.seed)


def _alike(stored: Any, outputs: list[float], dtype: str) -> bool:
    """Equal but for the rounding that another device or number of threads brings."""
    tolerance = (1e-2 if dtype == "float32" else 1e-1) * max(map(abs, outputs), default=0)
    return len(stored) == len(outputs) and bool(np.allclose(stored, outputs, rtol=0, atol=tolerance))


def _harness_metrics(test: Trajectories, labelled: bool) -> Json:
    """For questions, acc and acc_norm at full depth, whichever of the two the readouts saw."""
    columns = columns_of(test)
    if not labelled or "choice_sums" not in columns:
        return dict.fromkeys(METRICS.values())
    sums, lengths = columns["choice_sums"][:, -1], columns["choice_lengths"]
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


def _finding(run: EvaluationAnalysis) -> str:
    """An evaluation in plain sentences, of which the first can stand alone."""

    def reaches(point: OperatingPoint | PolicyOnTest) -> str:
        return (
            f"reaches {point.accuracy:.1%}{'' if run.labelled else ' agreement'} in {point.depth:.2f} loops"
        )

    budget, name = run.policy.calibration.mean_depth_budget, run.model.name
    saves = f"{name} can stop after {run.policy.test.depth:.2f} of its {run.loops} loops on average"
    if budget is not None:
        headline, policy = saves, f" The policy for a mean depth of {budget:g} {reaches(run.policy.test)}."
    elif run.policy.test.depth < run.loops:
        headline, policy = saves, f" The certified policy {reaches(run.policy.test)}."
    else:
        headline, policy = f"no early exit is certified for {name}", ""
    metric = "" if run.metric == "accuracy" else f" ({run.metric})"
    if run.labelled:
        full = f"It scores {run.accuracy:.1%}{metric} with all {run.loops} loops."
    else:
        full = f"The task has no labels, so early exits are compared with the answers of loop {run.loops}."
    gate, best = run.table["gate"], run.table["best"]
    points = [f"its gate {reaches(gate)}"] if gate else []
    points += [f"the best exit rule, {best.readout}, {reaches(best)}"] if best else []
    uncertified = f" Without a guarantee, {' and '.join(points)}." if points else ""
    return f"On {run.task}, {headline}. {full}{policy}{uncertified}"
