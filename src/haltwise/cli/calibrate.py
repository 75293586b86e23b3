from pathlib import Path
from typing import Annotated

from tyro.conf import UseAppendAction, arg

from haltwise.cli.options import Json, Signals, check_out, check_replaceable
from haltwise.cli.results import load_records, show_policy
from haltwise.utils.errors import error_context, log


def calibrate(
    val: Path,
    /,
    *,
    out: Path | None = None,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    certify: Annotated[bool, arg(help_behavior_hint="")] = True,
    mean_depth: float | None = None,
    readouts: Annotated[tuple[str, ...], UseAppendAction, arg(name="readout", metavar="NAME")] = (),
    fit_gates: bool = False,
    signals: Signals = (),
    json: Json = False,
) -> None:
    """Choose the cheapest policy whose drop in accuracy is certified to stay within a budget.

    Args:
        val: The validation record, or an .npz file of arrays. Labels are optional.
        out: Save the policy in this JSON file.
        max_drop: The accuracy that may be lost against full depth, as a fraction.
        confidence: How sure the certificate must be.
        certify: Take the cheapest point that looks good on this record instead, with no guarantee.
        mean_depth: Take the most accurate point within this mean depth instead, with no guarantee.
        readouts: Try only this readout, and fixed depth. May be repeated.
        fit_gates: Also try four fitted gates. They take half of the record, which then cannot certify.
    """
    import haltwise as hw
    from haltwise import Policy
    from haltwise.analysis.fit_gate import fit_gates as fit_all

    if out:
        check_out(out, val)
        check_replaceable(out, Policy.load)

    (record,) = load_records([val], signals)
    with error_context(val):
        policy = hw.calibrate(
            record,
            max_drop=max_drop,
            confidence=confidence,
            certify=certify,
            mean_depth=mean_depth,
            readouts=readouts or None,
            gates=fit_all(record) if fit_gates else (),
        )
    if out:
        policy.save(out)
    show_policy(policy, json=json)
    log.info(f"saved the policy in {out}" if out else "the policy is not saved; --out FILE saves it")
