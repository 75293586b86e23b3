"""`haltwise bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from haltwise.cli.language import DEFAULT_LOAD, DEFAULT_QUESTIONS, LoadingFlags, QuestionFlags
from haltwise.cli.options import BatchSize, Compile, Device, Dtype, Force, Json, Signals, import_signals
from haltwise.cli.output import print_json, print_table
from haltwise.utils.errors import InputError

if TYPE_CHECKING:
    from haltwise.inference.timing import Timing


def bench(
    model: str,
    /,
    *,
    policy: Path,
    task: str | None = None,
    repeats: int = 5,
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
    """Measure a policy's time against full depth.

    Args:
        model: A run's folder, a checkpoint folder or a hub name.
        policy: A policy.json.
        task: A benchmark's name or a file. By default, the test split of the task that the model was trained
            on, or of the policy's benchmark. Without --limit, a language model is timed on 100 questions.
        repeats: Timed runs of each side, after a warm-up.
    """
    if repeats < 1:
        raise InputError(f"--repeats must be at least 1, not {repeats}")
    from haltwise import Policy
    from haltwise.cli.inputs import open_inputs

    import_signals(signals)
    loaded_policy = Policy.load(policy)
    inputs = open_inputs(
        model, loading, questions, loaded_policy, force=force, device=device, dtype=dtype, compile=compile
    )
    timing = inputs.model.bench(
        inputs.for_timing(task), policy=loaded_policy, batch_size=batch_size, repeats=repeats, force=force
    )
    if json:
        print_json(asdict(timing))
    else:
        print_timing(timing, title=str(loaded_policy))


def print_timing(timing: "Timing", *, title: str) -> None:
    least, greatest = timing.speedup_range
    saving = timing.realised_saving
    rows = [
        ("speed-up", f"{timing.speedup:.2f}× ({least:.2f} to {greatest:.2f} over {timing.repeats} repeats)"),
        ("ceiling, estimated", f"{timing.ceiling:.2f}×"),
        ("realised saving", None if saving is None else f"{saving:.0%}"),
        ("mean depth", f"{timing.mean_depth:.2f} of {timing.loops}"),
        ("token-weighted depth", f"{timing.token_weighted_depth:.2f}"),
        ("under the policy", f"{timing.policy_seconds:.3g} s"),
        ("at full depth", f"{timing.full_seconds:.3g} s"),
        ("one loop, L", f"{timing.loop_seconds:.3g} s"),
        ("outside the loops, F", f"{timing.fixed_seconds:.3g} s"),
    ]
    print_table([f"{timing.rows:,} rows", timing.hardware], rows, title=title)
