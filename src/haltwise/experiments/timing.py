"""A job's timing, on a sample of its test rows that costs a small part of the job."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.settings import RunOptions
from haltwise.inference.runner import Runner
from haltwise.inference.timing import Timing, seconds_of
from haltwise.tasks.base import Dataset

SHARE = 0.1  # of the job's own work
ALWAYS_AFFORDABLE = 3.0  # seconds
REPEATS = 5
FEWEST_REPEATS = 3


def time_job(
    runner: Runner,
    data: Dataset,
    record: Trajectories,
    policy: Policy,
    readouts: Mapping[str, Policy],
    *,
    options: RunOptions,
    job_rows: float,
    fewest: int,
    most: int,
) -> Timing:
    """Time a policy, and each of the `readouts`' own, on from `fewest` to `most` of the record's rows.

    `job_rows` is the job's work, as the number of rows that it could have run at full depth instead.
    """
    policies = [policy, *readouts.values()]
    sides = len({*map(str, policies), str(Policy.fixed(runner.loops))}) + bool(options.baseline)
    sample = partial(_representative_rows, record, policy) if len(record) == len(data) else np.arange
    most = min(most, len(data))
    fewest = min(fewest, most)
    probed = data.take(sample(fewest))
    predict = partial(runner.predict, probed, None, options.batch_size)
    seconds_per_row = min(seconds_of(predict, runner.device) for _ in range(2)) / len(probed)
    affordable = max(SHARE * job_rows, ALWAYS_AFFORDABLE / max(seconds_per_row, 1e-9))
    repeats = REPEATS if affordable >= most * passes(sides, REPEATS) else FEWEST_REPEATS
    rows = int(np.clip(affordable / passes(sides, repeats), fewest, most))
    timing, *at_points = runner.time(
        data.take(sample(rows)),
        policies,
        batch_size=options.batch_size,
        repeats=repeats,
        baseline=options.baseline,
    )
    return replace(timing, readouts=dict(zip(readouts, at_points, strict=True)) or None)


def passes(sides: int, repeats: int) -> int:
    """Over the timed rows: each side's warm-up and repeats, and one to time the loops."""
    return sides * (1 + repeats) + 1


def _representative_rows(record: Trajectories, policy: Policy, count: int) -> NDArray[np.int64]:
    """Rows that are evenly spaced by depth and length, so that even a few have the mean of all."""
    order = np.lexsort((record.tokens, policy.depths(record, force=True)))
    count = min(count, len(order))
    return np.sort(order[((np.arange(count) + 0.5) * len(order) / count).astype(int)])
