"""A policy: all that is needed to stop."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from haltwise.core.readouts import BUILT_IN, Direction, FittedGate, Readout, find, should_stop
from haltwise.core.trajectories import Provenance, Trajectories, check_is_record
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, check_type, error_context, log
from haltwise.utils.storage import PathLike, read_json, write_json

AnyReadout = str | FittedGate | None  # by name, or fitted; None is fixed depth


@dataclass(frozen=True)
class Policy:
    """Stop at the first loop where the readout's signal reaches the threshold, else at `max_depth` or T.

    `calibrated_for` and `calibration` are set by `haltwise.calibrate`: what the policy is good for,
    and the evidence for it.
    """

    readout: AnyReadout  # None stops at `max_depth` alone
    threshold: float
    _: KW_ONLY
    max_depth: int | None = None
    calibrated_for: Provenance = field(default=Provenance(), compare=False, repr=False)
    calibration: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.readout, Readout):
            object.__setattr__(self, "readout", self.readout.name)
        # A user's signal need not be loaded: a record may hold its values.
        if isinstance(self.readout, str) and ":" not in self.readout:
            find(self.readout)
        if not isinstance(self.threshold, Real) or math.isnan(self.threshold):
            raise InputError(f"the threshold must be a number, not {self.threshold!r}")
        object.__setattr__(self, "threshold", float(self.threshold))
        if self.readout in ("top1", "gate", "halt") and 1 < self.threshold < math.inf:
            log.warning(
                f"{self.readout} is a fraction, so it never reaches {self.threshold:g} and no row exits"
            )
        if self.max_depth is not None or self.readout is None:
            object.__setattr__(self, "max_depth", _depth(self.max_depth))

    @classmethod
    def fixed(cls, depth: int) -> Self:
        """Run every row for exactly this many loops."""
        return cls(None, 0.0, max_depth=depth)

    @property
    def name(self) -> str:
        """The readout's name, or "fixed"."""
        return name_of(self.readout)

    def __str__(self) -> str:
        if self.readout is None:
            return f"fixed depth {self.max_depth}"
        stops = BUILT_IN[self.name].stops if self.name in BUILT_IN else None
        sign = "≤" if stops == "below" else "≥" if stops or isinstance(self.readout, FittedGate) else "at"
        cap = f" (up to loop {self.max_depth})" if self.max_depth else ""
        return f"{self.name} {sign} {self.threshold:.6g}{cap}"

    def depths(
        self, record: Trajectories, *, max_depth: int | None = None, force: bool = False
    ) -> NDArray[np.int64]:
        """[N], from 1 to T: where each of the record's rows stops."""
        check_is_record(record, "record")
        cap = self._cap(record.loops, record.origin, force=force)
        cap = cap if max_depth is None else min(cap, _depth(max_depth))
        if self.readout is None:
            return np.full(len(record), cap)
        return exit_depths(record.signal(self.readout), record.stops(self.readout), self.threshold, cap)

    def save(self, path: PathLike) -> None:
        stored = _Stored(
            readout=self.readout._to_json() if isinstance(self.readout, FittedGate) else self.readout,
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
                FittedGate._from_json(stored.readout) if isinstance(stored.readout, dict) else stored.readout,
                float(stored.threshold),
                max_depth=stored.max_depth,
                calibrated_for=stored.calibrated_for,
                calibration=stored.calibration,
            )

    def _hints(self, origin: Provenance) -> Iterator[str]:
        """For a mismatch. A fingerprint alone tells nobody which option they forgot."""
        own, loaded_as = self.calibrated_for, (self.calibration or {}).get("loaded_as")
        if origin.model != own.model and isinstance(loaded_as, dict):
            given = (
                f"{key.removeprefix('state_')}={value!r}"
                for key, value in loaded_as.items()
                if value not in (None, [])
            )
            yield f"load its own with hw.load({', '.join(given)})"
        if own.normalisation and origin.normalisation not in (None, own.normalisation):
            yield "give the normalisation that it names"
        yield "calibrate again"
        yield "or force it (force=True, --force) and lose its guarantee"

    def _live_readout(self) -> Readout | None:
        if isinstance(self.readout, FittedGate):
            return self.readout._readout
        return None if self.readout is None else find(self.readout)

    def _cap(self, loops: int, origin: Provenance, *, force: bool) -> int:
        """The last loop that this policy would run, after checking that it applies here."""
        if not force and (conflicts := self.calibrated_for.conflicts(origin)):
            hints = ", ".join(self._hints(origin))
            raise InputError(f"this policy was calibrated for {' and '.join(conflicts)}; {hints}")
        if self.readout is None and self.max_depth is not None and self.max_depth > loops:
            raise InputError(f"fixed depth {self.max_depth} is beyond the {loops} loops that there are")
        return min(self.max_depth or loops, loops)


def check_is_policy(policy: object) -> None:
    check_type(
        "the policy", policy, Policy, 'open a file with Policy.load, or make one: Policy("margin", 2.0)'
    )


def name_of(readout: AnyReadout | Readout) -> str:
    return readout.name if isinstance(readout, FittedGate | Readout) else readout or "fixed"


def by_name(readout: str | Readout) -> str | None:
    """A readout that a user gave, as a policy holds it."""
    return None if readout == "fixed" else name_of(readout)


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
