"""An evaluation's two records, analysed into JSON and a policy."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

import haltwise as hw
from haltwise.analysis.frontiers import Tuner
from haltwise.analysis.statistics import Groups
from haltwise.core.policy import Policy
from haltwise.core.readouts import PAPER
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.evaluation.settings import Evaluation
from haltwise.experiments.plan import AnalysisSettings
from haltwise.experiments.results.frontiers import TOLERANCE
from haltwise.experiments.results.records import analyse_records, diagnose_records
from haltwise.utils.storage import Json

METRICS = {"none": "acc", "characters": "acc_norm"}  # lm-evaluation-harness's names


def analyse(validation: Trajectories, test: Trajectories, settings: Evaluation) -> tuple[Json, Policy]:
    """Without labels, every accuracy is the agreement with full depth."""
    rates = {"max_drop": settings.max_drop, "confidence": settings.confidence}
    labelled = validation.labelled and test.labelled
    judged = (validation, test) if labelled else (_self_labelled(validation), _self_labelled(test))
    # The diagnosis refits gates; the paper's table and figure have none.
    content, policy = analyse_records(*judged, None, AnalysisSettings.parse(rates | {"fit_gates": False}))
    if policy is None or not labelled:  # the certificate must not speak of labels that there never were
        unlabelled = validation._without("labels", "correct", "loss")
        policy = hw.calibrate(unlabelled, max_drop=settings.max_drop, confidence=settings.confidence)
        content["policy"]["calibration"] = policy.calibration
    del content["harder"]
    return {
        "labelled": labelled,
        "metric": METRICS[test.origin.normalisation or "none"] if labelled else "agreement",
        "accuracy": float(test.correct[:, -1].mean()) if labelled else None,
        **_both_metrics(test, labelled),
        "max_drop": settings.max_drop,
        "table": _table_row(content),
        "lead_over_gate": _lead_over_gate(*judged),
        "diagnosis": diagnose_records(*judged),
        **content,
    }, policy


def _self_labelled(record: Trajectories) -> Trajectories:
    """With the answers at full depth as its labels."""
    labels, logits = record.predictions[:, -1].astype(np.int64), record._columns["logits"]
    loss = logsumexp(logits, axis=-1) - logits[np.arange(len(record)), :, labels]
    return replace(
        record, _columns={**record._columns, "labels": labels, "correct": record.agrees, "loss": loss}
    )


def _both_metrics(test: Trajectories, labelled: bool) -> Json:
    """At the last depth, whichever of the two the readouts saw."""
    sums, lengths = test._columns["choice_sums"][:, -1], test._columns["choice_lengths"]
    scores = {"acc": sums, "acc_norm": sums / lengths.clip(min=1).astype(np.float32)}
    return {
        name: float((each.argmax(-1) == test.labels).mean()) if labelled else None
        for name, each in scores.items()
    }


def _table_row(content: Json) -> Json:
    """The paper's Table 3: uncertified operating points on test data, with paired intervals."""
    row: Json = {}
    for role, name in {"gate": "gate", "best": content["best_readout"], "fixed": "fixed"}.items():
        frontier = content["frontiers"].get(name)
        row[role] = frontier and {
            "readout": name,
            **{key: frontier["operating_point"][key] for key in ("threshold", "max_depth")},
            **{key: frontier["operating_point"]["test"][key] for key in ("accuracy", "depth", "cost")},
            "validation_cost": frontier["operating_point"]["validation"]["cost"],
            **{key: frontier[key] for key in ("against_full_depth", "against_gate")},
        }
    return row


def _lead_over_gate(validation: Trajectories, test: Trajectories) -> Json | None:
    """The test accuracy of the best of the paper's readouts, less the gate's, at one mean depth.

    Table 3's two points differ in depth as well as in accuracy, so neither need dominate. Here both are
    tuned on validation data to the least depth at which a readout comes within the tolerance of full depth.
    As in the diagnosis, the gate has no say in that depth, or one that never exits would hide its fault.
    """
    if "gate" not in validation.readouts:
        return None
    others = [name for name in validation.readouts if name in PAPER and name != "gate"]
    gate, rivals = Tuner(validation, ["gate"], []), Tuner(validation, others, [])
    budget = rivals.depth_needed(TOLERANCE)
    best = rivals.best(budget)
    chances = best.exit_chances(test) - gate.best(budget).exit_chances(test)
    lead = Groups(test.groups).interval((chances * test.correct).sum(1))
    return {"readout": best.readout, "budget": budget, **lead.to_json()}
