"""`haltwise record`."""

from pathlib import Path

from haltwise.cli.language import DEFAULT_LOAD, DEFAULT_QUESTIONS, LoadingFlags, QuestionFlags
from haltwise.cli.options import (
    BatchSize,
    Device,
    Dtype,
    Json,
    Signals,
    check_out,
    check_replaceable,
    import_signals,
)
from haltwise.cli.output import print_json, say
from haltwise.utils.errors import InputError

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
    questions: QuestionFlags = DEFAULT_QUESTIONS,
    loading: LoadingFlags = DEFAULT_LOAD,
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
        task: A benchmark's name or a file. By default, the task that the model was trained on. A language
            model records a .txt or .raw file as plain text, with a row for each token.
        split: validation or test; for a sequence task also train or harder. By default a task's test split,
            or all of a file.
        policy: Load a language model and pose its questions as this policy's were, for an audit.
        text: Record the file as plain text, such as JSONL with a text field.
        window: Read plain text in windows of this many tokens; by default, the model's context.
    """
    check_out(out, task, policy, suffix=".safetensors")
    text = text or Path(task or "").suffix.lower() in PLAIN_TEXT
    if text and (not task or split):
        raise InputError("plain text is recorded whole: give its file as --task, and no --split")
    if window is not None and not text:
        raise InputError("--window applies only to plain text; leave it out")
    from haltwise import Policy, Trajectories
    from haltwise.cli.inputs import open_inputs

    check_replaceable(out, Trajectories.load)
    options = {"readouts": import_signals(signals), "batch_size": batch_size}
    loaded_policy = Policy.load(policy) if policy else None
    # A record of another model is no harm: the audit is what refuses it.
    inputs = open_inputs(model, loading, questions, loaded_policy, force=True, device=device, dtype=dtype)
    made = (
        inputs.record_text(Path(task), window=window, **options)
        if text and task
        else inputs.record(task, split, **options)
    )
    made.save(out)
    accuracy = made.correct.mean(0).tolist() if made.labelled else None
    if json:
        print_json({"record": str(out), "rows": len(made), "loops": made.loops, "accuracy": accuracy})
        return
    say(f"Recorded {len(made):,} rows by {made.loops} loops in {out}.")
    if accuracy:
        say("Accuracy by loop: " + ", ".join(f"{share:.1%}" for share in accuracy))
