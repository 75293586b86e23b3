"""The commands that work on records alone: compare, diagnose, calibrate and audit."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import UseAppendAction, arg

from haltwise.analysis.options import MAX_DROP
from haltwise.cli import options as flags
from haltwise.cli.options import Group
from haltwise.cli.output import print_json, show, show_next
from haltwise.utils.config import given
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import check_out, check_replaceable

if TYPE_CHECKING:
    from haltwise.core.trajectories import Trajectories
    from haltwise.utils.result import Result


def compare(
    val: Path,
    test: Path,
    /,
    *,
    targets: tuple[float, ...] | None = None,
    max_drop: float = MAX_DROP,
    fit_gates: bool = False,
    by_position: flags.ByPosition = False,
    signals: flags.Signals = (),
    output: Group[flags.Output] = flags.Output(),
) -> None:
    """Compare all the exit rules. Validation data chooses their thresholds, and test data judges them.

    For example: haltwise compare validation.safetensors test.safetensors

    Args:
        val: The validation record, or an .npz file of arrays.
        test: The test record, of the same model on other examples.
        targets: The accuracies to find the least mean depth for, as fractions. By default they are a little
            under the model's own.
        max_drop: Each readout's operating point is its cheapest within this drop on validation data.
        fit_gates: Add four gates, fitted on half of the validation record's hidden states.
    """
    import haltwise as hw
    from haltwise.analysis.fit_gate import fit_gates as fit_all

    records = load_records([val, test], signals)
    with error_context(f"{val} and {test}"):
        gates = fit_all(records[0]) if fit_gates else ()
        comparison = hw.compare(
            *records, gates=gates, targets=targets, max_drop=max_drop, by_position=by_position or None
        )
    _print(
        comparison,
        replace(output, verbose=output.verbose or bool(targets)),
        "calibrate",
        val,
        "--out",
        "policy.json",
    )


def diagnose(
    val: Path,
    test: Path,
    /,
    *,
    target: float | None = None,
    reference: Annotated[tuple[Path, Path] | None, arg(metavar="VAL TEST")] = None,
    readout: str | None = None,
    budget: float | None = None,
    tolerance: float = 0.01,
    policy: Path | None = None,
    refit: Annotated[bool, arg(help_behavior_hint="")] = True,
    by_position: flags.ByPosition = False,
    signals: flags.Signals = (),
    output: Group[flags.Output] = flags.Output(),
) -> None:
    """Say what prevents earlier exits: the exit rule (readout), or the early answers (trajectory).

    For example: haltwise diagnose validation.safetensors test.safetensors --target 0.95

    Args:
        val: The validation record, or an .npz file of arrays.
        test: The test record, of the same model on other examples.
        target: The accuracy that you want, as a fraction.
        reference: Another model's two records of the same examples, to hold this trajectory to.
        readout: The readout that you rely on; by default the gate, or fixed depth where there is none.
        budget: The mean depth to compare at; by default a tenth more than the best readout needs.
        tolerance: A gap in accuracy within this does not count.
        policy: A certified policy's file, for the advice; by default one is calibrated at the tolerance.
        refit: Fit no gates or probes to the hidden states, which is quicker.
    """
    import haltwise as hw

    paths = [val, test, *(reference or ())]
    records = load_records(paths, signals)
    loaded = hw.Policy.load(policy) if policy else None
    with error_context(" and ".join(dict.fromkeys(map(str, paths)))):
        diagnosis = hw.diagnose(
            records[0],
            records[1],
            target=target,
            reference=(records[2], records[3]) if reference else None,
            readout=readout,
            budget=budget,
            tolerance=tolerance,
            policy=loaded,
            refit=refit,
            by_position=by_position or None,
        )
    _print(diagnosis, output, "calibrate", val, "--out", "policy.json")


def calibrate(
    val: Path,
    /,
    *,
    out: Path | None = None,
    guarantee: Group[flags.LimitsOnRecords] = flags.LimitsOnRecords(),
    certify: Annotated[bool, arg(help_behavior_hint="")] = True,
    mean_depth: float | None = None,
    readouts: Annotated[tuple[str, ...], UseAppendAction, arg(name="readout", metavar="NAME")] = (),
    fit_gates: bool = False,
    by_position: flags.ByPosition = False,
    signals: flags.Signals = (),
    output: Group[flags.Output] = flags.Output(),
) -> None:
    """Choose the cheapest policy whose drop in accuracy is certified to stay within a budget.

    For example: haltwise calibrate validation.safetensors --max-drop 0.01 --out policy.json

    Args:
        val: The validation record, or an .npz file of arrays. Labels are optional.
        out: Save the policy in this JSON file.
        certify: Take the cheapest point that looks good on this record instead, with no guarantee.
        mean_depth: Take the most accurate point within this mean depth instead, with no guarantee.
        readouts: Try only this readout, and fixed depth. May be repeated.
        fit_gates: Also try four fitted gates. They take half of the record, which then cannot certify.
    """
    import haltwise as hw
    from haltwise.analysis.fit_gate import fit_gates as fit_all

    if out:
        check_out(out, val, Path(guarantee.against))
        check_replaceable(out, hw.Policy.load)

    (record,) = load_records([val], signals)
    limits = limits_of(guarantee)
    with error_context(val):
        policy = hw.calibrate(
            record,
            **limits,
            by_position=by_position or None,
            certify=certify,
            mean_depth=mean_depth,
            readouts=readouts or None,
            gates=fit_all(record) if fit_gates else (),
        )
    if out:
        policy.save(out)
    assert policy.certificate
    if output.json:
        threshold = None if policy.readout is None else policy.threshold
        rule = {"readout": policy.name, "threshold": threshold, "max_depth": policy.max_depth}
        print_json(rule | policy.certificate.to_json())
    else:
        use = ("bench", "MODEL", "--policy", out) if out else ()
        _print(policy.certificate, output, *use)
    log.info(f"saved the policy in {out}" if out else "the policy is not saved; --out FILE saves it")


def audit(
    record: Path,
    /,
    *,
    policy: Path | None = None,
    task: Path | None = None,
    reading: Group[flags.TableColumns] = flags.TableColumns(),
    guarantee: Group[flags.AuditLimits] = flags.AuditLimits(),
    force: flags.Force = False,
    by_position: flags.ByPosition = False,
    signals: flags.Signals = (),
    output: Group[flags.Output] = flags.Output(),
) -> int:
    """Check on new data whether a policy still holds. Exits 1 if it is broken.

    For example: haltwise audit december.safetensors --policy policy.json

    Args:
        record: A record, or an .npz file of arrays, of examples that did not calibrate the policy. Or an
            export's folder, with --task.
        policy: For a record, the policy's JSON file.
        task: For an export, new inputs.
    """
    import haltwise as hw

    options: dict[str, Any] = {"by_position": by_position or None, "force": force} | given(reading)
    if record.is_dir() and task and not policy:
        flags.import_code(signals)
        is_a_record = Path(guarantee.against or "").is_file()
        result = hw.audit(
            record, task, **limits_of(guarantee) if is_a_record else given(guarantee), **options
        )
        again: tuple[object, ...] = ()
    elif policy and not task and not record.is_dir():
        (new,) = load_records([record], signals)
        loaded = hw.Policy.load(policy)
        limits = limits_of(guarantee)
        with error_context(f"{policy} on {record}"):
            result = hw.audit(loaded, new, **limits, **options)
        again = ("calibrate", record, "--out", "new-policy.json") if result.verdict == "broken" else ()
    else:
        raise InputError("give a record with --policy, or an export's folder with --task")
    _print(result, output, *again)
    return int(result.verdict == "broken")


def load_records(paths: Sequence[Path], signals: tuple[str, ...]) -> list["Trajectories"]:
    """Each file's record, with the user's signals added."""
    from haltwise.core.trajectories import load_for_analysis

    readouts = flags.import_code(signals)
    records = []
    with ThreadPoolExecutor() as pool:  # computing an .npz file's signals is mostly one core's work
        for path, record in zip(paths, pool.map(load_for_analysis, paths), strict=True):
            with error_context(path):
                records.append(record.with_signals(readouts))
    return records


def limits_of(guarantee: flags.LimitsOnRecords | flags.AuditLimits) -> dict[str, Any]:
    """The limits that were given, as a function takes them. A reference that is a file is opened."""
    limits = given(guarantee)
    if guarantee.against not in (None, "last", "best"):
        (limits["against"],) = load_records([Path(str(guarantee.against))], ())
    return limits


def _print(result: "Result", output: flags.Output, *next_command: object) -> None:
    from haltwise.reporting.results import pieces_of

    if output.json:
        print_json(result.to_json())
        return
    show(*pieces_of(result, verbose=output.verbose))
    if next_command or not output.verbose:
        show_next(*next_command, more=not output.verbose)
