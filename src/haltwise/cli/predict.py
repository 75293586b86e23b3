"""`haltwise predict`."""

from pathlib import Path
from statistics import fmean

from haltwise.cli.language import DEFAULT_LOAD, DEFAULT_QUESTIONS, LoadingFlags, QuestionFlags
from haltwise.cli.options import (
    BatchSize,
    Compile,
    Device,
    Dtype,
    Force,
    Json,
    Signals,
    check_out,
    import_signals,
)
from haltwise.cli.output import print_json, print_table, say


def predict(
    model: str,
    file: Path | None = None,
    /,
    *,
    policy: Path | None = None,
    out: Path | None = None,
    questions: QuestionFlags = DEFAULT_QUESTIONS,
    loading: LoadingFlags = DEFAULT_LOAD,
    signals: Signals = (),
    batch_size: BatchSize = None,
    force: Force = False,
    compile: Compile = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = False,
) -> None:
    """Answer each input, and say how many loops it took.

    Args:
        model: A run's folder, a checkpoint folder or a hub name.
        file: For a language model, a file of questions. Else one input on each line, or a table with an
            input column; by default, standard input.
        policy: A policy.json, which also says how to load a language model and pose its questions. Without
            one, every loop runs.
        out: Write the answers to this CSV file.
    """
    if out:
        check_out(out, file, policy, suffix=".csv")
    from haltwise import Policy
    from haltwise.cli.inputs import open_inputs
    from haltwise.utils.storage import write_csv

    import_signals(signals)
    loaded_policy = Policy.load(policy) if policy else None
    inputs = open_inputs(
        model, loading, questions, loaded_policy, force=force, device=device, dtype=dtype, compile=compile
    )
    rows = inputs.predict(file, policy=loaded_policy, batch_size=batch_size, force=force)
    if out:
        write_csv(out, rows[0], (row.values() for row in rows))
    if json:
        print_json(rows)
        return
    if not out:
        print_table(list(rows[0]), (list(row.values()) for row in rows))
    depth = fmean(row["depth"] for row in rows)
    say("", f"{len(rows):,} answered, with a mean depth of {depth:.2f} of {inputs.model.loops} loops.")
    if marks := [row["correct"] for row in rows if row.get("correct") is not None]:
        say(f"Of the {len(marks):,} that came with an answer, {fmean(marks):.1%} are right.")
