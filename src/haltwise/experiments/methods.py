"""The methods that give each position a depth, compared at one budget of work.

Validation rows choose each method's settings, the budget, and its rule and threshold. Test rows measure them.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from haltwise.analysis.diagnose import HEADROOM, bottleneck_of, gap_of
from haltwise.analysis.frontiers import TOLERANCE, mixture
from haltwise.analysis.statistics import Interval, spread
from haltwise.analysis.verdict import Gap
from haltwise.core.readouts import FIXED
from haltwise.experiments.results import PositionResults, RunPoints
from haltwise.experiments.summary import Method, Methods
from haltwise.experiments.variants import Experiment, Variant


class Tuned(NamedTuple):
    """A rule within the budget."""

    rule: str
    validation_accuracy: float
    accuracy: float
    error: float


def compare_methods(experiment: Experiment) -> Methods | None:
    """The baseline is the fixed prior that was trained per position, if there is one."""
    by_method: dict[tuple, list[Variant]] = {}
    for variant in experiment.variants:
        if variant.objective and all(run.analysis.positions for run in variant.runs):
            key = variant.method, variant.kind, variant.objective.per_position
            by_method.setdefault(key, []).append(variant)
    if not by_method:
        return None
    chosen = {key: max(variants, key=_area) for key, variants in by_method.items()}
    baseline = chosen.get(("", "fixed", True), next(iter(chosen.values())))
    budget = HEADROOM * fmean(each.own_runs.validation.work[_cheapest(each)] for each in _results(baseline))
    rival = [_best(each, budget) for each in _results(baseline)]
    methods = tuple(_method(each, rival, budget) for each in chosen.values())
    return Methods(budget=budget, baseline=baseline.label, methods=methods)


def _method(variant: Variant, rival: Sequence[Tuned], budget: float) -> Method:
    results = _results(variant)
    own = [_tuned(each, each.own, budget) for each in results]
    best = [_best(each, budget) for each in results]
    readout_gap, trajectory_gap = _gap(best, own), _gap(rival, best)
    curves = [each.own_runs.test for each in results]
    return Method(
        name=variant.label,
        variant=variant.name,
        rule=results[0].own,
        best_rules=tuple(each.rule for each in best),
        own=spread(each.accuracy for each in own),
        best=spread(each.accuracy for each in best),
        readout_gap=readout_gap,
        trajectory_gap=trajectory_gap,
        bottleneck=bottleneck_of(readout_gap, trajectory_gap, cannot_stop=False),
        training_work=fmean(each.training_work for each in results),
        needs=spread(each.own_runs.test.work[_cheapest(each)] for each in results),
        reaches=spread(each.own_runs.test.accuracy[_cheapest(each)] for each in results),
        work=tuple(np.mean([each.work for each in curves], 0).tolist()),
        accuracy=tuple(np.mean([each.accuracy for each in curves], 0).tolist()),
    )


def _results(variant: Variant) -> list[PositionResults]:
    return [run.analysis.positions for run in variant.runs if run.analysis.positions]


def _area(variant: Variant) -> float:
    """Its own rule's validation accuracy, averaged over all budgets, so that none favours the baseline."""
    budgets = range(1, variant.runs[0].analysis.loops + 1)
    return fmean(
        _tuned(each, each.own, budget).validation_accuracy for each in _results(variant) for budget in budgets
    )


def _cheapest(results: PositionResults) -> int:
    """The index of the cheapest threshold at which its own rule stays near its best."""
    points = results.own_runs.validation
    is_near = np.array(points.accuracy) >= max(points.accuracy) - TOLERANCE
    return int(np.where(is_near, points.work, np.inf).argmin())


def _tuned(results: PositionResults, rule: str, budget: float) -> Tuned:
    """Any rule could stop some rows after one loop, so each can meet the budget."""

    def columns(points: RunPoints, fixed: RunPoints) -> list[np.ndarray]:
        return [
            np.r_[getattr(points, name), getattr(fixed, name)[0]] for name in ("work", "accuracy", "error")
        ]

    runs, fixed = results.rules[rule], results.rules[FIXED.name]
    work, tuning, _ = columns(runs.validation, fixed.validation)
    _, accuracy, error = columns(runs.test, fixed.test)
    points, shares = mixture(work, tuning, budget)
    return Tuned(rule, *(float(each[points] @ shares) for each in (tuning, accuracy, error)))


def _best(results: PositionResults, budget: float) -> Tuned:
    rules = dict.fromkeys([results.own, *results.rules])  # its own wins a tie
    return max((_tuned(results, rule, budget) for rule in rules), key=lambda each: each.validation_accuracy)


def _gap(better: Sequence[Tuned], worse: Sequence[Tuned]) -> Gap:
    """The interval covers the seeds and the test rows, as if the two sides had different ones."""
    value = fmean(each.accuracy for each in better) - fmean(each.accuracy for each in worse)
    margin = 0.0 if better == worse else 1.96 * math.hypot(_error(better), _error(worse))
    return gap_of(Interval(value, value - margin, value + margin), TOLERANCE)


def _error(seeds: Sequence[Tuned]) -> float:
    between = (spread(each.accuracy for each in seeds).sd or 0) / math.sqrt(len(seeds))
    return math.hypot(fmean(each.error for each in seeds), between)
