"""One model's records, analysed into JSON. Nothing here knows what made the records."""

import numpy as np

import haltwise as hw
from haltwise.analysis.compare import Frontier, Measures
from haltwise.analysis.fit_gate import fit_gates
from haltwise.analysis.frontiers import at_exit
from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories, concatenate
from haltwise.experiments.plan import AnalysisSettings
from haltwise.utils.storage import Json


def analyse_records(
    validation: Trajectories, test: Trajectories, harder: Trajectories | None, settings: AnalysisSettings
) -> tuple[Json, Policy | None]:
    """The comparison, the evidence and the calibrated policy. With one loop there is no policy."""
    refit = (
        settings.fit_gates and test.loops > 1 and validation.hidden is not None and test.hidden is not None
    )
    comparison = hw.compare(
        validation,
        test,
        gates=fit_gates(validation) if refit else (),
        targets=settings.targets,
        max_drop=settings.max_drop,
    )
    # Fitted gates are not candidates: they would take half of the rows from the certificate.
    policy = (
        hw.calibrate(
            validation, max_drop=settings.max_drop, confidence=settings.confidence, certify=settings.certify
        )
        if test.loops > 1
        else None
    )
    content = {
        "loops": test.loops,
        "validation_rows": len(validation),
        "test_rows": len(test),
        "targets": list(settings.targets),
        "best_readout": comparison.best_readout,
        "frontiers": {name: _frontier(frontier) for name, frontier in comparison.frontiers.items()},
        "evidence": hw.evidence(test, policy=policy).to_json(),
        "harder": None if harder is None else _harder(test, harder),
        "policy": None if policy is None else _policy(policy, test),
    }
    return content, policy


def diagnose_records(
    validation: Trajectories,
    test: Trajectories,
    *,
    reference: tuple[Trajectories, Trajectories] | None = None,
) -> Json:
    diagnosis = hw.diagnose(validation, test, reference=reference).to_json()
    diagnosis["nulls"] = diagnosis.pop("evidence")["nulls"]  # the analysis has the rest
    return diagnosis


def _frontier(frontier: Frontier) -> Json:
    """The points as columns, shallowest first."""

    def columns(measures: list[Measures]) -> Json:
        rows = [each.to_json() for each in measures]
        names = ["depth", "accuracy"] + ["perplexity"] * (rows[-1]["perplexity"] is not None)
        return {name: [row[name] for row in rows] for name in names}

    stored, points = frontier.to_json(), frontier.points
    del stored["points"]
    return stored | {
        "threshold": [point.threshold for point in points],
        "validation": columns([point.validation for point in points]),
        "test": columns([point.test for point in points]),
    }


def _harder(test: Trajectories, harder: Trajectories) -> Json:
    """Its ordering starts at the hardest trained level, so that the step out of the range counts."""
    found = hw.evidence(harder).to_json()
    if test.difficulty is None or harder.difficulty is None:
        return found
    edge = test._without("logits", "hidden").take(test.difficulty == test.difficulty.max())
    return found | {"ordering": dict(hw.evidence(concatenate([edge, harder])).ordering)}


def _policy(policy: Policy, test: Trajectories) -> Json:
    depths = policy.depths(test)
    accuracy = float(at_exit(test.correct, depths).mean())
    return {
        "readout": policy.name,
        "calibration": policy.calibration,
        "test": {
            "accuracy": accuracy,
            "drop": float(test.correct[:, -1].mean()) - accuracy,
            "depth": float(depths.mean()),
            "token_depth": float(np.average(depths, weights=test.tokens)),
        },
    }
