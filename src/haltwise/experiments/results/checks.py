"""How a statistic, measured on some seeds and priors, is held to its margin."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from haltwise.utils.storage import Json

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
CONFIDENCE = 0.95  # of each one-sided bound


class Value(NamedTuple):
    prior: str
    seed: int
    value: float | None  # None where the run cannot speak to the claim


def check(statistic: str, values: Iterable[Value], margin: float, unit: str, *, below: bool = False) -> Json:
    """Each seed gives its mean over priors. Student's t bounds over seeds must clear the margin.

    One seed has no spread, so its value alone decides.
    """
    values = list(values)
    by_seed, by_prior = _means(values, "seed"), _means(values, "prior")
    found = {"statistic": statistic, "unit": unit, "margin": margin, "side": "below" if below else "above"}
    found |= {
        "seeds": len(by_seed),
        "by_prior": by_prior,
        "mean": None,
        "sd": None,
        "low": None,
        "high": None,
    }
    notes = []
    if left_out := sum(each.value is None for each in values):
        notes.append(f"{left_out} of {len(values)} left out: nothing was learnt, or there is no loop to save")
    if not by_seed:
        return found | {"status": INCONCLUSIVE if values else NOT_RUN, "notes": notes}
    count, mean = len(by_seed), fmean(by_seed.values())
    sd = stdev(by_seed.values()) if count > 1 else None
    reach = 0 if sd is None else float(stdtrit(count - 1, CONFIDENCE)) * sd / count**0.5
    passes = {(bound > margin) != below for bound in (mean - reach, mean + reach)}
    status = INCONCLUSIVE if len(passes) > 1 else HOLDS if True in passes else FAILS
    if others := [prior for prior, value in by_prior.items() if (value > margin) != (mean > margin)]:
        notes.append(f"on the other side of the margin at the prior {'; '.join(others)}")
    bounds = {} if sd is None else {"sd": sd, "low": mean - reach, "high": mean + reach}
    return found | {"mean": mean, **bounds, "status": status, "notes": notes}


def conclude(checks: Sequence[Json]) -> Json:
    """A claim needs all of its parts. Parts that were not run are named, and do not count."""
    statuses = {each["status"] for each in checks}
    status = next((each for each in (FAILS, INCONCLUSIVE, HOLDS) if each in statuses), NOT_RUN)
    notes = []
    if any(each["seeds"] == 1 for each in checks):
        notes.append("rests on one seed")
    if status != NOT_RUN and NOT_RUN in statuses:
        notes.append("partly run")
    return {"status": status, "notes": notes, "checks": list(checks)}


def _means(values: Sequence[Value], key: str) -> dict:
    grouped: dict[object, list[float]] = {}
    for each in values:
        if each.value is not None:
            grouped.setdefault(getattr(each, key), []).append(each.value)
    return {name: fmean(group) for name, group in grouped.items()}
