"""The runner, which records, runs and times any model on its kind of input. `Model` is a facade over one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar, final

import numpy as np
import torch

from haltwise.core.policy import Policy, check_is_policy, checked, depth_cap, live_readout, rule_fingerprint
from haltwise.core.positions import PositionExits, check_freezes
from haltwise.core.readouts import Readout
from haltwise.core.record_format import Provenance
from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.core.scope import Scope
from haltwise.inference.backend import Backend, TorchBackend
from haltwise.inference.engine import LivePolicy
from haltwise.inference.exits import Exits
from haltwise.inference.inputs.base import Inputs
from haltwise.inference.recording import Recording
from haltwise.inference.timing import Timing
from haltwise.tasks.base import Dataset
from haltwise.tasks.tables.labels import NO_CLASS
from haltwise.utils.devices import dtype_name
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import digest

Baseline = Callable[[Any], object]
Kind = TypeVar("Kind", bound=Inputs, covariant=True)


@final
class Runner(Generic[Kind]):
    """A loaded model, and the kind of input that it takes."""

    def __init__(self, backend: Backend, inputs: Kind) -> None:
        self.backend = backend
        self.inputs = inputs

    @property
    def loops(self) -> int:
        return self.backend.loops

    @property
    def device(self) -> torch.device:
        return self.backend.placement[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.backend.placement[1]

    @property
    def arithmetic(self) -> str:
        return self.backend.info.arithmetic or dtype_name(self.dtype)

    @property
    def fingerprint(self) -> str | None:
        return self.backend.info.fingerprints().model

    def origin(self, data: Dataset) -> Provenance:
        known = {
            **self.backend.info.fingerprints()._asdict(),
            "dtype": self.arithmetic,
            "unit": self.inputs.unit,
            "loss": self.inputs.loss,
            "readouts": self.inputs.readouts,
            "step": self.backend.info.step,
            "logits_cost": self.backend.logits_cost,
        }
        return Provenance.parse(known | data.source)

    def scope(self, **more: Any) -> Scope:
        """The model as it is loaded, for a certificate to be checked against."""
        fingerprints = self.backend.info.fingerprints()._asdict()
        return Scope(**fingerprints, loops=self.loops, dtype=self.arithmetic, **more)

    def resolve(self, policy: Policy | None, *, force: bool = False, **use: Any) -> LivePolicy:
        """A policy as the engine follows it, after checking its certificate. `use` adds to the `scope`."""
        if own := self.backend.info.own_policy:
            if policy is not own and policy not in (None, own):
                raise InputError(
                    f"this model always runs the policy that it was exported with, {own}; leave the policy "
                    "out, or export again with another"
                )
            policy = None  # the backend applies it
        if policy is None:
            return LivePolicy.fixed(self.loops)
        check_is_policy(policy)
        if policy.certificate and not force:
            here = checked(policy, self.scope(unit=self.inputs.unit, **use))
            if here.certificate and here is not policy and policy != Policy.fixed(self.loops):
                self.inputs.warn_once(here.certificate.statement)
        cap = depth_cap(policy, self.loops)
        readout = live_readout(policy)
        allowed = self.inputs.readouts
        if readout and allowed is not None and readout.name not in allowed:
            ways = f"on {' or '.join(allowed)}" if allowed else "at a fixed depth"
            raise InputError(f"this kind of model can stop only {ways}, not on {readout.name}")
        if policy.per_position:
            check_freezes(self.backend.module)
        can_stop = readout and (readout.first_loop < cap or policy.per_position)
        return LivePolicy(readout if can_stop else None, policy.threshold, cap, policy.per_position)

    def under(self, policy: Policy) -> "Runner":
        """The model with its positions frozen by a policy. It is another model, with its own fingerprint."""
        live = self.resolve(policy)
        if not (live.per_position and live.readout):
            raise InputError("a record already has all that a policy for rows would do; leave the policy out")
        if live.cap < self.loops:
            raise InputError("a record has every loop, so its policy cannot have a max_depth")
        own = self.backend.info.fingerprints()
        renamed = own._replace(model=digest(own.model, rule_fingerprint(policy)))
        module = PositionExits(self.backend.module, live.readout, [live.threshold])
        return Runner(
            TorchBackend(module, replace(self.backend.info, fingerprints=lambda: renamed)), self.inputs
        )

    def predict(
        self, data: Dataset, policy: Policy | None = None, batch_size: int | None = None, force: bool = False
    ) -> Exits:
        """Each row's exit. One whose logits have a NaN gets NO_CLASS."""
        live = self.resolve(policy, force=force, **_use_of(data))
        exits = self.inputs.by_input(data, self.backend.run(self.inputs.batches(data, batch_size), live))
        unsound = np.flatnonzero(np.isnan(exits.confidence))
        if len(unsound):
            exits.answers[unsound] = NO_CLASS
            log.warning(
                f"inputs whose logits have a NaN get no class: {len(unsound):,}, the first at index "
                f"{unsound[0]}. In float16, try bfloat16 or float32"
            )
        return exits

    def predict_in_full(self, data: Dataset) -> Exits:
        """With no exit, even where a policy is built in."""
        return self.inputs.by_input(data, self.backend.run_in_full(self.inputs.batches(data)))

    def recording(
        self,
        data: Dataset,
        readouts: Sequence[Readout] = (),
        batch_size: int | None = None,
        hidden_bytes: float = HIDDEN_BYTES,
    ) -> Recording:
        module = self.backend.module
        return self.inputs.recording(module, data, self.origin(data), readouts, batch_size, hidden_bytes)

    def time(
        self,
        data: Dataset,
        policies: Sequence[Policy],
        *,
        batch_size: int | None = None,
        repeats: int = 5,
        force: bool = False,
        baseline: Baseline | None = None,
    ) -> list[Timing]:
        """Time each policy in turns with full depth, and with a `baseline` that is called on the inputs."""
        if baseline is not None and not callable(baseline):
            raise InputError(
                f"the baseline must be a function of the inputs, not a {type(baseline).__name__}"
            )
        live = [self.resolve(policy, force=force, **_use_of(data)) for policy in policies]
        call = partial(baseline, self.inputs.for_baseline(data)) if baseline else None
        return self.backend.time(self.inputs.batches(data, batch_size), live, repeats, call)


def _use_of(data: Dataset) -> dict[str, Any]:
    prompt = data.source.get("prompt")
    formatted = bool(prompt) if len(data) else None
    return {"prompt": prompt, "normalisation": data.source.get("normalisation"), "formatted": formatted}
