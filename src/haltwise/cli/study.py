"""`haltwise study`."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import UseAppendAction, arg

from haltwise.cli.options import Device, Dtype, Json, Overrides, check_out
from haltwise.cli.output import complain, print_json, print_table, say
from haltwise.experiments.recipe import Recipe, parse_override, read_recipe
from haltwise.utils.errors import InputError

if TYPE_CHECKING:
    from haltwise.experiments.plan import Run


def study(
    recipe: str,
    /,
    *,
    out: Path | None = None,
    overrides: Overrides = (),
    dry_run: bool = False,
    workers: int | None = None,
    slurm: bool = False,
    sbatch: Annotated[tuple[str, ...], UseAppendAction, arg(metavar="KEY=VALUE")] = (),
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = False,
) -> int:
    """Train, record, compare, diagnose, calibrate, time and report. Run it again to resume.

    Args:
        recipe: A TOML file or a built-in name, such as quick or paper-ouro.
        out: The study's folder; runs/RECIPE by default.
        dry_run: List the runs and estimate their cost.
        workers: Runs at a time; by default one for each GPU, or else each core.
        slurm: Submit the runs to Slurm, and wait for them.
        sbatch: An option of submitit's Slurm executor, such as partition=gpu or time=600. May be repeated.
    """
    read = read_recipe(recipe, overrides)
    if sbatch and not slurm:
        raise InputError("--sbatch needs --slurm")
    out = out or Path("runs", read.name)
    check_out(out, folder=True)
    if any("evaluate" in point.settings for point in read.points):
        if slurm or workers is not None:
            raise InputError("evaluations run one at a time, here; leave out --workers and --slurm")
        return _evaluate(read, out, dry_run=dry_run, device=device, dtype=dtype, json=json)
    from haltwise.cli.report import print_summary
    from haltwise.experiments.conduct import checked_runs, conduct_study
    from haltwise.experiments.earlier import as_begun
    from haltwise.experiments.folder import RunFolder

    read = as_begun(read, overrides, out)
    runs = checked_runs(read, dtype)
    if dry_run:
        _print_plan(runs, device, dtype, json=json)
        return 0
    options = dict(map(parse_override, sbatch)) if slurm else None
    summary = conduct_study(read, runs, out, device=device, dtype=dtype, workers=workers, slurm=options)
    if json:
        print_json(summary)
    else:
        print_summary(summary)
        say("", f"Report: {out / 'report.html'}")
    failed = [folder for run in runs if (folder := RunFolder(out / run.name)).error.exists()]
    for folder in failed:
        complain(f"{folder.path.name} failed: {folder.cause_of_failure()} ({folder.error})")
    return 1 if failed else 0


def _evaluate(recipe: Recipe, out: Path, *, dry_run: bool, device: str, dtype: str, json: bool) -> int:
    """A recipe of pretrained models, which trains nothing."""
    from haltwise.experiments.evaluation.conduct import Running
    from haltwise.experiments.evaluation.grid import conduct_pairs, plan_pairs
    from haltwise.reporting import evaluation

    pairs = plan_pairs(recipe)
    if dry_run:
        runs = [pair.planned() for pair in pairs]
        if json:
            print_json({"runs": runs})
            return 0
        columns = ("name", "model", "revision", "shots", "metric")
        print_table(columns, ([run[column] for column in columns] for run in runs))
        say("", f"{len(runs)} runs. haltwise evaluate --dry-run loads a model and estimates one run's time.")
        return 0
    summary = conduct_pairs(recipe, pairs, out, Running(device=device, dtype=dtype))
    if json:
        print_json(summary)
    else:
        say(summary["finding"])
        for table in evaluation.overview(summary):
            print_table(table.header, table.rows, title=table.title)
        say("", f"Report: {out / 'report.html'}")
    return int(any(run["error"] for run in summary["runs"]))


def _print_plan(runs: list["Run"], device: str, dtype: str, *, json: bool) -> None:
    from haltwise.experiments.cost import estimate

    plan = estimate(runs, device, dtype)
    if json:
        print_json(plan)
        return
    rows = [
        [
            run["name"],
            *(f"{run[key]:,}" for key in ("parameters", "steps", "tokens")),
            f"{run['flops']:.2g}",
            timedelta(seconds=round(run["seconds"])),
        ]
        for run in plan["runs"]
    ]
    print_table(["run", "block parameters", "steps", "tokens", "FLOPs", "estimated time"], rows)
    total = timedelta(seconds=round(plan["seconds"]))
    say("", f"{len(runs)} runs, an estimated {total} of training on this machine ({plan['hardware']}).")
