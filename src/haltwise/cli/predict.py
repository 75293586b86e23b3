"""`haltwise predict`."""

from pathlib import Path

from haltwise.cli.options import BatchSize, Compile, Device, Dtype, Force, Json, Signals, import_signals
from haltwise.cli.output import print_json, print_table, say


def predict(
    model: str,
    file: Path | None = None,
    /,
    *,
    policy: Path | None = None,
    out: Path | None = None,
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
        file: One input on each line, or a table with an input column. By default, standard input.
        policy: A policy.json. Without one, every loop runs.
        out: Write the answers to this CSV file.
    """
    from haltwise import Policy, load
    from haltwise.cli.inputs import read_file
    from haltwise.runtime.sequence import SequenceModel
    from haltwise.tasks.table import write_csv

    import_signals(signals)
    rule = Policy.load(policy) if policy else None
    loaded = load(model, device=device, dtype=dtype, compile=compile)
    assert isinstance(loaded, SequenceModel)
    inputs, examples = read_file(loaded, file)
    found = loaded.predict(examples, policy=rule, batch_size=batch_size, force=force)
    rows = [
        {"input": row.text, **prediction._asdict()} for row, prediction in zip(inputs, found, strict=True)
    ]
    if out:
        write_csv(out, rows)
    if json:
        print_json(rows)
        return
    if not out:
        print_table(list(rows[0]), (list(row.values()) for row in rows))
    say(
        "", f"{len(rows):,} answered, with a mean depth of {found.depths.mean():.2f} of {loaded.loops} loops."
    )
