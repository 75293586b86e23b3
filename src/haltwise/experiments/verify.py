"""The checks that a folder's policy, records and model belong together, before any is reported."""

from collections.abc import Callable

from haltwise.core.certificate import Calibration
from haltwise.core.policy import Policy, checked
from haltwise.core.trajectories import Trajectories, rows_fingerprint, scope_of
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.results import Analysis
from haltwise.inference.runner import Runner
from haltwise.utils.errors import InputError


def check_model(folder: RunFolder, load: Callable[[str | None], Runner]) -> None:
    """Refuse a model that is damaged, or is not the one that the folder's results are of.

    `load` opens it in a dtype, where that is known.
    """
    files = [folder.record(split) for split in ("validation", "test")]
    scopes = [scope_of(Trajectories.load(file)) for file in files if file.exists()]
    policy = None if scopes else folder.saved_policy()
    if policy and policy.certificate:
        scopes = [policy.certificate.scope]
    fix = f"restore it, or delete {folder.path} to start again"
    try:
        model = load(scopes[0].dtype if scopes else None).scope()
    except InputError as error:
        raise InputError(f"{error}; {fix}") from None
    wrong = [each for scope in scopes for each in scope.conflicts(model)]
    if wrong:
        raise InputError(f"{folder.model}: is another model, since the results are for {wrong[0]}; {fix}")


def check_policy(folder: RunFolder, validation: Trajectories, test: Trajectories) -> Policy:
    """The folder's policy, as it stands for the test record. The user may have replaced the job's own."""
    policy = Policy.load(folder.policy)
    fix = "move that file away to have the run's own policy made again"
    if not isinstance(policy.certificate, Calibration):
        raise InputError(f"{folder.policy}: was not calibrated on a record; {fix}")
    is_from_test = (
        policy.certificate.rows_fingerprint == rows_fingerprint(test) != rows_fingerprint(validation)
    )
    if is_from_test:
        raise InputError(f"{folder.policy}: was calibrated on the test rows, which cannot judge it; {fix}")
    if policy.calibrated_for.model is None and validation.origin.model is not None:
        raise InputError(f"{folder.policy}: names no model, so nothing shows that it is this run's; {fix}")
    wrong = policy.certificate.scope.conflicts(scope_of(validation))
    if wrong:
        raise InputError(f"{folder.policy}: was calibrated for {wrong[0]}; {fix}")
    return checked(policy, scope_of(validation))


def is_reported(policy: Policy | None, analysis: Analysis) -> bool:
    """Whether an analysis is of this policy, with this certificate."""
    if policy is None or policy.certificate is None or analysis.policy is None:
        return policy is None and analysis.policy is None
    ours = policy.certificate
    theirs = analysis.policy.calibration
    is_same = all(getattr(ours, name) == getattr(theirs, name) for name in ("policy", "rule", "method"))
    overstates = theirs.certified and not ours.certified
    return is_same and not ours.scope.differences(theirs.scope) and not overstates
