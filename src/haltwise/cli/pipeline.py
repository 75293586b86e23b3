"""The commands that run a whole job: speedup, study, train, finetune, evaluate, export and report."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haltwise.cli import options as flags
from haltwise.cli.analysis import limits_of, load_records
from haltwise.cli.options import Group
from haltwise.cli.output import complain, print_json, show, show_next
from haltwise.experiments.recipe import read_recipe
from haltwise.reporting.pieces import Table
from haltwise.utils.config import given
from haltwise.utils.storage import Json

if TYPE_CHECKING:
    from haltwise.commands import Done


def study(
    recipe: str,
    /,
    *,
    out: Path | None = None,
    overrides: flags.Overrides = (),
    dry_run: bool = False,
    by_position: flags.ByPosition = False,
    embed_texts: flags.EmbedTexts = False,
    imports: flags.Imports = (),
    guarantee: Group[flags.OtherLimits] = flags.OtherLimits(),
    hardware: Group[flags.Cluster] = flags.Cluster(),
    output: Group[flags.Output] = flags.Output(),
) -> int:
    """Train a recipe's models, certify their early exits, and write a report. Run it again to resume.

    For example: haltwise study quick --set "grid.seed=[0,1,2]"

    Args:
        recipe: A TOML file or a built-in name, such as quick or paper-ouro.
        out: The study's folder; runs/RECIPE by default.
        dry_run: List the runs and estimate their cost.
    """
    flags.import_code((), imports)  # first: what a grid inherits depends on its model's family
    table = "evaluate" if read_recipe(recipe, overrides).evaluates else "analysis"
    limits = given(guarantee) | ({"by_position": "true"} if by_position else {})
    read = read_recipe(recipe, [*overrides, *(f"{table}.{key}={value}" for key, value in limits.items())])
    from haltwise import commands

    options = hardware.run_options(embed_texts=embed_texts)
    if dry_run:
        plan = commands.plan(read, out, options)
        return _print_plan(plan, output, _evaluations if read.evaluates else _training)
    done = commands.study(read, out, options)
    run = done.folder / next((each.name for each in done.summary.runs if not each.error), "RUN")
    return _finish(done, output, "compare", *_records(run))


def speedup(
    model: str,
    /,
    *,
    task: Path,
    out: Path,
    revision: str | None = None,
    embed_texts: flags.EmbedTexts = False,
    guarantee: Group[flags.ExportLimits] = flags.ExportLimits(),
    candidates: Group[flags.Candidates] = flags.Candidates(),
    reading: Group[flags.Examples] = flags.Examples(),
    output: Group[flags.Output] = flags.Output(),
) -> int:
    """Turn an encoder into a faster export that is certified to give its answers. Run it again to resume.

    For example: haltwise speedup my-classifier --task texts.txt --out fast

    Args:
        model: The hub name or the folder of a classifier, a reranker, an NLI model or a tagger.
        task: Inputs like those that it will get, as a table or with one on each line. They need no labels.
            For a reranker, a query with a document or a list of documents on each row.
        out: The folder for the export and its report.
        revision: The branch, tag or commit of a hub name.
    """
    from haltwise import commands
    from haltwise.experiments.settings import RunOptions

    options = RunOptions.of(device="cpu", dtype="float32", embed_texts=embed_texts)
    chosen = dict(guarantee) | dict(reading) | given(candidates) | {"revision": revision}
    return _finish(commands.speedup(model, None, task, out, chosen, options), output, "predict", out, "FILE")


def finetune(
    model: str,
    /,
    *,
    task: Path,
    test: Path | None = None,
    out: Path | None = None,
    heads_only: bool = False,
    new_head: bool = False,
    revision: str | None = None,
    overrides: flags.Overrides = (),
    dry_run: bool = False,
    embed_texts: flags.EmbedTexts = False,
    imports: flags.Imports = (),
    guarantee: Group[flags.Limits] = flags.Limits(),
    reading: Group[flags.TableColumns] = flags.TableColumns(),
    hardware: Group[flags.Cluster] = flags.Cluster(),
    output: Group[flags.Output] = flags.Output(),
) -> int:
    """Fine-tune a model so that it can exit early, and certify its exits. Run it again to resume.

    For example: haltwise finetune albert/albert-base-v2 --task train.csv --out runs/tickets

    Args:
        model: An encoder's hub name or folder, bare or already a classifier. With --heads-only,
            also a Llama-style language model.
        task: A table of texts and labels. Without labels, a classifier is distilled into its earlier exits.
            For a language model, a text file or a folder of them.
        test: A table of test rows. Without it, a tenth of the task's rows are held out.
        out: The run's folder; runs/MODEL-TASK by default.
        heads_only: Train only the heads, and leave the model's own weights as they are.
        new_head: Replace the checkpoint's own head with one for these classes.
        revision: The branch, tag or commit of a hub name.
        dry_run: Check everything, and estimate the time from a few steps.
    """
    flags.import_code((), imports)
    from haltwise import commands

    options = hardware.run_options(embed_texts=embed_texts)
    chosen = {"heads_only": heads_only, "new_head": new_head, "revision": revision}
    with flags.naming_flags():
        read = commands.finetuning(
            model, task, test, out, overrides, chosen | dict(guarantee) | dict(reading)
        )
    if dry_run:
        return _print_plan(commands.plan(read, out, options), output, _training)
    done = commands.finetune(read, out, options)
    if done is None:
        return 0
    runs = done.summary.runs
    run = done.folder / runs[0].name if runs[1:] else done.folder
    if any(each.unit == "token" for each in done.summary.finished):
        return _finish(done, output, "calibrate-generation", run, "--file", "PROMPTS", "--out", "tokens.json")
    return _finish(done, output, "export", run, "--out", f"{done.folder.name}-onnx")


def train(
    recipe: str,
    /,
    *,
    out: Path | None = None,
    overrides: flags.Overrides = (),
    run: str | None = None,
    imports: flags.Imports = (),
    hardware: Group[flags.Hardware] = flags.Hardware(),
    output: Group[flags.JsonOutput] = flags.JsonOutput(),
) -> None:
    """Train one model and record its splits. Run it again to resume, or under torchrun to share it.

    For example: haltwise train quick --set train.steps=1000

    Args:
        recipe: A TOML file or a built-in name, such as quick.
        out: The run's folder; by default the one that `haltwise study` would use.
        run: Which of a grid's runs, as `haltwise study --dry-run` names them; by default the first.
    """
    flags.import_code((), imports)
    from haltwise import commands, evidence
    from haltwise.experiments.analyse import with_labels
    from haltwise.experiments.settings import RunOptions

    trained = commands.train(read_recipe(recipe, overrides), run, out, RunOptions.of(**hardware.placement))
    if trained is None:
        return
    name, folder = trained
    exits = evidence(with_labels(folder.records())[0], by_position=False).forced_exits
    if output.json:
        validation = {"accuracy": exits.accuracy, "loss": exits.loss}
        print_json({"run": name, "model": str(folder.model), "validation": validation})
        return
    rows = [[loop + 1, f"{exits.accuracy[loop]:.1%}", f"{loss:.3f}"] for loop, loss in enumerate(exits.loss)]
    show(
        Table(
            "Validation results when every row stops at the same depth", ["depth", "accuracy", "loss"], rows
        )
    )
    show_next("compare", *_records(folder.path), model=folder.model)


def evaluate(
    model: str,
    /,
    *,
    task: str,
    out: Path | None = None,
    mean_depth: float | None = None,
    by_position: flags.ByPosition = False,
    dry_run: bool = False,
    embed_texts: flags.EmbedTexts = False,
    baseline: flags.Baseline = None,
    signals: flags.Signals = (),
    imports: flags.Imports = (),
    guarantee: Group[flags.Limits] = flags.Limits(),
    reading: Group[flags.Reading] = flags.Reading(),
    loading: Group[flags.Loading] = flags.Loading(),
    hardware: Group[flags.BatchedCluster] = flags.BatchedCluster(),
    output: Group[flags.Output] = flags.Output(),
) -> int:
    """Find and certify a model's early exits, time them, and write a report. Run it again to resume.

    For example: haltwise evaluate my_model.py:load --task data.csv --out runs/mine

    Args:
        model: A hub name, a checkpoint folder, or FILE.py:NAME for a function that returns your own model.
        task: A benchmark's name, such as arc_easy, or a file of questions. For your own model, a table
            or an .npz file.
        out: The evaluation's folder; runs/MODEL-TASK by default.
        mean_depth: Take the most accurate policy within this mean depth instead, with no guarantee.
        dry_run: Check everything, load the model and estimate the time.
    """
    code = {"readouts": flags.import_code(signals, imports), "baseline": flags.import_baseline(baseline)}
    from haltwise import commands
    from haltwise.experiments.estimate import estimate_evaluation

    options = hardware.run_options(batch_size=hardware.batch_size, embed_texts=embed_texts, **code)
    settings = {"mean_depth": mean_depth, "by_position": by_position or None}
    with flags.naming_flags():
        source = commands.evaluation(
            model, task, out, settings | dict(guarantee) | dict(reading) | dict(loading), options
        )
    if dry_run:
        return _print_plan(estimate_evaluation(source), output, _estimate)
    done = commands.evaluate(source)
    return _finish(done, output, "predict", model, "FILE", "--policy", source.folder.policy)


def export(
    run: str,
    /,
    *,
    out: Path,
    policy: Path | None = None,
    int8: bool = False,
    task: Path | None = None,
    force: bool = False,
    signals: flags.Signals = (),
    imports: flags.Imports = (),
    guarantee: Group[flags.OtherLimits] = flags.OtherLimits(),
    reading: Group[flags.TableColumns] = flags.TableColumns(),
    output: Group[flags.JsonOutput] = flags.JsonOutput(),
) -> None:
    """Write a model and its policy as one ONNX graph that exits early by itself.

    For example: haltwise export runs/tickets --out tickets-onnx --int8

    Args:
        run: The folder of a fine-tuning. With --policy, also any encoder that classifies, a TRM, an HRM, or
            FILE.py:NAME for your own model.
        out: The folder for model.onnx, tokenizer.json, the certificate and a README.
        policy: A policy.json; by default the run's own.
        int8: Quantise the weights, and certify a new threshold against the float model.
        task: A table to certify the export on, in place of the run's validation rows. For a model
            that is no encoder, examples of its inputs, which certify it only where that is needed.
        force: Export a policy that its certificate does not cover as it is, uncertified.
    """
    flags.import_code(signals, imports)
    from haltwise import api
    from haltwise.reporting.results import pieces_of

    made = api.export(
        run,
        out=out,
        policy=policy,
        int8=int8,
        task=task,
        force=force,
        **limits_of(guarantee),
        **given(reading),
    )
    if output.json:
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
    by_position: flags.ByPosition = False,
    embed_texts: flags.EmbedTexts = False,
    signals: flags.Signals = (),
    guarantee: Group[flags.Limits] = flags.Limits(),
    output: Group[flags.Output] = flags.Output(),
) -> None:
    """Write a report for any validation and test record, or write a folder's report again.

    For example: haltwise report validation.npz test.npz --out runs/page

    Args:
        folder_or_val: The validation record or an .npz file of arrays; or a folder that has a report.
        test: The test record, of the same model on other examples.
        out: The folder for a report on two records.
    """
    from haltwise import commands

    source: Any = tuple(load_records([folder_or_val, test], signals)) if test else folder_or_val
    settings = given(guarantee) | {"by_position": by_position or None}
    done = commands.report(source, out, settings, embed_texts=embed_texts)
    if output.json:
        print_json({"report": str(done.folder / "report.html"), "figures": str(done.folder / "figures")})
    else:
        _print_summary(done, output)
    commands.write_report(done)


def _records(run: Path) -> tuple[Path, Path]:
    return run / "validation.safetensors", run / "test.safetensors"


def _finish(done: "Done", output: flags.Output, *next_command: object) -> int:
    """Print a job's results and each failed run's cause, draw its page, and return the exit code."""
    from haltwise.commands import write_report

    if output.json:
        print_json(done.summary.to_json())
    else:
        _print_summary(done, output, *next_command)
    failed = [run for run in done.summary.runs if run.error]
    for run in failed:
        complain(f"{run.name} failed: {run.error} ({done.folder / run.name / 'error.txt'})")
    write_report(done)
    return 1 if failed else 0


def _print_summary(done: "Done", output: flags.Output, *next_command: object) -> None:
    from haltwise.paper.annotate import terminal_tables
    from haltwise.reporting.results import pieces_of

    folder = done.folder
    show(*pieces_of(done.summary, verbose=output.verbose), *terminal_tables(done.summary))
    policy = next(filter(Path.exists, (folder / "policy.json", folder / "model" / "policy.json")), None)
    files = {"policy": policy} if policy else {}
    files |= {"mistakes": folder / "mistakes.csv"} if (folder / "mistakes.csv").exists() else {}
    show_next(*next_command, more=not output.verbose, **files, report=folder / "report.html")


def _print_plan(plan: Json, output: flags.Output, describe: Callable[[Json], Sequence[Table | str]]) -> int:
    """Print what --dry-run found, and return the exit code."""
    if output.json:
        print_json(plan)
    else:
        show(*describe(plan))
    return 0


def _training(plan: Json) -> tuple[Table, str]:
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


def _evaluations(plan: Json) -> tuple[Table, str]:
    columns = ("name", "model", "revision", "shots", "metric")
    return (
        Table("", columns, [[run[column] for column in columns] for run in plan["runs"]]),
        f"{len(plan['runs'])} runs. haltwise evaluate --dry-run loads a model and estimates one run's time.",
    )


def _estimate(plan: Json) -> list[str]:
    task = plan["task"] if plan["shots"] is None else f"{plan['task']}, {plan['shots']}-shot"
    rows = f"{plan['unit']}s"
    tokens = "" if plan["shots"] is None else f" of {plan['tokens']:,} tokens in all"
    return [
        f"{task}: {plan['validation_rows']:,} validation and {plan['test_rows']:,} test {rows}.\n"
        f"Still to record: {plan['remaining_rows']:,} {rows}{tokens}.\n"
        f"Estimated time: {_duration(plan)} ({plan['hardware']})."
    ]


def _duration(plan: Json) -> timedelta:
    return timedelta(seconds=round(plan["seconds"]))
