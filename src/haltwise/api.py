"""`evaluate`, `finetune`, `study` and `report`: a whole pipeline in one call, ending with a page."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from haltwise.core.labels import check_class_names
from haltwise.core.policy import Policy
from haltwise.core.protocols import LoopedModel
from haltwise.core.readouts import Readout, check_readouts
from haltwise.core.trajectories import Trajectories, load_for_analysis
from haltwise.experiments.evaluation import EvaluationJob
from haltwise.experiments.folder import RUN, RunFolder, check_summary
from haltwise.experiments.launch import run_alone, run_study, train_alone, training_job
from haltwise.experiments.pipeline import RunOptions
from haltwise.experiments.plan import (
    AnalysisSettings,
    EvaluationSettings,
    Run,
    list_evaluations,
    plan_runs,
    with_stored_settings,
)
from haltwise.experiments.recipe import Overrides, Recipe, finetuning_recipe, read_recipe
from haltwise.experiments.summarise import summarise, summarise_records
from haltwise.experiments.summary import (
    EvaluationStudy,
    EvaluationSummary,
    FinishedEvaluation,
    StudySummary,
    Summary,
    UnfinishedRun,
    read_summary,
    write_result,
)
from haltwise.experiments.training import TrainingJob, estimate_training
from haltwise.inference.export.runner import Export
from haltwise.inference.loading import LANGUAGE_MODEL, Request, find_loader
from haltwise.inference.model import Model
from haltwise.inference.options import LoadOptions
from haltwise.inference.runner import Baseline
from haltwise.paper import claims, ouro
from haltwise.paper.annotate import annotate
from haltwise.reporting.page import page_of, write_page
from haltwise.tasks.tables.frames import as_file
from haltwise.utils.config import flag
from haltwise.utils.errors import InputError, error_context, import_extra, log, unknown
from haltwise.utils.result import convert
from haltwise.utils.storage import UTF8, Json, PathLike, check_out, locked

Record = Trajectories | PathLike
Pair = tuple[Record, Record]

_undrawn = ContextVar[list[Path] | None]("undrawn", default=None)


def evaluate(
    model: PathLike | LoopedModel | Model,
    task: Any,
    *,
    out: PathLike | None = None,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    mean_depth: float | None = None,
    by_position: bool | None = None,
    readouts: Sequence[Readout] = (),
    baseline: Baseline | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    slurm: bool | Mapping[str, Any] = False,
    device: str = "auto",
    dtype: str = "auto",
    **options: Any,
) -> EvaluationSummary:
    """Record, compare, diagnose, calibrate, time and report on a model. The same call again resumes.

    `model` is what `haltwise.load` takes or returns, or a `LoopedModel`. `task` is a benchmark's name, a
    file, a DataFrame or a `datasets.Dataset`.

    `out` gets the records, `policy.json`, `summary.json` and `report.html`; it is runs/MODEL-TASK by
    default. With `mean_depth`, the policy is the most accurate one within that budget, and is not certified.
    `baseline(inputs)` is your own code, which is timed beside the policy. `workers` processes share the
    recording, on Slurm if `slurm` is true or holds its options. The other `options` are the command's flags
    that say how a model is loaded and a task is read, such as `loops`, `limit` and `text_column`.
    `by_position` is as in `compare`.
    """
    rates = {
        "max_drop": max_drop,
        "confidence": confidence,
        "mean_depth": mean_depth,
        "by_position": by_position,
    }
    running = _options(
        workers, slurm, device, dtype, batch_size=batch_size, readouts=readouts, baseline=baseline
    )
    with as_file(task, "data", out) as file:
        job = evaluation_job(model, file, out, rates | options, running)
        # The user's own model may need a GPU that only a cluster's job has.
        if running.slurm is None or job.is_checkpoint:
            job.check()
        with locked(job.folder.path):
            run_alone(job)
            return _finish_evaluation(job, job.settings.model_name)


def study(
    recipe: PathLike,
    *,
    out: PathLike | None = None,
    overrides: Overrides = (),
    workers: int | None = None,
    slurm: bool | Mapping[str, Any] = False,
    device: str = "auto",
    dtype: str = "auto",
) -> StudySummary | EvaluationStudy:
    """Run every point of a recipe's grid, and report on them together. The same call again resumes.

    `recipe` is a TOML file or a built-in name, such as "quick". `out` is runs/RECIPE by default. `overrides`
    change settings, as in {"train.steps": 1000}, or sweep them: {"grid.seed": [0, 1, 2]}. `workers` runs go
    at a time, on Slurm if `slurm` is true or holds its options. A run that fails stops no other; the
    summary's `runs` have each one's `status` and `error`.
    """
    read, options = read_recipe(str(recipe), overrides), _options(workers, slurm, device, dtype)
    folder, runs = study_folder(read, out), plan_runs(read)
    summary: StudySummary | EvaluationStudy
    if read.evaluates:
        evaluations = [EvaluationJob(run.settings, folder / run.name, options) for run in runs]
        with locked(folder):
            check_summary(folder, "evaluation study")
            run_study(evaluations, folder, options)
            summary = _evaluation_study(read, runs, evaluations)
            return _publish(ouro.with_claim(summary) if read.paper else summary, folder)
    return _train_all(read, runs, folder, options)


def finetune(
    model: PathLike,
    task: Any,
    *,
    test: Any = None,
    out: PathLike | None = None,
    heads_only: bool = False,
    new_head: bool = False,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    overrides: Overrides = (),
    workers: int | None = None,
    slurm: bool | Mapping[str, Any] = False,
    device: str = "auto",
    dtype: str = "auto",
    **options: Any,
) -> StudySummary | None:
    """Fine-tune an encoder so that it can exit early, then certify, time and report. The same call resumes.

    `model` is a hub name or a folder: ALBERT, BERT, RoBERTa or DistilBERT. `task` is a table of texts and
    labels: a file, a DataFrame or a `datasets.Dataset`, as is `test`. Without labels, a model that is a
    classifier already is distilled into its earlier exits. With `heads_only` its own weights are left as they
    are. Its own head is replaced only with `new_head`.

    `out` is runs/MODEL-TASK by default, and `load` opens
    it. `overrides` change or sweep settings, as in `study`; a grid's runs each get a folder in `out`.
    The other `options` are `text_column`, `pair_column`, `answer_column`, `classes`, `encoding` and
    `revision`.

    With `heads_only`, `model` may also be a Llama-style language model, and `task` a text file or a folder of
    them. Each exit then gets a lens: a small map in front of the shared head, distilled from the last layer.

    Under torchrun, the main process returns the summary, and the others None.
    """
    options |= {"new_head": new_head}
    with as_file(task, "data", out) as task, as_file(test, "test", out) as test:
        read = finetuning(model, task, test, heads_only, max_drop, confidence, overrides, options)
        return _finetune(read, study_folder(read, out), _options(workers, slurm, device, dtype))


def _finetune(read: Recipe, folder: Path, running: RunOptions) -> StudySummary | None:
    runs = plan_runs(read)
    if len(runs) > 1:
        return _train_all(read, runs, folder, running)
    if others := min(folder.glob(f"*/{RUN}"), default=None):
        raise InputError(f"{folder} holds a grid of runs, such as {others.parent}; use another --out")
    check_summary(folder, "study")
    runs, (job,) = _training_jobs(read, runs, [folder], replace(running, workers=None))
    if running.slurm is None and not train_alone(job):
        return None
    with locked(folder):
        if running.slurm is None:
            job.analyse()
            job.time()
        else:
            run_alone(job)
        return _summarise_and_publish(read, runs, [job], folder)


def finetuning(
    model: PathLike,
    task: PathLike,
    test: PathLike | None,
    heads_only: bool,
    max_drop: float,
    confidence: float,
    overrides: Overrides,
    options: Json,
) -> Recipe:
    """The recipe that `finetune`'s arguments stand for."""
    if not isinstance(model, str | Path):
        raise InputError(f"the model must be a name or a path, not a {type(model).__name__}")
    options = {key: value for key, value in options.items() if value is not None}
    if len(classes := options.pop("classes", ())):
        options["classes"] = check_class_names(classes)
    source = {"source": str(model), "revision": options.pop("revision", None)}
    head = {"new_head": True} if options.pop("new_head", False) else {}
    parts = {
        "model": {"name": "encoder", "frozen": heads_only, **source, **head},
        "task": {"name": "classification", "path": str(task), "test": test and str(test), **options},
    }
    if find_loader(Request(model, LoadOptions(revision=source["revision"]))) is LANGUAGE_MODEL:
        if not heads_only:
            raise InputError(
                f"{model} is a language model, not an encoder. Add --heads-only to train its exits on a text "
                f"file"
            )
        encoding = {"encoding": options.pop("encoding", UTF8)}
        if unused := [*options, *head, *(["test"] if test else [])]:
            raise InputError(
                f"{flag(unused[0])} does not apply to a language model, which trains on plain text"
            )
        parts = {
            "model": {"name": "decoder", **source},
            "task": {"name": "text", "path": str(task), **encoding},
        }
    content = {
        "description": f"{model} fine-tuned on {Path(task).name}.",
        **parts,
        "analysis": AnalysisSettings.parse({"max_drop": max_drop, "confidence": confidence}).model_dump(
            exclude_unset=True
        ),
    }
    return finetuning_recipe(f"{Path(model).resolve().name}-{Path(task).stem}", content, overrides)


def report(
    source: PathLike | Pair | Mapping[str, Pair],
    *,
    out: PathLike | None = None,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    by_position: bool | None = None,
) -> Summary:
    """Write the page that a study gets, for any records; or write a folder's page again from its summary.

    `source` is a (validation, test) pair, a dict of such pairs by the models' names, or a folder. A record
    may be given as its file. `out` gets `report.html`, `summary.json`, and each model's `NAME/policy.json`.
    `by_position` is as in `compare`.
    """
    settings = AnalysisSettings.parse(
        {"max_drop": max_drop, "confidence": confidence, "by_position": by_position}
    )
    if isinstance(source, str | Path):
        if Path(source).is_file():
            raise InputError(f"{source}: give the validation record and the test record, or a study's folder")
        if out is not None or settings != AnalysisSettings():
            raise InputError(
                f"{source}: a folder's report is made in place from its summary, and takes no options"
            )
        write_report(Path(source))
        return read_summary(Path(source))
    models: Json = dict(source) if isinstance(source, Mapping) else {"model": source}
    if not models or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in models.values()):
        raise InputError('give each model\'s records as a pair, as in {"mine": (validation, test)}')
    if out is None:
        raise InputError("say where the report goes, with out= or --out")
    check_out(folder := Path(out), folder=True)
    check_summary(folder, "records")
    records: dict[str, Any] = {
        str(name): tuple(load_for_analysis(each) if isinstance(each, str | Path) else each for each in pair)
        for name, pair in models.items()
    }
    summary = summarise_records(records, folder, settings)
    with locked(folder):
        return _publish(summary, folder)


def export(
    run: PathLike, *, out: PathLike, policy: Policy | PathLike | None = None, int8: bool = False
) -> Export:
    """Write a fine-tuned encoder and its policy as one ONNX graph that exits early by itself.

    `run` is a fine-tuning's folder, whose own policy is the default; or any classifier, with a `policy`.
    `out` gets `model.onnx`, `tokenizer.json`, the certificate and a README. `int8` quantises the weights, and
    then certifies a new threshold against the float model, on the run's validation rows.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    from haltwise.experiments.export import export

    return export(
        str(run),
        Path(out),
        Policy.load(policy) if isinstance(policy, str | os.PathLike) else policy,
        int8=int8,
    )


def train_run(
    recipe: str, *, out: Path | None, overrides: Overrides, run: str | None, device: str, dtype: str
) -> tuple[str, RunFolder] | None:
    """Train and record one of a recipe's runs. Returns its name and folder, in the main process."""
    read = read_recipe(recipe, overrides)
    if read.evaluates:
        raise InputError(f"{recipe} evaluates models and trains none; run it with haltwise study")
    runs = {planned.name: planned for planned in plan_runs(read)}
    if (name := run or next(iter(runs))) not in runs:
        raise unknown("run", name, runs)
    if run is None and len(runs) > 1:
        log.info("%s has %d runs; training the first, %s. --run picks another", recipe, len(runs), name)
    check_out(folder := out or Path("runs", read.name, name), folder=True)
    _, (job,) = _training_jobs(read, [runs[name]], [folder], RunOptions(device=device, dtype=dtype))
    return (name, job.folder) if train_alone(job) else None


def plan_study(read: Recipe, *, out: Path | None, device: str, dtype: str) -> Json:
    """A study's runs, with an estimate of what their training costs. Nothing is written."""
    folder, runs = study_folder(read, out), plan_runs(read)
    if read.evaluates:
        return list_evaluations(runs)
    options = RunOptions(device=device, dtype=dtype)
    return estimate_training(_training_jobs(read, runs, [folder / run.name for run in runs], options)[1])


def evaluation_job(
    model: Any, task: PathLike, out: PathLike | None, settings: Json, options: RunOptions
) -> EvaluationJob:
    loaded = None if isinstance(model, str | Path) else model if isinstance(model, Model) else Model(model)
    name = str(model) if loaded is None else type(loaded.module).__name__
    parsed = EvaluationSettings.parse(settings | {"model": name, "task": str(task)})
    check_out(folder := Path(out or Path("runs", f"{parsed.model_name}-{Path(task).stem}")), folder=True)
    return EvaluationJob(parsed, folder, options, loaded)


def study_folder(recipe: Recipe, out: PathLike | None) -> Path:
    check_out(folder := Path(out or Path("runs", recipe.name)), folder=True)
    return folder


def write_report(folder: Path) -> None:
    """Write `report.html` and `figures/` from the folder's `summary.json` alone."""
    summary = read_summary(folder, escaped=True)
    annotate(page := page_of(summary), summary)
    write_page(page, folder)


def _options(
    workers: int | None, slurm: bool | Mapping[str, Any], device: str, dtype: str, **more: Any
) -> RunOptions:
    check_readouts(more.get("readouts", ()))
    on_slurm = slurm if isinstance(slurm, Mapping) else {} if slurm else None
    return RunOptions(
        workers=workers, slurm=on_slurm, device=str(device), dtype=str(dtype).removeprefix("torch."), **more
    )


def _training_jobs(
    recipe: Recipe, runs: Sequence[Run], folders: Sequence[Path], options: RunOptions
) -> tuple[list[Run], list[TrainingJob]]:
    kept = with_stored_settings(runs, folders, recipe)
    jobs = [
        training_job(run.settings, folder, options, run.recipe)
        for run, folder in zip(kept, folders, strict=True)
    ]
    with error_context(recipe.source):
        for job in jobs:
            job.check()
        for said in dict.fromkeys(filter(None, (job.describe_data() for job in jobs))):
            log.info(said)
    return kept, jobs


def _train_all(recipe: Recipe, runs: Sequence[Run], folder: Path, options: RunOptions) -> StudySummary:
    if (folder / RUN).exists() and (folder / "summary.json").exists():
        raise InputError(f"{folder} holds a single run and its report; use another --out")
    runs, jobs = _training_jobs(recipe, runs, [folder / run.name for run in runs], options)
    with locked(folder):
        check_summary(folder, "study")
        run_study(jobs, folder, options)
        return _summarise_and_publish(recipe, runs, jobs, folder)


def _summarise_and_publish(
    recipe: Recipe, runs: Sequence[Run], jobs: Sequence[TrainingJob], folder: Path
) -> StudySummary:
    folders = {run.name: job.folder for run, job in zip(runs, jobs, strict=True)}
    summary = summarise(folders, recipe, runs, claims.judge if recipe.paper else None)
    has_ordinary = not all(job.settings.objective.has_early_losses for job in jobs)
    return _publish(replace(summary, caution=jobs[0].caution(has_ordinary) or None), folder)


def _finish_evaluation(job: EvaluationJob, name_in_paper: str) -> EvaluationSummary:
    summary = job.summary()
    return _publish(
        replace(summary, paper=ouro.published(name_in_paper, summary.task, job.settings)), job.folder.path
    )


def _evaluation_study(recipe: Recipe, runs: Sequence[Run], jobs: Sequence[EvaluationJob]) -> EvaluationStudy:
    entries: list[UnfinishedRun | FinishedEvaluation] = []
    for run, job in zip(runs, jobs, strict=True):
        if not job.folder.error.exists():
            with job.folder.failure_noted():
                entries.append(
                    convert(_finish_evaluation(job, run.experiment), FinishedEvaluation, name=run.name)
                )
        if cause := job.folder.cause_of_failure():
            entries.append(UnfinishedRun(name=run.name, status="failed", error=cause))
    finished = sum(entry.status == "finished" for entry in entries)
    finding = (
        f"{finished} of {len(runs)} evaluations finished."
        if finished
        else "No evaluation has finished, so nothing was measured."
    )
    return EvaluationStudy(
        name=recipe.name, description=recipe.description, finding=finding, runs=tuple(entries)
    )


@contextmanager
def drawing_last() -> Iterator[None]:
    """Put off the reports that are made inside, so that a command can print its results first."""
    token = _undrawn.set(folders := list[Path]())
    try:
        yield
    finally:
        _undrawn.reset(token)
    for folder in folders:
        write_report(folder)


def _publish(summary: Any, folder: Path) -> Any:
    write_result(folder / "summary.json", summary)
    if (later := _undrawn.get()) is None:
        write_report(folder)
    else:
        later.append(folder)
    return summary
