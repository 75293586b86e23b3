"""The commands that run the pipeline: study, train, finetune, evaluate, export and report."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haltwise.cli import options as flags
from haltwise.cli.output import complain, print_json, show, show_next
from haltwise.experiments.recipe import parse_override, read_recipe
from haltwise.reporting.pieces import Table
from haltwise.utils.errors import InputError

if TYPE_CHECKING:
    from haltwise.experiments.summary import EvaluationStudy, StudySummary, Summary


def study(
    recipe: str,
    /,
    *,
    out: Path | None = None,
    overrides: flags.Overrides = (),
    dry_run: bool = False,
    workers: int | None = None,
    slurm: flags.Slurm = False,
    sbatch: flags.Sbatch = (),
    imports: flags.Imports = (),
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    verbose: flags.Verbose = False,
    json: flags.Json = False,
) -> int:
    """Train a recipe's models, certify their early exits, and write a report. Run it again to resume.

    For example: haltwise study quick --set "grid.seed=[0,1,2]"

    Args:
        recipe: A TOML file or a built-in name, such as quick or paper-ouro.
        out: The study's folder; runs/RECIPE by default.
        dry_run: List the runs and estimate their cost.
        workers: Runs at a time; by default one for each GPU or, when training on a CPU, each core.
    """
    read, on_slurm = read_recipe(recipe, overrides), _slurm(slurm, sbatch)  # a bad recipe is refused at once
    flags.import_code((), imports)
    from haltwise import api

    common: dict[str, Any] = {"out": out, "device": device, "dtype": dtype}
    if dry_run:
        plan = api.plan_study(read, **common)
        print_json(plan) if json else show(*(_evaluations(plan) if read.evaluates else _training(plan)))
        return 0
    with api.drawing_last():
        summary = api.study(recipe, overrides=overrides, workers=workers, slurm=on_slurm, **common)
        folder = api.study_folder(read, out)
        run = folder / next((each.name for each in summary.runs if not each.error), "RUN")
        _print_summary(summary, json, verbose, folder, "compare", *_records(run))
        return _report_failures(summary, folder)


def finetune(
    model: str,
    /,
    *,
    task: Path,
    test: Path | None = None,
    out: Path | None = None,
    heads_only: bool = False,
    new_head: bool = False,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    text_column: str | None = None,
    pair_column: str | None = None,
    answer_column: str | None = None,
    classes: tuple[str, ...] = (),
    encoding: flags.Encoding = "UTF-8",
    revision: str | None = None,
    overrides: flags.Overrides = (),
    dry_run: bool = False,
    workers: int | None = None,
    slurm: flags.Slurm = False,
    sbatch: flags.Sbatch = (),
    imports: flags.Imports = (),
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    verbose: flags.Verbose = False,
    json: flags.Json = False,
) -> int:
    """Fine-tune a model so that it can exit early, and certify its exits. Run it again to resume.

    For example: haltwise finetune albert/albert-base-v2 --task train.csv --out runs/tickets

    Args:
        model: A hub name or a folder: ALBERT, BERT, RoBERTa or DistilBERT, bare or already a classifier. With
            --heads-only, also a Llama-style language model.
        task: A table of texts and labels. Without labels, a classifier is distilled into its earlier exits.
            For a language model, a text file or a folder of them.
        test: A table of test rows. Without it, a tenth of the task's rows are held out.
        out: The run's folder; runs/MODEL-TASK by default.
        heads_only: Train only the heads, and leave the model's own weights as they are.
        new_head: Replace the checkpoint's own head with one for these classes.
        max_drop: The accuracy that may be lost against full depth, as a fraction.
        confidence: How sure the certificate must be.
        text_column: The column of the texts, where its name is not a usual one.
        pair_column: The column of each pair's second text.
        answer_column: The column of the labels.
        classes: The class that each of the labels' numbers means, in ascending order.
        revision: The branch, tag or commit of a hub name.
        dry_run: Check everything, and estimate the time from a few steps.
        workers: A grid's runs at a time; by default one for each GPU or CPU core.
    """
    on_slurm = _slurm(slurm, sbatch)
    flags.import_code((), imports)
    from haltwise import api

    options: dict[str, Any] = {"classes": classes, "encoding": encoding, "revision": revision}
    options |= {"text_column": text_column, "pair_column": pair_column, "answer_column": answer_column}
    options |= {"new_head": new_head}
    with flags.naming_flags():
        read = api.finetuning(model, task, test, heads_only, max_drop, confidence, overrides, options)
    common: dict[str, Any] = {"out": out, "device": device, "dtype": dtype}
    if dry_run:
        plan = api.plan_study(read, **common)
        print_json(plan) if json else show(*_training(plan))
        return 0
    options |= {"test": test, "heads_only": heads_only, "max_drop": max_drop, "confidence": confidence}
    with api.drawing_last():
        summary = api.finetune(
            model, task, overrides=overrides, workers=workers, slurm=on_slurm, **common, **options
        )
        if summary is None:
            return 0
        folder = api.study_folder(read, out)
        run = folder / summary.runs[0].name if summary.runs[1:] else folder
        command: tuple = ("export", run, "--out", f"{folder.name}-onnx")
        if read.points[0].settings["task"]["name"] == "text":
            command = ("calibrate-generation", run, "--file", "PROMPTS", "--out", "tokens.json")
        _print_summary(summary, json, verbose, folder, *command)
        return _report_failures(summary, folder)


def train(
    recipe: str,
    /,
    *,
    out: Path | None = None,
    overrides: flags.Overrides = (),
    run: str | None = None,
    imports: flags.Imports = (),
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    json: flags.Json = False,
) -> None:
    """Train one model and record its splits. Run it again to resume, or under torchrun to share it.

    For example: haltwise train quick --set train.steps=1000

    Args:
        recipe: A TOML file or a built-in name, such as quick.
        out: The run's folder; by default the one that `haltwise study` would use.
        run: Which of a grid's runs, as `haltwise study --dry-run` names them; by default the first.
    """
    flags.import_code((), imports)
    from haltwise import api
    from haltwise.analysis.evidence import forced_exits
    from haltwise.experiments.analyse import with_labels

    if not (
        trained := api.train_run(recipe, out=out, overrides=overrides, run=run, device=device, dtype=dtype)
    ):
        return
    name, folder = trained
    exits = forced_exits(with_labels(folder.records())[0])
    if json:
        print_json(
            {
                "run": name,
                "model": str(folder.model),
                "validation": {"accuracy": exits.accuracy, "loss": exits.loss},
            }
        )
        return
    rows = [[loop + 1, f"{exits.accuracy[loop]:.1%}", f"{loss:.3f}"] for loop, loss in enumerate(exits.loss)]
    show(
        Table("Validation results when every row stops at the same loop", ["loop", "accuracy", "loss"], rows)
    )
    show_next("compare", *_records(folder.path), model=folder.model)


def evaluate(
    model: str,
    /,
    *,
    task: str,
    out: Path | None = None,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    mean_depth: float | None = None,
    by_position: flags.ByPosition = False,
    baseline: flags.Baseline = None,
    dry_run: bool = False,
    workers: int | None = None,
    slurm: flags.Slurm = False,
    sbatch: flags.Sbatch = (),
    reading: flags.ReadFlags = flags.DEFAULT_READ,
    loading: flags.LoadFlags = flags.DEFAULT_LOAD,
    signals: flags.Signals = (),
    imports: flags.Imports = (),
    batch_size: flags.BatchSize = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    verbose: flags.Verbose = False,
    json: flags.Json = False,
) -> None:
    """Find and certify a model's early exits, time them, and write a report. Run it again to resume.

    For example: haltwise evaluate my_model.py:load --task data.csv --out runs/mine

    Args:
        model: A hub name, a checkpoint folder, or FILE.py:NAME for a function that returns your own model.
        task: A benchmark's name, such as arc_easy, or a file of questions. For your own model, a table
            or an .npz file.
        out: The evaluation's folder; runs/MODEL-TASK by default.
        max_drop: The accuracy that may be lost against full depth, as a fraction.
        confidence: How sure the certificate must be.
        mean_depth: Take the most accurate policy within this mean depth instead, with no guarantee.
        dry_run: Check everything, load the model and estimate the time.
        workers: Processes that share the recording, such as one for each GPU.
    """
    settings: dict[str, Any] = (
        {
            "max_drop": max_drop,
            "confidence": confidence,
            "mean_depth": mean_depth,
            "by_position": by_position or None,
        }
        | dict(reading)
        | dict(loading)
    )
    running: dict[str, Any] = {"batch_size": batch_size, "device": device, "dtype": dtype}
    running |= {"readouts": flags.import_code(signals, imports), "baseline": flags.import_baseline(baseline)}
    from haltwise import api
    from haltwise.experiments.pipeline import RunOptions

    with flags.naming_flags():
        job = api.evaluation_job(model, task, out, settings, RunOptions(**running))
    if dry_run:
        plan = job.estimate()
        print_json(plan) if json else show(_estimate(plan))
        return
    folder = job.folder.path
    with api.drawing_last():
        summary = api.evaluate(
            model, task, out=folder, workers=workers, slurm=_slurm(slurm, sbatch), **running, **settings
        )
        _print_summary(
            summary, json, verbose, folder, "predict", model, "FILE", "--policy", folder / "policy.json"
        )


def export(
    run: str,
    /,
    *,
    out: Path,
    policy: Path | None = None,
    int8: bool = False,
    signals: flags.Signals = (),
    imports: flags.Imports = (),
    json: flags.Json = False,
) -> None:
    """Write a fine-tuned encoder and its policy as one ONNX graph that exits early by itself.

    For example: haltwise export runs/tickets --out tickets-onnx --int8

    Args:
        run: The folder of a fine-tuning; or any encoder classifier, with --policy.
        out: The folder for model.onnx, tokenizer.json, the certificate and a README.
        policy: A policy.json; by default the run's own.
        int8: Quantise the weights, and certify a new threshold against the float model.
    """
    flags.import_code(signals, imports)
    from haltwise import api
    from haltwise.reporting.results import pieces_of

    made = api.export(run, out=out, policy=policy, int8=int8)
    if json:
        print_json(made.to_json())
        return
    show(*pieces_of(made))
    show_next("predict", out, "FILE")


def report(
    folder_or_val: Path,
    test: Path | None = None,
    /,
    *,
    out: Path | None = None,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    by_position: flags.ByPosition = False,
    signals: flags.Signals = (),
    verbose: flags.Verbose = False,
    json: flags.Json = False,
) -> None:
    """Write a report for any validation and test record, or write a folder's report again.

    For example: haltwise report validation.npz test.npz --out runs/page

    Args:
        folder_or_val: The validation record or an .npz file of arrays; or a folder that has a report.
        test: The test record, of the same model on other examples.
        out: The folder for a report on two records.
        max_drop: The accuracy that their policy may lose against full depth, as a fraction.
        confidence: How sure its certificate must be.
    """
    from haltwise import api
    from haltwise.cli.analysis import load_records

    source: Any = tuple(load_records([folder_or_val, test], signals)) if test else folder_or_val
    folder = out or folder_or_val
    with api.drawing_last():
        with flags.naming_flags():
            summary = api.report(
                source, out=out, max_drop=max_drop, confidence=confidence, by_position=by_position or None
            )
        if json:
            print_json({"report": str(folder / "report.html"), "figures": str(folder / "figures")})
        else:
            _print_summary(summary, json, verbose, folder)


def _slurm(slurm: bool, sbatch: tuple[str, ...]) -> bool | dict[str, Any]:
    if sbatch and not slurm:
        raise InputError("--sbatch needs --slurm")
    return dict(map(parse_override, sbatch)) or slurm


def _records(run: Path) -> tuple[Path, Path]:
    return run / "validation.safetensors", run / "test.safetensors"


def _report_failures(summary: "StudySummary | EvaluationStudy", folder: Path) -> int:
    """Print each failed run's cause, and return the exit code."""
    failed = [run for run in summary.runs if run.error]
    for run in failed:
        complain(f"{run.name} failed: {run.error} ({folder / run.name / 'error.txt'})")
    return 1 if failed else 0


def _print_summary(
    summary: "Summary", json: bool, verbose: bool, folder: Path, *next_command: object
) -> None:
    from haltwise.paper.annotate import terminal_tables
    from haltwise.reporting.results import pieces_of

    if json:
        print_json(summary.to_json())
        return
    show(*pieces_of(summary, verbose=verbose), *terminal_tables(summary))
    policy = next(filter(Path.exists, (folder / "policy.json", folder / "model" / "policy.json")), None)
    files = {"policy": policy} if policy else {}
    show_next(*next_command, more=not verbose, **files, report=folder / "report.html")


def _training(plan: dict[str, Any]) -> tuple[Table, str]:
    rows = [
        [
            run["name"],
            *(f"{run[key]:,}" for key in ("parameters", "steps", "tokens")),
            f"{run['flops']:.2g}",
            _duration(run),
        ]
        for run in plan["runs"]
    ]
    return (
        Table("", ["run", "block parameters", "steps", "tokens", "FLOPs", "estimated time"], rows),
        f"{len(rows)} {'runs' if rows[1:] else 'run'}, an estimated {_duration(plan)} of training on this "
        f"machine ({plan['hardware']}).",
    )


def _evaluations(plan: dict[str, Any]) -> tuple[Table, str]:
    columns = ("name", "model", "revision", "shots", "metric")
    return (
        Table("", columns, [[run[column] for column in columns] for run in plan["runs"]]),
        f"{len(plan['runs'])} runs. haltwise evaluate --dry-run loads a model and estimates one run's time.",
    )


def _estimate(plan: dict[str, Any]) -> str:
    task, rows = (
        plan["task"] if plan["shots"] is None else f"{plan['task']}, {plan['shots']}-shot",
        f"{plan['unit']}s",
    )
    tokens = "" if plan["shots"] is None else f" of {plan['tokens']:,} tokens in all"
    return (
        f"{task}: {plan['validation_rows']:,} validation and {plan['test_rows']:,} test {rows}.\n"
        f"Still to record: {plan['remaining_rows']:,} {rows}{tokens}.\n"
        f"Estimated time: {_duration(plan)} ({plan['hardware']})."
    )


def _duration(plan: dict[str, Any]) -> timedelta:
    return timedelta(seconds=round(plan["seconds"]))
