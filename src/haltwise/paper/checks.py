"""How a statistic, measured on some seeds and priors, is held to its margin."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from haltwise.experiments.summary import Check, Claim, Status

HOLDS: Status = "holds"
FAILS: Status = "does not hold"
INCONCLUSIVE: Status = "inconclusive"
NOT_RUN: Status = "not run"
CONFIDENCE = 0.95  # of each one-sided bound


class Value(NamedTuple):
    """One measurement of a statistic."""

    prior: str
    unit: int | str  # what is independent: a seed, or a benchmark
    value: float | None  # None where the run cannot speak to the claim


def check(statistic: str, values: Iterable[Value], margin: float, unit: str, *, below: bool = False) -> Check:
    """Hold a statistic to its margin, by Student's t bounds over the seeds' means over priors.

    One seed has no spread, so its value alone decides.
    """
    values = list(values)
    by_seed = _means(values, "unit")
    by_prior = _means(values, "prior")
    notes = []
    if left_out := sum(each.value is None for each in values):
        notes.append(f"{left_out} of {len(values)} left out: nothing was learnt, or there is no loop to save")
    found = Check(
        statistic=statistic,
        unit=unit,
        margin=margin,
        side="below" if below else "above",
        seeds=len(by_seed),
        by_prior=by_prior,
        status=INCONCLUSIVE if values else NOT_RUN,
        notes=tuple(notes),
    )
    if not by_seed:
        return found
    count = len(by_seed)
    mean = fmean(by_seed.values())
    sd = stdev(by_seed.values()) if count > 1 else None
    reach = 0 if sd is None else float(stdtrit(count - 1, CONFIDENCE)) * sd / count**0.5
    passes = {(bound > margin) != below for bound in (mean - reach, mean + reach)}
    if others := [prior for prior, value in by_prior.items() if (value > margin) != (mean > margin)]:
        notes.append(f"on the other side of the margin at the prior {'; '.join(others)}")
    status = INCONCLUSIVE if len(passes) > 1 else HOLDS if True in passes else FAILS
    found = replace(found, mean=mean, status=status, notes=tuple(notes))
    return found if sd is None else replace(found, sd=sd, low=mean - reach, high=mean + reach)


def inconclusive(found: Check, why: str) -> Check:
    return replace(found, status=INCONCLUSIVE, notes=(*found.notes, why))


def conclude(name: str, claim: str, paper: str, checks: Sequence[Check]) -> Claim:
    """A claim, which needs all of its checks. Those that were not run are noted, and do not count."""
    statuses = {each.status for each in checks}
    status = next((each for each in (FAILS, INCONCLUSIVE, HOLDS) if each in statuses), NOT_RUN)
    notes = []
    if any(each.seeds == 1 for each in checks):
        notes.append("rests on one seed")
    if status != NOT_RUN and NOT_RUN in statuses:
        notes.append("partly run")
    return Claim(id=name, claim=claim, paper=paper, status=status, notes=tuple(notes), checks=tuple(checks))


def _means(values: Sequence[Value], key: str) -> dict:
    grouped: dict[object, list[float]] = {}
    for each in values:
        if each.value is not None:
            grouped.setdefault(getattr(each, key), []).append(each.value)
    return {name: fmean(group) for name, group in grouped.items()}
