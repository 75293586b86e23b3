"""`haltwise record`."""

from pathlib import Path

from haltwise.cli.options import BatchSize, Device, Dtype, Json, Signals, import_signals
from haltwise.cli.output import print_json, say


def record(
    model: str,
    /,
    *,
    out: Path,
    task: str | None = None,
    split: str = "test",
    signals: Signals = (),
    batch_size: BatchSize = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = False,
) -> None:
    """Run every loop, and save what the model held after each.

    Args:
        model: A run's folder, a checkpoint folder or a hub name.
        out: The record to write, a .safetensors file.
        task: A file of inputs. By default, the task that the model was trained on.
        split: Of that task: train, validation, test or harder.
    """
    from haltwise import load
    from haltwise.cli.inputs import read_task
    from haltwise.runtime.sequence import SequenceModel

    readouts = import_signals(signals)
    loaded = load(model, device=device, dtype=dtype)
    assert isinstance(loaded, SequenceModel)
    examples, name, part = read_task(loaded, task, split)
    made = loaded._record_examples(examples, task=name, split=part, readouts=readouts, batch_size=batch_size)
    made.save(out)
    accuracy = made.correct.mean(0).tolist() if made.labelled else None
    if json:
        print_json({"record": str(out), "rows": len(made), "loops": made.loops, "accuracy": accuracy})
        return
    say(f"Recorded {len(made):,} rows by {made.loops} loops in {out}.")
    if accuracy:
        say("Accuracy by loop: " + ", ".join(f"{share:.1%}" for share in accuracy))
