"""The commands that run a model on inputs: record, predict and bench."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from haltwise.cli import options as flags
from haltwise.cli.options import Group
from haltwise.cli.output import print_json, show, show_next, write_rows
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json, check_out, check_replaceable

PLAIN_TEXT = (".txt", ".raw")


def record(
    model: str,
    /,
    *,
    out: Path,
    task: str | None = None,
    split: str | None = None,
    policy: Path | None = None,
    text: bool = False,
    window: int | None = None,
    reading: Group[flags.Reading] = flags.Reading(),
    loading: Group[flags.Loading] = flags.Loading(),
    signals: flags.Signals = (),
    imports: flags.Imports = (),
    hardware: Group[flags.Batched] = flags.Batched(),
    output: Group[flags.JsonOutput] = flags.JsonOutput(),
) -> None:
    """Run every loop, and save what the model held after each. Run it again to resume.

    For example: haltwise record my_model.py:load --task data.csv --out data.safetensors

    Args:
        model: A run's folder, a checkpoint folder, a hub name, or FILE.py:NAME for your own model.
        out: The record to write, a .safetensors file.
        task: A benchmark's name or a file. By default, the task that the model was trained on. A language
            model records a .txt or .raw file as plain text, with a row for each token.
        split: validation or test; for a sequence task also train or harder. By default a task's test split,
            or all of a file.
        policy: Load the model and format its questions as this policy's were, for an audit.
        text: Record the file as plain text, such as JSONL with a text field.
        window: Read plain text in windows of this many tokens; by default, the model's context.
    """
    check_out(out, task, policy, suffix=".safetensors")
    text = text or Path(task or "").suffix.lower() in PLAIN_TEXT
    if text and (not task or split):
        raise InputError("plain text is recorded whole: give its file as --task, and no --split")
    if window is not None and not text:
        raise InputError("--window applies only to plain text; leave it out")
    readouts = flags.import_code(signals, imports)
    from haltwise import Policy, Trajectories
    from haltwise.inference.loading import load_for_policy
    from haltwise.inference.runner import Runner

    check_replaceable(out, Trajectories.load)
    rule = Policy.load(policy) if policy else None
    # A record of another model is no harm: the audit is what refuses it.
    runner = load_for_policy(model, loading, rule, force=True, **hardware.placement)
    inputs = runner.inputs.for_plain_text(window) if text else runner.inputs
    data = inputs.task(task, split, inputs.accept(reading), rule)
    recording = Runner(runner.backend, inputs).recording(data, readouts, hardware.batch_size)
    recording.resume(out)
    made = recording.finish(out)
    accuracy = made.correct.mean(0).tolist() if made.labelled else None
    if output.json:
        print_json({"record": str(out), "rows": len(made), "loops": made.loops, "accuracy": accuracy})
        return
    by_loop = (
        f"\nAccuracy by {made.origin.step}: {', '.join(f'{share:.1%}' for share in accuracy)}"
        if accuracy
        else ""
    )
    show(f"Recorded all {made.loops} {made.origin.step}s of {len(made):,} rows.{by_loop}")
    command = ("audit", out, "--policy", policy) if policy else ("calibrate", out, "--out", "policy.json")
    show_next(*command, record=out)


def predict(
    model: str,
    file: Path | None = None,
    /,
    *,
    policy: Path | None = None,
    readout: flags.ReadoutName = None,
    threshold: flags.Threshold = None,
    out: Path | None = None,
    show_confidence: bool = False,
    reading: Group[flags.Reading] = flags.Reading(),
    loading: Group[flags.Loading] = flags.Loading(),
    signals: flags.Signals = (),
    imports: flags.Imports = (),
    force: flags.Force = False,
    hardware: Group[flags.Compiled] = flags.Compiled(),
    output: Group[flags.JsonOutput] = flags.JsonOutput(),
) -> None:
    """Answer each input, and say how many loops it took. A pipe gets tab-separated rows as they are ready.

    For example: haltwise predict runs/tickets new.csv --policy runs/tickets/policy.json

    Args:
        model: A run's or an export's folder, a checkpoint, a hub name, or FILE.py:NAME for your own model.
        file: For a language model, a file of questions. Else a table with an input column, an .npz file for
            your own model, or one input on each line; by default, standard input.
        policy: A policy.json, which also says how to load its model and format questions. Without one, every
            loop runs.
        out: Write the answers to this CSV file.
        show_confidence: Add a column with each answer's probability.
    """
    if out:
        check_out(out, file, policy, suffix=".csv")
    flags.import_code(signals, imports)
    from haltwise.cli.answers import answer_rows
    from haltwise.inference.exits import Exits
    from haltwise.inference.loading import load_for_policy

    rule = flags.chosen_policy(policy, readout, threshold)
    runner = load_for_policy(
        model, loading, rule, force=force, **hardware.placement, compile=hardware.compile
    )
    totals = Counter[str]()

    def answered() -> Iterator[list[Json]]:
        options = runner.inputs.accept(reading)
        for part in runner.inputs.parts(None if str(file) == "-" else file, options, rule):
            exits = (
                runner.predict(part.data, rule, hardware.batch_size, force)
                if len(part.data)
                else Exits.empty()
            )
            rows = answer_rows(part, exits, show_confidence=show_confidence)
            marks = [row["correct"] for row in rows if row.get("correct") is not None]
            totals.update(rows=len(part.data), depth=exits.work.sum().item())
            totals.update(marked=len(marks), right=sum(marks))
            yield rows

    write_rows(answered(), out, json=output.json)
    depth = totals["depth"] / max(totals["rows"], 1)
    said = f"{totals['rows']:,} answered, with a mean depth of {depth:.2f} of {runner.loops}."
    if marked := totals["marked"]:
        said += f"\nOf the {marked:,} that came with an answer, {totals['right'] / marked:.1%} are right."
    if output.json:
        return
    if out or sys.stdout.isatty():
        show(said)
    else:
        print(said, file=sys.stderr)


def bench(
    model: str,
    /,
    *,
    policy: Path | None = None,
    task: str | None = None,
    repeats: int = 5,
    baseline: flags.Baseline = None,
    reading: Group[flags.Reading] = flags.Reading(),
    loading: Group[flags.Loading] = flags.Loading(),
    signals: flags.Signals = (),
    imports: flags.Imports = (),
    force: flags.Force = False,
    hardware: Group[flags.Compiled] = flags.Compiled(),
    output: Group[flags.Output] = flags.Output(),
) -> None:
    """Measure a policy's time against full depth, and against your own code.

    For example: haltwise bench runs/tickets --task test.csv --policy runs/tickets/policy.json

    Args:
        model: A run's folder, a checkpoint folder, a hub name, or FILE.py:NAME for your own model.
        policy: A policy.json. An exported folder has its own.
        task: A benchmark's name or a file. By default, the test split of the task that the model was trained
            on, or of the policy's benchmark. Without --limit, a language model is timed on 100 questions, and
            your own model on 256 rows.
        repeats: Timed runs of each side, after a warm-up.
    """
    if repeats < 1:
        raise InputError(f"--repeats must be at least 1, not {repeats}")
    flags.import_code(signals, imports)
    from haltwise import Policy
    from haltwise.inference.loading import load_for_policy
    from haltwise.inference.model import policy_to_time
    from haltwise.reporting.results import timing_note, timing_table

    rule = Policy.load(policy) if policy else None
    own = flags.import_baseline(baseline)
    runner = load_for_policy(
        model, loading, rule, force=force, **hardware.placement, compile=hardware.compile
    )
    rule = policy_to_time(runner, rule)
    options = runner.inputs.accept(reading).model_copy(
        update={"limit": reading.limit or runner.inputs.timed_rows}
    )
    data = runner.inputs.task(task, None, options, rule, timed=True)
    (timing,) = runner.time(
        data, [rule], batch_size=hardware.batch_size, repeats=repeats, force=force, baseline=own
    )
    if output.json:
        print_json(timing.to_json())
        return
    show(timing_note(timing, str(rule)), *([timing_table(timing)] if output.verbose else []))
