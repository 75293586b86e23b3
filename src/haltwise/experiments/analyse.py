"""A job's analysis: from one model's records to its policy and its stored results."""

from dataclasses import replace

import numpy as np

from haltwise.analysis.calibrate import calibrate
from haltwise.analysis.compare import Frontier, Measures, compare, held_out_losses
from haltwise.analysis.diagnose import diagnose
from haltwise.analysis.evidence import evidence_of
from haltwise.analysis.fit_gate import fit_gates
from haltwise.analysis.frontiers import at_exit, work_at
from haltwise.analysis.losses import Losses, Reference
from haltwise.analysis.metrics import BY_POSITION, choose_metric
from haltwise.analysis.outcome import Promise, outcome
from haltwise.analysis.statement import statement
from haltwise.analysis.statistics import Groups, Interval
from haltwise.analysis.verdict import Verdict
from haltwise.core.certificate import Calibration
from haltwise.core.labels import name_answer
from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories, mean_work, self_labelled, untrained_rows, without
from haltwise.experiments.results import (
    Analysis,
    FixedDepth,
    Mistake,
    Points,
    PolicyOnTest,
    PolicyResult,
    StoredFrontier,
)
from haltwise.experiments.settings import AnalysisSettings
from haltwise.tasks.base import Dataset
from haltwise.utils.result import convert

SAME_COST = 1.1  # a fixed depth of up to this many times a policy's is its rival
MOST_EXAMPLES = 20
MOST_CHARACTERS = 400  # of an example's input

Records = tuple[Trajectories, Trajectories]  # validation and test


def certify_record(
    records: Records, settings: AnalysisSettings, reference: Reference | None = None
) -> Policy:
    """The policy from the validation record. It must not speak of labels that the test record lacks."""
    validation = records[0] if is_labelled(records) else without(records[0], "labels", "correct", "loss")
    by_position = _is_by_position(records, settings)
    return calibrate_record(validation, settings.model_copy(update={"by_position": by_position}), reference)


def calibrate_record(
    validation: Trajectories, settings: AnalysisSettings, reference: Reference | None, *, share: float = 1
) -> Policy:
    """The policy of a model. Where these rows test several, each has a `share` of the chance of error.

    Fitted gates would take half of the rows, so none is tried.
    """
    options = settings.model_dump(exclude={"targets", "fit_gates", "positions"})
    options["against"] = reference or settings.against
    if share == 1:
        return calibrate(validation, **options)
    options["confidence"] = 1 - (1 - settings.confidence) * share
    policy = calibrate(validation, **options)
    assert isinstance(policy.certificate, Calibration)
    found = replace(policy.certificate, confidence=settings.confidence)
    return replace(policy, certificate=replace(found, statement=statement(found)))


def analyse_records(
    records: Records,
    settings: AnalysisSettings,
    policy: Policy | None,
    data: Dataset | None = None,
    *,
    reference: Reference | None = None,
    refits: bool = True,
) -> Analysis:
    """The comparison, the evidence and the policy's test results. `data` has the test record's inputs.

    `reference` has another model's answers to those.
    Without labels, every accuracy is the agreement with full depth.
    """
    by_position = _is_by_position(records, settings)
    validation, test = held_out_losses(*with_labels(records), by_position)
    has_hidden = validation.record.hidden is not None and test.record.hidden is not None
    refits = refits and settings.fit_gates and has_hidden and test.record.loops > 1
    comparison = compare(
        validation.record,
        test.record,
        gates=fit_gates(validation.record) if refits else (),
        targets=settings.targets,
        max_drop=settings.max_drop,
        by_position=by_position,
    )
    if data is not None and len(data) != len(records[1]):  # its rows are texts, and the record's are tokens
        data = None
    on_test = policy and _on_test(policy, validation, test, untrained_rows(records[1]), data)
    if policy and on_test and reference:
        paired = Losses.of(records[1], test.metric, reference).held_out()
        on_test = replace(on_test, test=_against(policy, paired, on_test.test))
    return convert(
        comparison,
        Analysis,
        max_drop=None,
        step=test.record.origin.step,
        unit=test.record.origin.unit or "example",
        labelled=test.has_labels,
        frontiers={name: _stored(frontier) for name, frontier in comparison.frontiers.items()},
        evidence=evidence_of(test, policy),
        policy=on_test,
    )


def diagnose_records(
    records: Records,
    settings: AnalysisSettings,
    policy: Policy | None,
    reference: Records | None = None,
    readout: str | None = None,
) -> Verdict:
    """The diagnosis without its evidence, which the analysis has."""
    diagnosis = diagnose(
        *with_labels(records),
        reference=reference and with_labels(reference),
        readout=readout,
        policy=policy,
        refit=settings.fit_gates,
        by_position=_is_by_position(records, settings),
    )
    return convert(diagnosis, Verdict)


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


def _is_by_position(records: Records, settings: AnalysisSettings) -> bool:
    return choose_metric(records[0], settings.by_position) is BY_POSITION


def _on_test(
    policy: Policy, validation: Losses, test: Losses, rows: np.ndarray, data: Dataset | None
) -> PolicyResult:
    """`rows` has the place in the test record of each of these rows."""
    calibration = policy.certificate
    record = test.record
    assert isinstance(calibration, Calibration)
    depths = policy.depths(record)
    groups = Groups(record.groups)
    kept = at_exit(test.scores, depths)
    lost = at_exit(test.drops, depths)
    confidence = at_exit(record.signal("top1"), depths)
    wrong = np.flatnonzero(lost > 0)

    def mistake(at: int) -> Mistake:
        row = int(rows[at])
        mask = None if record.mask is None else record.mask[at]
        label, answer = (
            name_answer(each, record.class_names, mask) if data is None else data.answer(row, each, mask)
            for each in (record.labels[at], record.predictions[at, depths[at] - 1])
        )
        text = None if data is None else data.text(row)
        if text and len(text) > MOST_CHARACTERS:
            text = text[: MOST_CHARACTERS - 1] + "…"
        depth = int(depths[at])
        sureness = float(confidence[at])
        return Mistake(row=row, input=text, label=label, answer=answer, depth=depth, confidence=sureness)

    def best_fixed(most: float) -> FixedDepth:
        affordable = max(np.count_nonzero(mean_work(validation.record) <= most), 1)
        at = int(validation.scores[:, :affordable].mean(0).argmax())
        lead = groups.interval(kept - test.scores[:, at])
        return FixedDepth(depth=at + 1, accuracy=float(test.scores[:, at].mean()), lead=lead)

    surest = wrong[np.argsort(-confidence[wrong], kind="stable")][:MOST_EXAMPLES]
    seen = outcome(policy, test, Promise(calibration.max_drop, calibration.confidence))
    return PolicyResult(
        readout=policy.name,
        calibration=replace(calibration, loaded_as=None),
        test=PolicyOnTest(
            accuracy=float(kept.mean()),
            drop=float(test.scores[:, -1].mean() - kept.mean()),
            depth=seen.depth,
            token_depth=seen.token_depth,
            mistakes=len(wrong),
            accuracy_interval=_as_fraction(groups.interval(kept)),
            drop_interval=None if calibration.against else groups.interval(lost),
            worst_classes=seen.worst_classes,
        ),
        best_fixed=best_fixed(np.inf),
        cheap_fixed=best_fixed(
            SAME_COST * work_at(validation.record, policy.depths(validation.record)).mean()
        ),
        # A token or a candidate means nothing without its text.
        examples=None
        if record.origin.unit in ("token", "candidate")
        else tuple(map(mistake, surest.tolist())),
    )


def _against(policy: Policy, test: Losses, found: PolicyOnTest) -> PolicyOnTest:
    """With the figures that compare it with another model."""
    depths = policy.depths(test.record)
    drop = Groups(test.record.groups).interval(at_exit(test.drops, depths))
    if test.has_labels:
        return replace(found, drop_interval=drop, reference_accuracy=float(test.reference_scores.mean()))
    return replace(found, drop_interval=drop, reference_agreement=float(at_exit(test.scores, depths).mean()))


def _as_fraction(found: Interval) -> Interval:
    return replace(found, low=max(found.low, 0), high=min(found.high, 1))
