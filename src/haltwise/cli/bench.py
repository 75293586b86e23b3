"""`haltwise bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from haltwise.cli.options import BatchSize, Compile, Device, Dtype, Force, Json, Signals, import_signals
from haltwise.cli.output import print_json, print_table

if TYPE_CHECKING:
    from haltwise.runtime.timing import Timing


def bench(
    model: str,
    /,
    *,
    policy: Path,
    task: str | None = None,
    limit: int | None = None,
    repeats: int = 5,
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
        task: A file of inputs. By default, the test split of the task that the model was trained on.
        limit: Time only this many rows.
        repeats: Timed runs of each side, after a warm-up.
    """
    from haltwise import Policy, load
    from haltwise.cli.inputs import read_task
    from haltwise.runtime.sequence import SequenceModel

    import_signals(signals)
    rule = Policy.load(policy)
    loaded = load(model, device=device, dtype=dtype, compile=compile)
    assert isinstance(loaded, SequenceModel)
    examples = read_task(loaded, task, "test")[0][:limit]
    timing = loaded.bench(examples, policy=rule, batch_size=batch_size, repeats=repeats, force=force)
    if json:
        print_json(asdict(timing))
    else:
        print_timing(timing, title=str(rule))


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
