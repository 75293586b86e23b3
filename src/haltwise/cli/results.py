"""Read the records that the analysis commands take, and print what they find."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from haltwise.cli.output import print_json, print_table, say
from haltwise.utils.errors import error_context

if TYPE_CHECKING:
    from haltwise.analysis.result import Block, Result
    from haltwise.core.policy import Policy
    from haltwise.core.trajectories import Trajectories


def load_records(paths: Sequence[Path], signals: tuple[str, ...]) -> list["Trajectories"]:
    """Each file's record, with the user's signals added."""
    from haltwise.cli.options import import_signals
    from haltwise.core.arrays import refuse_loops_first
    from haltwise.core.trajectories import Trajectories

    readouts, records = import_signals(signals), []
    with ThreadPoolExecutor() as pool:  # computing an .npz file's signals is mostly one core's work
        loaded = list(pool.map(Trajectories.load, paths))
    for path, record in zip(paths, loaded, strict=True):
        with error_context(path):
            if path.suffix.lower() == ".npz":
                refuse_loops_first(len(record), record.loops, labelled=record.labelled)
            records.append(record.with_signals(readouts))
    return records


def show(result: "Result", *, json: bool = False) -> None:
    """Print a comparison, a diagnosis, evidence or an audit."""
    if json:
        print_json(result.to_json())
    else:
        _print(result._blocks())


def show_policy(policy: "Policy", *, json: bool = False) -> None:
    """Print a policy from `calibrate`, with its certificate."""
    from haltwise.analysis.certificate import calibration_blocks

    calibration = policy.calibration or {}
    if json:
        threshold = None if policy.readout is None else policy.threshold
        print_json(
            {"readout": policy.name, "threshold": threshold, "max_depth": policy.max_depth, **calibration}
        )
    else:
        _print(calibration_blocks(calibration))


def _print(blocks: Iterable["Block"]) -> None:
    for block in blocks:
        if isinstance(block, str):
            say(block)
        else:
            print_table(block.header, block.rows, title=block.title)
