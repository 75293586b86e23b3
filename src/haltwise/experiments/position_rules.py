"""Every rule that could stop one model's positions, measured by real runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np

from haltwise.analysis.statistics import Groups
from haltwise.core.policy import Policy
from haltwise.core.positions import RANDOM, can_freeze, position_readout
from haltwise.core.readouts import FIXED
from haltwise.experiments.calibrate_positions import PROBABILITIES, RealRun, RealRuns
from haltwise.experiments.results import LogEntry, PositionResults, RuleRuns, RunPoints, TextSample
from haltwise.experiments.settings import RunSettings
from haltwise.inference.engine import LivePolicy
from haltwise.utils.progress import progress

WHOLE_ROWS = "top1, for whole rows"
ROUTER = "its router"
SAMPLES = 6

Trial = tuple[LivePolicy, Any]  # with a variant of the model to run, or None


def compare_rules(validation: RealRuns, test: RealRuns, rule: str, work: float) -> PositionResults:
    """`rule` is the objective's. A model with `other_routes` has a router of its own instead."""
    module = validation.runner.backend.module
    rules = _rules(module, rule, reads_signals=validation.runner.inputs.readouts is None)
    measured = {}
    with progress("comparing rules", len(rules)) as advance:
        for name, trials in rules.items():
            tuning, testing = (_points(split, starmap(split.run, trials)) for split in (validation, test))
            measured[name] = RuleRuns(validation=tuning, test=testing)
            advance(1)
    own = ROUTER if ROUTER in rules else rule if rule in rules else WHOLE_ROWS
    return PositionResults(own=own, rules=measured, training_work=work)


def with_policy(
    found: PositionResults, policy: Policy, test: RealRuns, *, show_texts: bool
) -> PositionResults:
    """With what a certified policy does on the test rows."""
    assert policy.certificate
    run = test.run(test.runner.resolve(policy))
    samples = []
    if show_texts and run.exits.position_depths is not None:
        for row, depths in enumerate(run.exits.position_depths[:SAMPLES].tolist()):
            pieces = tuple(f"{symbol} " for symbol in test.data.text(row).split())
            samples.append(TextSample(prompt="", pieces=pieces, depths=tuple(depths[: len(pieces)])))
    certified = _points(test, [run])
    return replace(found, statement=policy.certificate.statement, certified=certified, samples=tuple(samples))


def training_work(entries: Sequence[LogEntry], settings: RunSettings) -> float:
    """The loops that all training rows ran, as the log reports them or else as the objective plans."""
    planned = sum(settings.objective.reach(settings.model.loops))
    steps = np.diff([0, *(entry.step for entry in entries)])
    return float(settings.train.batch * steps @ [each.work[-1] if each.work else planned for each in entries])


def _rules(module: Any, rule: str, *, reads_signals: bool) -> dict[str, list[Trial]]:
    full = LivePolicy.fixed(module.loops)

    def swept(name: str, *, per_position: bool) -> list[Trial]:
        thresholds = (np.inf, *PROBABILITIES[::2])
        return [
            (LivePolicy(position_readout(name), each, module.loops, per_position), None)
            for each in thresholds
        ]

    rules: dict[str, list[Trial]] = {
        FIXED.name: [(LivePolicy.fixed(depth), None) for depth in range(1, module.loops + 1)]
    }
    if reads_signals:
        rules[WHOLE_ROWS] = swept("top1", per_position=False)
    if can_freeze(module):
        names = dict.fromkeys(name for name in (rule, "top1", RANDOM.name) if name != FIXED.name)
        rules |= {name: swept(name, per_position=True) for name in names}
    if hasattr(module, "other_routes"):
        routes = {ROUTER: None} | module.other_routes()
        rules |= {name: [(full, variant)] for name, variant in routes.items()}
    return rules


def _points(runs: RealRuns, results: Iterable[RealRun]) -> RunPoints:
    record = runs.losses.record
    groups = Groups(record.groups)
    weights = record.tokens if runs.losses.metric.is_fractional else None
    work = []
    accuracy = []
    error = []
    for scores, exits in results:
        work.append(runs.mean_work(exits.work))
        accuracy.append(float(np.average(scores, weights=weights)))
        error.append(float(groups.means(scores).std() / np.sqrt(len(groups))))
    return RunPoints(work=tuple(work), accuracy=tuple(accuracy), error=tuple(error))
