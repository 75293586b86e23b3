"""`haltwise evaluate`."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from haltwise.cli.language import DEFAULT_LOAD, DEFAULT_QUESTIONS, LoadingFlags, QuestionFlags, parse_flags
from haltwise.cli.options import BatchSize, Device, Dtype, Json, Signals, check_out, import_signals
from haltwise.cli.output import print_json, print_table, say
from haltwise.experiments.evaluation.settings import Evaluation


def evaluate(
    model: str,
    /,
    *,
    task: str,
    out: Path | None = None,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    dry_run: bool = False,
    questions: QuestionFlags = DEFAULT_QUESTIONS,
    loading: LoadingFlags = DEFAULT_LOAD,
    signals: Signals = (),
    batch_size: BatchSize = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = False,
) -> None:
    """Record, compare, diagnose, calibrate, time and report on a pretrained model. Run it again to resume.

    Args:
        model: A hub name or a checkpoint folder.
        task: A benchmark's name, such as arc_easy, or a file of questions.
        out: The evaluation's folder; runs/MODEL-TASK by default.
        max_drop: The accuracy that may be lost against full depth, as a fraction.
        confidence: How sure the certificate must be.
        dry_run: Check everything, load the model and estimate the time.
    """
    given = {"model": model, "task": task, "max_drop": max_drop, "confidence": confidence}
    settings = parse_flags(Evaluation, given | dict(questions) | dict(loading))
    from haltwise.experiments.evaluation.conduct import Running, conduct_evaluation, estimate_evaluation

    running = Running(device=device, dtype=dtype, batch_size=batch_size, readouts=import_signals(signals))
    out = out or Path("runs", f"{settings.model_name}-{Path(task).stem}")
    check_out(out, folder=True)
    found = (estimate_evaluation if dry_run else conduct_evaluation)(settings, out, running)
    if json:
        print_json(found)
    elif dry_run:
        _print_estimate(found)
    else:
        _print_evaluation(found)
        say("", f"Policy: {out / 'policy.json'}", f"Report: {out / 'report.html'}")


def _print_estimate(plan: dict[str, Any]) -> None:
    say(
        f"{plan['task']}, {plan['shots']}-shot: {plan['validation_rows']:,} validation and "
        f"{plan['test_rows']:,} test questions.",
        f"Still to record: {plan['remaining_rows']:,} questions of {plan['tokens']:,} tokens in all.",
        f"Estimated time: {timedelta(seconds=round(plan['seconds']))} ({plan['hardware']}).",
    )


def _print_evaluation(run: dict[str, Any]) -> None:
    from haltwise.reporting import evaluation, evaluation_tables

    say(run["finding"])
    if run["labelled"]:
        say(f"At full depth: {evaluation_tables.full_depth(run)}.")
    tables = evaluation_tables.points(run), *evaluation_tables.against_paper([run])
    for table in (*tables, evaluation_tables.timing([run])):
        print_table(table.header, table.rows, title=table.title)
    diagnosis = evaluation.diagnosis(run)
    say("", diagnosis.text)
    for heading, items in diagnosis.lists.items():
        say(f"{heading}:", *(f"- {item}" for item in items))
    say("", "The policy, from validation data:", evaluation.policy(run).text)
