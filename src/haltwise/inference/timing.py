"""Measured time under a policy against full depth, and how much of the possible saving that is."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.core.protocols import LoopedModel
from haltwise.inference.engine import Batches, LivePolicy, run
from haltwise.utils.devices import WARM_UP_CALLS, describe, synchronize
from haltwise.utils.errors import InputError
from haltwise.utils.progress import Advance, progress
from haltwise.utils.result import Result, optional

# Below this fraction of the time, the possible saving is too small to take a fraction of.
LEAST_POSSIBLE_SAVING = 0.01

Name = TypeVar("Name")
Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class BaselineTiming(Result):
    """A policy's time against the user's own code, which took turns with it on the same inputs."""

    seconds: float
    speedup: float  # the baseline, over the policy
    speedup_range: tuple[float, float]
    realised_saving: float | None  # as a Timing's, with this speed-up


@dataclass(frozen=True)
class Rival(Result):
    """Another way to run an export's model, which took turns with it."""

    name: str
    batch_size: int
    seconds: float  # for one row
    speedup: float  # the rival's time, over the export's
    speedup_range: tuple[float, float]


@dataclass(frozen=True)
class Timing(Result):
    """A policy's time against full depth. Times are medians, in seconds, for all the rows."""

    speedup: float  # full depth without signals, over the policy
    ceiling: float  # an estimate of the speed-up that the skipped loops could give
    realised_saving: float | None  # (1 - 1/speedup) / (1 - 1/ceiling)
    speedup_range: tuple[float, float]  # the least and the greatest among the repeats
    full_seconds: float
    policy_seconds: float
    loop_seconds: float  # L, one loop over all the rows
    fixed_seconds: float  # F, everything outside the loops
    mean_depth: float
    token_weighted_depth: float
    loops: int
    rows: int
    repeats: int
    hardware: str
    baseline: BaselineTiming | None = optional()
    # A job's timing also says what was timed.
    policy: str | None = optional()
    certified: bool | None = optional()
    batch_size: int | None = optional()
    baseline_name: str | None = optional()
    rivals: tuple[Rival, ...] | None = optional()
    readouts: "Mapping[str, Timing] | None" = optional()  # each at its uncertified operating point


@dataclass
class Stopwatch:
    """Adds up the time of the work that it runs, waiting for the device before and after."""

    device: torch.device
    seconds: float = 0.0

    def run(self, work: Callable[..., Outcome], *arguments: Any) -> Outcome:
        synchronize(self.device)
        start = time.perf_counter()
        outcome = work(*arguments)
        synchronize(self.device)
        self.seconds += time.perf_counter() - start
        return outcome


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    stopwatch = Stopwatch(device)
    stopwatch.run(work)
    return stopwatch.seconds


def interleave(
    sides: Mapping[Name, Callable[[], object]],
    repeats: int,
    device: torch.device,
    advance: Advance | None = None,
) -> dict[Name, list[float]]:
    """Each side's seconds. They take turns, in alternating order, so that drift falls on all alike."""
    seconds: dict[Name, list[float]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in list(sides)[:: -1 if repeat % 2 else 1]:
            seconds[name].append(seconds_of(sides[name], device))
            if advance:
                advance(1)
    return seconds


def check_timing(rows: int, repeats: int) -> None:
    if not rows or repeats < 1:
        raise InputError("timing needs at least one input and one repeat")


def time_policies(
    model: LoopedModel,
    batches: Batches,
    policies: Sequence[LivePolicy],
    *,
    device: torch.device,
    repeats: int,
    work: Callable[[int], float] = float,
    baseline: Callable[[], object] | None = None,
) -> list[Timing]:
    """Time policies in turns with full depth and any `baseline`. `work` is a depth's, where loops differ."""
    check_timing(len(batches), repeats)
    full_depth = LivePolicy.fixed(model.loops)
    # Equal policies share their runs, so that full depth is never timed against itself.
    policies = [each if each.readout else LivePolicy.fixed(each.cap) for each in policies]
    distinct = list(dict.fromkeys([full_depth, *policies]))
    runs = [partial(run, model, batches, each) for each in distinct]
    # The first run of each side is its warm-up. The fraction of time inside the loops comes from a run
    # of its own, because timing each step stalls a GPU.
    exits = [side() for side in runs]
    sides: list[Callable[[], object]] = [*runs]
    for side in sides * (WARM_UP_CALLS if device.type == "cuda" else 0):
        side()  # a CUDA graph is captured only once its shapes have recurred this often
    if baseline:
        sides.append(torch.inference_mode()(lambda: baseline()))
        sides[-1]()
    in_loops = Stopwatch(device)
    total = seconds_of(partial(run, _Clocked(model, in_loops), batches, full_depth), device)
    with progress("timing", repeats * len(sides)) as advance:
        seconds = list(interleave(dict(enumerate(sides)), repeats, device, advance).values())
    of_baseline = seconds.pop() if baseline else None
    shared: dict[str, Any] = {"looping": in_loops.seconds / total, "tokens": batches.tokens, "device": device}
    work_to = np.array([work(depth) for depth in range(1, model.loops + 1)])
    done = [work_to[each.depths - 1] if each.reported_work is None else each.work for each in exits]
    shared |= {"loops": model.loops, "full_work": float(np.average(done[0], weights=batches.tokens))}
    return [
        summarise_timing(seconds[0], seconds[at], of_baseline, depths=exits[at].work, work=done[at], **shared)
        for at in map(distinct.index, policies)
    ]


def summarise_timing(
    at_full_depth: list[float],
    under_policy: list[float],
    of_baseline: list[float] | None,
    *,
    looping: float,
    loops: int,
    full_work: float,
    work: NDArray,
    depths: NDArray,
    tokens: NDArray[np.int64],
    device: torch.device,
) -> Timing:
    """From each side's seconds, full depth's share of time in the loops, and each row's `work` [N]."""
    full = statistics.median(at_full_depth)
    loop = full * looping / full_work
    fixed = full * (1 - looping)
    ceiling = full / (fixed + float(np.average(work, weights=tokens)) * loop)
    own = speedup_over(at_full_depth, under_policy, ceiling)
    return Timing(
        speedup=own.speedup,
        ceiling=ceiling,
        realised_saving=own.realised_saving,
        speedup_range=own.speedup_range,
        full_seconds=full,
        policy_seconds=statistics.median(under_policy),
        loop_seconds=loop,
        fixed_seconds=fixed,
        mean_depth=float(depths.mean()),
        token_weighted_depth=float(np.average(depths, weights=tokens)),
        loops=loops,
        rows=len(depths),
        repeats=len(under_policy),
        hardware=describe(device),
        baseline=speedup_over(of_baseline, under_policy, ceiling) if of_baseline else None,
    )


def speedup_over(slow: list[float], fast: list[float], ceiling: float) -> BaselineTiming:
    """From two sides' seconds in each repeat, and the speed-up that the skipped loops could give."""
    speedup = statistics.median(slow) / statistics.median(fast)
    ratios = np.divide(slow, fast)
    possible = 1 - 1 / ceiling
    realised = (1 - 1 / speedup) / possible if possible >= LEAST_POSSIBLE_SAVING else None
    return BaselineTiming(
        statistics.median(slow), speedup, (float(ratios.min()), float(ratios.max())), realised
    )


class _Clocked:
    """A model whose steps are timed."""

    def __init__(self, model: LoopedModel, stopwatch: Stopwatch) -> None:
        self.loops = model.loops
        self.step = partial(stopwatch.run, model.step)
        self.start = model.start
        self.observe = model.observe
        self.select = model.select
