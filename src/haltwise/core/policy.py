"""The policy: a readout, a threshold and a depth cap, which is all that is needed to stop."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from haltwise.core.readouts import (
    FIXED,
    READOUTS,
    Direction,
    FittedGate,
    Readout,
    find,
    gate_from_json,
    gate_to_json,
    should_stop,
)
from haltwise.core.record_format import Provenance
from haltwise.core.trajectories import Trajectories, check_is_record
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, check_type, error_context, log
from haltwise.utils.storage import PathLike, read_json, write_json


@dataclass(frozen=True)
class Policy:
    """Stop at the first loop where the readout's signal reaches the threshold, else at `max_depth` or T.

    `calibrated_for` and `calibration` are set by `haltwise.calibrate`: what the policy is good for,
    and the evidence for it.
    """

    readout: str | Readout | None  # kept by name, unless it is a fitted gate; None stops at `max_depth` alone
    threshold: float
    _: KW_ONLY
    max_depth: int | None = None
    calibrated_for: Provenance = field(default=Provenance(), compare=False, repr=False)
    calibration: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.readout, Readout) and self.readout.family != "fitted":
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

    @classmethod
    def fixed(cls, depth: int) -> Self:
        """Run every row for exactly this many loops."""
        return cls(None, 0.0, max_depth=depth)

    @property
    def name(self) -> str:
        """The readout's name, or "fixed"."""
        return self.readout.name if isinstance(self.readout, Readout) else self.readout or FIXED.name

    def __str__(self) -> str:
        if self.readout is None:
            return f"fixed depth {self.max_depth}"
        sign = {"below": "≤", "above": "≥"}[self._known.stops] if self._known else "at"
        cap = f" (up to loop {self.max_depth})" if self.max_depth else ""
        return f"{self.name} {sign} {self.threshold:.6g}{cap}"

    def depths(self, record: Trajectories, *, force: bool = False) -> NDArray[np.int64]:
        """[N], from 1 to T: where each of the record's rows stops."""
        check_is_record(record, "record")
        cap = depth_cap(self, record.loops, record.origin, force=force)
        if self.readout is None:
            return np.full(len(record), cap)
        return exit_depths(record.signal(self.readout), record.stops(self.readout), self.threshold, cap)

    def save(self, path: PathLike) -> None:
        stored = _Stored(
            readout=gate_to_json(self.readout)
            if isinstance(self.readout, FittedGate)
            else self.readout and self.name,
            threshold={math.inf: "inf", -math.inf: "-inf"}.get(self.threshold, self.threshold),
            max_depth=self.max_depth,
            calibrated_for=self.calibrated_for,
            calibration=self.calibration,
        )
        write_json(path, "policy", stored.model_dump())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        content = read_json(path, "policy")
        with error_context(path):
            stored = _Stored.parse(content)
            return cls(
                gate_from_json(stored.readout) if isinstance(stored.readout, dict) else stored.readout,
                float(stored.threshold),
                max_depth=stored.max_depth,
                calibrated_for=stored.calibrated_for,
                calibration=stored.calibration,
            )

    @property
    def _known(self) -> Readout | None:
        return self.readout if isinstance(self.readout, Readout) else READOUTS.get(self.name)


def live_readout(policy: Policy) -> Readout | None:
    """The policy's readout with its code, which a user's signal must have loaded. None for fixed depth."""
    return find(policy.readout) if isinstance(policy.readout, str) else policy.readout


def fitted_gates(*readouts: str | Readout | None) -> list[FittedGate]:
    """Those of the readouts that are fitted gates, which can use only some of a record's rows."""
    return [readout for readout in readouts if isinstance(readout, FittedGate)]


def depth_cap(policy: Policy, loops: int, origin: Provenance, *, force: bool) -> int:
    """The last loop that a policy would run, after checking that it applies to this origin."""
    if not force and (conflicts := policy.calibrated_for.conflicts(origin)):
        fixes = ", ".join(_fixes(policy, origin))
        raise InputError(f"this policy was calibrated for {' and '.join(conflicts)}; {fixes}")
    if policy.readout is None and policy.max_depth is not None and policy.max_depth > loops:
        raise InputError(f"fixed depth {policy.max_depth} is beyond the {loops} loops that there are")
    return min(policy.max_depth or loops, loops)


def _fixes(policy: Policy, origin: Provenance) -> Iterator[str]:
    """The ways out of a mismatch. A fingerprint alone tells nobody which option they forgot."""
    own, loaded_as = policy.calibrated_for, (policy.calibration or {}).get("loaded_as")
    if origin.model != own.model and isinstance(loaded_as, dict):
        yield f"load the policy's own model with hw.load({loaded_as.get('source')!r}, like=policy)"
    if own.normalisation and origin.normalisation not in (None, own.normalisation):
        yield f"pass normalisation={own.normalisation!r}"
    yield "calibrate again"
    yield "or force it (force=True, --force) and lose its guarantee"


def check_is_policy(policy: object) -> None:
    check_type(
        "the policy", policy, Policy, 'open a file with Policy.load, or make one: Policy("margin", 2.0)'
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
    calibrated_for: Provenance
    calibration: dict[str, Any] | None
