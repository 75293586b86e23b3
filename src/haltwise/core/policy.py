"""The policy: a readout, a threshold and a depth cap, which is all that is needed to stop."""

import math
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from haltwise.core.certificate import Certificate, parse_certificate
from haltwise.core.coverage import check_certificate, withdrawn
from haltwise.core.readouts import (
    FIXED,
    READOUTS,
    Direction,
    FittedGate,
    Readout,
    find,
    gate_from_json,
    gate_to_json,
    no_signal,
    should_stop,
)
from haltwise.core.record_format import Provenance
from haltwise.core.scope import Scope
from haltwise.core.trajectories import Trajectories, check_is_record, scope_of
from haltwise.utils.config import Settings, omitted
from haltwise.utils.errors import InputError, check_type, error_context, log
from haltwise.utils.storage import Json, PathLike, digest, read_json, write_json


@dataclass(frozen=True)
class Policy:
    """Stop at the first loop where the readout's signal reaches the threshold, else at `max_depth` or T.

    `haltwise.calibrate` gives it a certificate. `calibrated_for` then says what the policy is good for, and
    `calibration` has the evidence. With `per_position`, each of a row's positions stops by its own signal.
    """

    readout: str | Readout | None  # kept by name, unless it is a fitted gate; None stops at `max_depth` alone
    threshold: float
    _: KW_ONLY
    max_depth: int | None = None
    per_position: bool = False
    certificate: Certificate | None = field(default=None, compare=False, repr=False)
    # The readout that it was given, since the user may define that name again.
    _given: Readout | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.readout, Readout) and self.readout.family != "fitted":
            object.__setattr__(self, "_given", None if self.readout.function is no_signal else self.readout)
            object.__setattr__(self, "readout", None if self.readout is FIXED else self.readout.name)
        # A user's signal need not be loaded: a record may hold its values.
        if isinstance(self.readout, str) and ":" not in self.readout:
            find(self.readout)
        if not isinstance(self.threshold, Real) or math.isnan(self.threshold):
            raise InputError(f"the threshold must be a number, not {self.threshold!r}")
        object.__setattr__(self, "threshold", float(self.threshold))
        if (known := self._known) and known.is_probability and 1 < self.threshold < math.inf:
            log.warning(f"{self.name} is a fraction, so it never reaches {self.threshold:g} and no row exits")
        if self.max_depth is not None or self.readout is None:
            object.__setattr__(self, "max_depth", _depth(self.max_depth))
        if self.per_position and self.readout is None:
            raise InputError("at a fixed depth all positions stop together; leave per_position out")
        if self.certificate and not self._is_named_by(self.certificate):
            reason = f'it was changed from "{self.certificate.policy}" after its calibration'
            named: Json = {"method": "uncertified", "policy": str(self), "rule": rule_fingerprint(self)}
            object.__setattr__(self, "certificate", replace(withdrawn(self.certificate, reason), **named))

    @classmethod
    def fixed(cls, depth: int) -> Self:
        """Run every row for exactly this many loops."""
        return cls(None, 0.0, max_depth=depth)

    @property
    def name(self) -> str:
        """The readout's name, or "fixed"."""
        return self.readout.name if isinstance(self.readout, Readout) else self.readout or FIXED.name

    @property
    def calibrated_for(self) -> Provenance:
        return self.certificate.origin if self.certificate else Provenance()

    @property
    def calibration(self) -> dict[str, Any] | None:
        return self.certificate.to_json() if self.certificate else None

    def __str__(self) -> str:
        if self.readout is None:
            return f"fixed depth {self.max_depth}"
        sign = {"below": "≤", "above": "≥"}[self._known.stops] if self._known else "at"
        cap = f" (up to depth {self.max_depth})" if self.max_depth else ""
        return f"{self.name} {sign} {self.threshold:.6g}{' for each position' * self.per_position}{cap}"

    def depths(self, record: Trajectories, *, force: bool = False) -> NDArray[np.int64]:
        """[N], from 1 to T: where each of the record's rows stops."""
        check_is_record(record, "record")
        check_is_for_rows(self, "replayed on a record")
        checked(self, scope_of(record), force=force)
        cap = depth_cap(self, record.loops)
        if self.readout is None:
            return np.full(len(record), cap)
        readout = self._code or self.readout
        return exit_depths(record.signal(readout), record.stops(readout), self.threshold, cap)

    def save(self, path: PathLike) -> None:
        write_json(path, "policy", policy_to_json(self))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        content = read_json(path, "policy")
        with error_context(path):
            stored = _Stored.parse(content)
            certificate = None
            if stored.calibration or stored.calibrated_for != Provenance():
                with error_context("calibration"):
                    certificate = parse_certificate(stored.calibration or {}, stored.calibrated_for)
            readout = gate_from_json(stored.readout) if isinstance(stored.readout, dict) else stored.readout
            options: Json = {"max_depth": stored.max_depth, "per_position": stored.per_position}
            return cls(readout, float(stored.threshold), certificate=certificate, **options)

    @property
    def _known(self) -> Readout | None:
        return self.readout if isinstance(self.readout, Readout) else READOUTS.get(self.name)

    @property
    def _code(self) -> Readout | None:
        return self._given if self._given and self._given.name == self.readout else None

    def _is_named_by(self, certificate: Certificate) -> bool:
        if certificate.rule:
            return certificate.rule == rule_fingerprint(self)
        # An older one has only its text, in which a user's signal has a sign only while it is loaded.
        return certificate.policy in ("", str(self)) or ":" in self.name


def is_certified(policy: Policy) -> bool:
    return policy.certificate is not None and policy.certificate.certified


def checked(policy: Policy, use: Scope, *, force: bool = False) -> Policy:
    """The policy with its certificate as that stands for this use: see `check_certificate`."""
    if policy.certificate is None:
        return policy
    certificate = check_certificate(policy.certificate, use, force=force)
    return policy if certificate is policy.certificate else replace(policy, certificate=certificate)


def certified_by(policy: Policy, certificate: Certificate) -> Policy:
    """The policy with a new certificate, which then names it."""
    named = replace(certificate, policy=str(policy), rule=rule_fingerprint(policy))
    return replace(policy, certificate=named)


def rule_fingerprint(policy: Policy) -> str:
    """A hash of all that decides where a policy stops."""
    gates = [gate_to_json(gate)["weights"] for gate in fitted_gates(policy.readout)]
    return digest(
        policy.name, repr(policy.threshold), policy.max_depth, gates, *["positions"] * policy.per_position
    )


def policy_to_json(policy: Policy) -> Json:
    readout = policy.readout
    stored = _Stored(
        readout=gate_to_json(readout) if isinstance(readout, FittedGate) else readout and policy.name,
        threshold={math.inf: "inf", -math.inf: "-inf"}.get(policy.threshold, policy.threshold),
        max_depth=policy.max_depth,
        per_position=policy.per_position,
        calibrated_for=policy.calibrated_for,
        calibration=policy.calibration,
    )
    return stored.model_dump()


def live_readout(policy: Policy) -> Readout | None:
    """The policy's readout with its code, which a user's signal must have loaded. None for fixed depth."""
    return (policy._code or find(policy.readout)) if isinstance(policy.readout, str) else policy.readout


def fitted_gates(*readouts: str | Readout | None) -> list[FittedGate]:
    """Those of the readouts that are fitted gates, which can use only some of a record's rows."""
    return [readout for readout in readouts if isinstance(readout, FittedGate)]


def depth_cap(policy: Policy, loops: int) -> int:
    """The last loop that a policy would run."""
    if policy.readout is None and policy.max_depth is not None and policy.max_depth > loops:
        raise InputError(f"fixed depth {policy.max_depth} is beyond the full depth, {loops}")
    return min(policy.max_depth or loops, loops)


def check_is_policy(policy: object) -> None:
    check_type(
        "the policy", policy, Policy, 'open a file with Policy.load, or make one: Policy("margin", 2.0)'
    )


def check_is_for_rows(policy: Policy, use: str) -> None:
    if policy.per_position:
        raise InputError(
            f"this policy stops each position by itself, which changes the others, so it cannot be {use}. "
            "Give it to a model's predict, bench or record"
        )


def exit_depths(
    signal: NDArray[np.float32], stops: Direction, threshold: float, cap: int
) -> NDArray[np.int64]:
    """[N, T] to [N]: the first loop at which the rule holds, else `cap`."""
    with np.errstate(over="ignore"):  # a threshold beyond float32 becomes inf
        stop = should_stop(signal[:, :cap], stops, float(threshold))
    stop[:, -1] = True
    return stop.argmax(1) + 1


def _depth(value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"a depth must be a whole number of at least 1, not {value!r}")
    return int(value)


class _Stored(Settings):
    readout: str | dict[str, Any] | None
    threshold: float | Literal["inf", "-inf"]  # JSON has no infinity
    max_depth: int | None
    per_position: bool = omitted(False)
    calibrated_for: Provenance
    calibration: dict[str, Any] | None
