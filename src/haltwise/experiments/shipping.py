"""The certificate of what an export ships: the policy's own if that covers it, and otherwise a new one."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from haltwise.analysis.calibrate import calibrate
from haltwise.analysis.losses import AgainstOption, Reference
from haltwise.analysis.splits import rows_for_validation
from haltwise.core.arrays import as_ids
from haltwise.core.certificate import Calibration
from haltwise.core.coverage import check_certificate, withdrawn
from haltwise.core.labels import Labels
from haltwise.core.policy import Policy, checked, fitted_gates, live_readout
from haltwise.core.scope import Scope
from haltwise.core.trajectories import Trajectories, rows_fingerprint, scope_of
from haltwise.experiments.folder import RUN, RunFolder
from haltwise.experiments.privacy import saved_validation_texts
from haltwise.experiments.references import is_against, kept_reference
from haltwise.experiments.sources.trained import stored_settings
from haltwise.inference.export.exportable import Exportable
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.runner import Runner
from haltwise.tasks.base import Dataset
from haltwise.tasks.classification import Classification
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import Json

PROBED_ROWS = 32
ROUNDING = 1e-3  # of the largest logit; 16 bits round more coarsely


class Terms(NamedTuple):
    """What the user asks of an export's certificate, beyond what the policy has."""

    task: Path | None  # rows to certify on
    limits: Json  # `calibrate`'s options, such as max_class_drop
    against: AgainstOption | None
    force: bool


@dataclass
class Shipment:
    """A model that is about to be exported, and the folder of its run if it has one."""

    model: Exportable
    folder: RunFolder | None
    int8: bool
    given_rows: Dataset | None = None  # those of --task

    @property
    def runner(self) -> Runner:
        """In float32."""
        return self.model.runner

    @property
    def dtype(self) -> str:
        return "int8" if self.int8 else "float32"

    @cached_property
    def validation(self) -> Trajectories | None:
        """The run's validation record, if that is of this model."""
        file = self.folder.record("validation") if self.folder else None
        record = Trajectories.load(file) if file and file.is_file() else None
        return None if record is None or scope_of(record).conflicts(self.runner.scope()) else record

    @cached_property
    def kept_rows(self) -> Dataset | None:
        """The rows of that record."""
        record = self.validation
        folder = self.folder
        if record is None or folder is None:
            return None
        has_texts = folder.validation_texts.exists()
        texts = saved_validation_texts(folder) if has_texts else _texts_from_the_training_file(folder, record)
        if len(texts) != len(record):
            return None
        labels = Labels(record.labels if record.labelled else None, record.class_names)
        source = record.origin.model_dump(include={"task", "split", "seed", "labels_from"})
        return Dataset(inputs=texts, labels=labels, ids=record.ids, groups=record.groups, source=source)

    def float_record(self, data: Dataset) -> Trajectories:
        return self.runner.recording(data).run()

    def record(self, data: Dataset, policy: Policy, floats: Trajectories | None = None) -> Trajectories:
        """These rows in the arithmetic that ships, with the policy's signal."""
        readout = live_readout(policy)
        if self.int8:
            record = self.model.quantised(readout.reads if readout else "logits").recording(data).run()
        else:
            record = floats or self.float_record(data)
        return record.with_signals([readout] if readout and not fitted_gates(readout) else [])

    def was_recorded_in_float32(self) -> bool:
        """Whether the model gives its validation record again. An older record does not name its dtype."""
        assert self.kept_rows and self.validation and self.validation.logits is not None
        rows = np.arange(min(len(self.validation), PROBED_ROWS))
        stored = self.validation.logits[rows]
        now = self.float_record(self.kept_rows.take(rows)).logits
        assert now is not None
        return bool(np.abs(stored - now).max() <= ROUNDING * np.abs(stored).max())


def _texts_from_the_training_file(folder: RunFolder, record: Trajectories) -> list:
    """For a run from before runs kept them. A row is known by its id, and its group by its text."""
    if not (folder.path / RUN.manifest).exists():
        return []
    task = stored_settings(folder).task
    if not isinstance(task, Classification) or not Path(task.path).is_file():
        return []
    data = task.read()
    text_of = dict(zip(zip(as_ids(data.ids), as_ids(data.groups), strict=True), data.inputs, strict=True))
    return [text_of[row] for row in zip(record.ids, record.groups, strict=True) if row in text_of]


def policy_to_ship(shipment: Shipment, policy: Policy, terms: Terms) -> Policy:
    """The policy with a certificate that is true of the export, or with none."""
    # An encoder needs no examples, so its rows can only be meant for a certificate.
    given = shipment.given_rows
    is_for_a_certificate = given is not None and isinstance(shipment.runner.inputs, TextInputs)
    is_asked = bool(is_for_a_certificate or terms.limits or terms.against is not None)
    if terms.force and is_asked:
        raise InputError("--force exports the policy as it is, so give it no rows or limits to certify with")
    if given and is_asked:
        return _certified_again(shipment, policy, terms, given, shipment.float_record(given))
    # This refuses another model's policy.
    here = checked(
        policy,
        replace(shipment.runner.scope(unit=shipment.runner.inputs.unit), dtype=shipment.dtype),
        force=terms.force,
    )
    claim = policy.certificate
    has_promise = isinstance(claim, Calibration) and claim.method not in ("uncertified", "mean depth")
    reason = _uncovered(shipment, claim) if isinstance(claim, Calibration) else None
    if not is_asked and not (reason and has_promise and not terms.force):
        return replace(here, certificate=withdrawn(claim, reason)) if claim and reason else here
    if given:
        return _certified_again(shipment, policy, terms, given, shipment.float_record(given))
    data = shipment.kept_rows
    stored = shipment.validation
    if data is None or stored is None or (has_promise and not _is_from(claim, stored)):
        lack = (
            "there are no kept validation rows" if data is None else "it was not calibrated on the run's rows"
        )
        raise InputError(
            f"the policy must be certified again, because {reason or 'its limits have changed'}, but {lack}. "
            "Give rows like those that you will serve with --task, or export it uncertified with --force"
        )
    # A fitted gate knows its own rows only in the record that it was fitted on.
    rows = rows_for_validation(stored, fitted_gates(policy.readout))
    floats = stored if shipment.was_recorded_in_float32() else shipment.float_record(data)
    floats = replace(floats, origin=shipment.runner.origin(data))
    if isinstance(terms.against, Trajectories) and len(terms.against) == len(stored):
        terms = terms._replace(against=terms.against.take(rows))
    kept = shipment.folder and kept_reference(shipment.folder)
    if terms.against is None and kept and is_against(policy, kept):
        terms = terms._replace(against=replace(kept, answers=kept.answers[rows]))
    return _certified_again(shipment, policy, terms, data.take(rows), floats.take(rows))


def _uncovered(shipment: Shipment, claim: Calibration) -> str | None:
    """Why a certificate that does not refuse this model still does not cover its export."""
    scope = claim.scope
    if scope.model is None:
        return "it names no model"
    if scope.dtype is None and not shipment.int8:
        is_own = shipment.kept_rows and shipment.validation and _is_from(claim, shipment.validation)
        is_other = is_own and not shipment.was_recorded_in_float32()
        return "it was calibrated in bfloat16 or another dtype than float32" if is_other else None
    if scope.dtype != shipment.dtype:
        return f"it was calibrated in {scope.dtype or 'floats'}, and the export is in {shipment.dtype}"
    return None


def _is_from(claim: object, record: Trajectories) -> bool:
    """Whether a certificate is from these rows. An older one knows them only by their task and split."""
    assert isinstance(claim, Calibration)
    if claim.rows_fingerprint:
        return claim.rows_fingerprint == rows_fingerprint(record) and claim.origin.model is not None
    return claim.origin == record.origin


def _certified_again(
    shipment: Shipment, policy: Policy, terms: Terms, data: Dataset, floats: Trajectories
) -> Policy:
    """A new threshold for the policy's readout, under its own limits unless the user gives others."""
    log.info(f"certifying the policy in {shipment.dtype}, on {len(data):,} rows")
    claim = policy.certificate if isinstance(policy.certificate, Calibration) else Calibration()
    limits = {name: getattr(claim, name) for name in ("max_drop", "confidence", "max_class_drop")}
    gates = fitted_gates(policy.readout)
    readout = live_readout(policy)
    made = calibrate(
        shipment.record(data, policy, floats),
        **limits | terms.limits,
        against=_reference(shipment, claim, terms.against, floats),
        readouts=[readout] if readout and not gates else [],
        gates=gates,
        by_position=bool(claim.by_position) if claim.loss else None,
    )
    assert made.certificate
    before = "After quantising to int8: " if shipment.int8 else ""
    if not shipment.int8 and claim.scope.dtype not in (None, "float32"):
        before = f"The run's policy was for {claim.scope.dtype}, so it was calibrated again in float32. "
    return replace(made, certificate=replace(made.certificate, statement=before + made.certificate.statement))


def _reference(
    shipment: Shipment, claim: Calibration, against: AgainstOption | None, floats: Trajectories
) -> AgainstOption:
    """The certificate's own reference. Where that is the model itself, int8 is held to the float model."""
    if isinstance(against, Reference):
        return against
    other = claim.scope.reference
    is_foreign = (claim.against == "record" or other) and other != shipment.runner.fingerprint
    if isinstance(against, Trajectories):
        if is_foreign:
            check_certificate(claim, Scope(reference=against.origin.model))
        return against
    if floats.origin.labels_from:
        return "last"  # which then stands for the classifier that gave the labels
    if against is None and is_foreign:
        raise InputError(
            f"the policy was certified against {claim.reference or 'another model'}; give that model's "
            "record of the same rows with --against, or --against last for the exported model's own full "
            "depth"
        )
    against = against or ("best" if claim.against == "best" else "last")
    if not shipment.int8:
        return against
    name = "the float model"
    depth = floats.loops
    if against == "best":
        best = calibrate(floats, against="best", readouts=[]).certificate
        assert isinstance(best, Calibration) and best.reference_depth
        name = f"the float model at depth {best.reference_depth}"
        depth = best.reference_depth
    return Reference(
        name, floats.predictions[:, depth - 1], fingerprint=floats.origin.model, against="record"
    )
