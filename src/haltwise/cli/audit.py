from pathlib import Path

from haltwise.cli.options import Force, Json, Signals
from haltwise.cli.results import load_records, show
from haltwise.utils.errors import error_context


def audit(
    record: Path,
    /,
    *,
    policy: Path,
    max_drop: float | None = None,
    confidence: float | None = None,
    force: Force = False,
    signals: Signals = (),
    json: Json = False,
) -> int:
    """Check on a new record whether a policy still holds. Exits 1 if it is broken.

    Args:
        record: A record, or an .npz file of arrays, of examples that did not calibrate the policy.
        policy: The policy's JSON file.
        max_drop: The drop to test for; by default the policy's own.
        confidence: How sure the verdict must be; by default the policy's own.
    """
    import haltwise as hw
    from haltwise.core.policy import Policy

    (new,), loaded = load_records([record], signals), Policy.load(policy)
    with error_context(f"{policy} on {record}"):
        result = hw.audit(loaded, new, max_drop=max_drop, confidence=confidence, force=force)
    show(result, json=json)
    return int(result.verdict == "broken")
