"""The pipeline's analysis stage: from one model's records to its stored results and its policy."""

import numpy as np

from haltwise.analysis.calibrate import calibrate
from haltwise.analysis.certificate import Calibration
from haltwise.analysis.compare import Frontier, Measures, compare
from haltwise.analysis.diagnose import diagnose
from haltwise.analysis.evidence import evidence
from haltwise.analysis.fit_gate import fit_gates
from haltwise.analysis.frontiers import at_exit
from haltwise.analysis.scores import drops, scored, scores, use_positions
from haltwise.analysis.statistics import Groups
from haltwise.core.labels import name_answer
from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories, self_labelled, without
from haltwise.experiments.plan import AnalysisSettings
from haltwise.experiments.summary import (
    Analysis,
    FixedDepth,
    Mistake,
    Points,
    PolicyOnTest,
    PolicyResult,
    StoredDiagnosis,
    StoredFrontier,
)
from haltwise.tasks.base import Dataset
from haltwise.utils.result import convert, from_json

SAME_COST = 1.1  # a fixed depth of up to this many times a policy's is its rival
MOST_EXAMPLES = 20
MOST_CHARACTERS = 400  # of an example's input

Records = tuple[Trajectories, Trajectories]  # validation and test


def analyse_records(
    records: Records,
    settings: AnalysisSettings,
    *,
    data: Dataset | None = None,
    mean_depth: float | None = None,
) -> tuple[Analysis, Policy | None]:
    """The comparison, the evidence and the calibrated policy. `data` has the test record's inputs.

    With one loop there is no policy. Without labels, every accuracy is the agreement with full depth.
    """
    by_position = use_positions(records[0], settings.by_position)
    validation, test = (scored(record, by_position) for record in with_labels(records))
    refit = (
        settings.fit_gates and test.loops > 1 and validation.hidden is not None and test.hidden is not None
    )
    gates = fit_gates(validation) if refit else ()
    comparison = compare(
        validation,
        test,
        gates=gates,
        targets=settings.targets,
        max_drop=settings.max_drop,
        by_position=by_position,
    )
    policy = None
    if test.loops > 1:
        # The certificate must not speak of labels that there never were. Fitted gates are not candidates,
        # because they would take half of the rows from it.
        own = validation if is_labelled(records) else without(validation, "labels", "correct", "loss")
        rates = settings.model_dump(include={"max_drop", "confidence", "certify", "against"})
        policy = calibrate(own, **rates, by_position=by_position, mean_depth=mean_depth)
    frontiers = {name: _stored(frontier) for name, frontier in comparison.frontiers.items()}
    found = {
        "evidence": evidence(test, policy=policy, by_position=by_position),
        "policy": policy and _on_test(policy, validation, test, data),
    }
    return convert(comparison, Analysis, frontiers=frontiers, **found), policy


def diagnose_records(
    records: Records,
    settings: AnalysisSettings,
    policy: Policy | None,
    reference: Records | None = None,
    readout: str | None = None,
) -> StoredDiagnosis:
    by_position = use_positions(records[0], settings.by_position)
    diagnosis = diagnose(
        *with_labels(records),
        reference=reference,
        readout=readout,
        policy=policy,
        refit=settings.fit_gates,
        by_position=by_position,
    )
    return convert(diagnosis, StoredDiagnosis, nulls=diagnosis.evidence.nulls)  # the analysis has the rest


def is_labelled(records: Records) -> bool:
    return all(record.labelled for record in records)


def with_labels(records: Records) -> Records:
    """The records, labelled with their own answers at full depth unless both have labels."""
    return records if is_labelled(records) else (self_labelled(records[0]), self_labelled(records[1]))


def _stored(frontier: Frontier) -> StoredFrontier:
    def columns(measures: list[Measures]) -> Points:
        of_tokens = measures[-1].perplexity is not None
        return Points(
            depth=tuple(each.depth for each in measures),
            accuracy=tuple(each.accuracy for each in measures),
            perplexity=tuple(each.perplexity for each in measures) if of_tokens else None,
        )

    return convert(
        frontier,
        StoredFrontier,
        threshold=tuple(point.threshold for point in frontier.points),
        validation=columns([point.validation for point in frontier.points]),
        test=columns([point.test for point in frontier.points]),
    )


def _on_test(
    policy: Policy, validation: Trajectories, test: Trajectories, data: Dataset | None
) -> PolicyResult:
    depths = policy.depths(test)
    correct, confidence = scores(test), at_exit(test.signal("top1"), depths)
    accuracy, wrong = float(at_exit(correct, depths).mean()), np.flatnonzero(at_exit(drops(test), depths) > 0)
    data = data if data is not None and len(data) == len(test) else None

    def mistake(row: int) -> Mistake:
        mask = None if test.mask is None else test.mask[row]
        label, answer = (
            name_answer(each, test.class_names, mask) if data is None else data.answer(row, each, mask)
            for each in (test.labels[row], test.predictions[row, depths[row] - 1])
        )
        text = None if data is None else data.text(row)
        if text and len(text) > MOST_CHARACTERS:
            text = text[: MOST_CHARACTERS - 1] + "…"
        return Mistake(
            row=row,
            input=text,
            label=label,
            answer=answer,
            depth=int(depths[row]),
            confidence=float(confidence[row]),
        )

    def best_fixed(most: float) -> FixedDepth:
        at = int(scores(validation)[:, : int(most)].mean(0).argmax())
        lead = Groups(test.groups).interval(at_exit(correct, depths) - correct[:, at])
        return FixedDepth(depth=at + 1, accuracy=float(correct[:, at].mean()), lead=lead)

    surest = wrong[np.argsort(-confidence[wrong], kind="stable")][:MOST_EXAMPLES]
    return PolicyResult(
        readout=policy.name,
        calibration=from_json(Calibration, policy.calibration),
        test=PolicyOnTest(
            accuracy=accuracy,
            drop=float(correct[:, -1].mean()) - accuracy,
            depth=float(depths.mean()),
            token_depth=float(np.average(depths, weights=test.tokens)),
            mistakes=len(wrong),
        ),
        best_fixed=best_fixed(test.loops),
        cheap_fixed=best_fixed(SAME_COST * policy.depths(validation).mean()),
        # A token's id means nothing without its text.
        examples=None if test.origin.unit == "token" else tuple(map(mistake, surest.tolist())),
    )
