"""`haltwise.audit`, which tests a policy on a record, or an export on new inputs."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from haltwise.analysis.audit import Audit, audit_record
from haltwise.analysis.losses import Reference, recorded_reference
from haltwise.core.certificate import Calibration
from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json, PathLike

WORK = "run"  # the folder in which `speedup` keeps its job, inside the export's


def audit(
    policy: Policy | PathLike,
    record: Any,
    *,
    max_drop: float | None = None,
    confidence: float | None = None,
    against: Literal["last"] | Trajectories | PathLike | None = None,
    by_position: bool | None = None,
    force: bool = False,
    **options: Any,
) -> Audit:
    """Test a policy on rows that did not calibrate it, by the test that certified it. Labels are optional.

    The limits are by default the policy's own; `max_drop` and `confidence` are otherwise 0.01 and 0.95. A
    policy that was calibrated `against` another model needs that model's record of these rows. `force`
    allows a record of another model or prompt than the policy was calibrated for.

    `policy` may be an export's folder. `record` may then be new inputs, as a table or a list of texts, and
    `against` the other model itself. The further `options` name the table's columns.
    """
    limits: Json = {
        "max_drop": max_drop,
        "confidence": confidence,
        "by_position": by_position,
        "force": force,
    }
    if isinstance(policy, str | os.PathLike) and Path(policy).is_dir():
        folder = Path(policy)
        policy = Policy.load(folder / "policy.json")
        if not isinstance(record, Trajectories):
            record, reference = _recorded(folder, policy, record, against, options)
            return audit_record(policy, record, against=reference, **limits)
    if options:
        raise InputError(f"{min(options)} applies only to an export's new inputs, and not to a record")
    return audit_record(policy, record, against=against, **limits)


def _recorded(
    folder: Path, policy: Policy, task: Any, against: Any, options: Json
) -> tuple[Trajectories, Any]:
    """An export's record of new inputs, and what they are to be compared with."""
    # These import every model, which the audit of a record does not need.
    from haltwise.inference.loading import load
    from haltwise.inference.model import runner_of
    from haltwise.tasks.options import TextColumns
    from haltwise.tasks.tables.frames import as_file

    export = runner_of(load(folder))
    claim = policy.certificate if isinstance(policy.certificate, Calibration) else Calibration()
    if claim.origin.labels_from or not claim.labelled:  # it promises the same answers, right or wrong
        options = {"answer_column": "none"} | options
    with as_file(task, "data", None) as file:
        data = export.inputs.read(Path(file), export.inputs.accept(TextColumns.parse(options)))
    record = export.recording(data).run()
    kept = folder / WORK / "model"
    is_kept = against is None and claim.origin.labels_from and kept.is_dir()
    if not is_kept and (against in (None, "last") or isinstance(against, Trajectories)):
        return record, against
    exits = getattr(export.inputs, "exits", None)
    ranked = exits.options if exits else {}
    other = (
        runner_of(load(kept if is_kept else against, device="cpu", **ranked))
        .recording(data, hidden_bytes=0)
        .run()
    )
    reference: Reference = recorded_reference(record, other, "audited")
    if is_kept and other.origin.model == claim.origin.model:  # whose full depth is the original
        reference = replace(reference, fingerprint=claim.origin.labels_from)
    return record, replace(reference, name=claim.reference or reference.name)
