"""The runner, which records, runs and times any model on its kind of input. `Model` is a facade over one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar, final

import numpy as np
import torch

from haltwise.core.policy import Policy, check_is_policy, depth_cap, live_readout
from haltwise.core.readouts import Readout
from haltwise.core.record_format import Provenance
from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.inference.backend import Backend
from haltwise.inference.engine import Exits, LivePolicy
from haltwise.inference.inputs.base import Inputs
from haltwise.inference.recording import Recording
from haltwise.inference.timing import Timing
from haltwise.tasks.base import Dataset
from haltwise.tasks.tables.labels import NO_CLASS
from haltwise.utils.devices import dtype_name
from haltwise.utils.errors import InputError, log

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
    def fingerprint(self) -> str | None:
        return self.backend.info.fingerprint()

    def origin(self, data: Dataset, *, with_model: bool = True) -> Provenance:
        known = {
            "model": self.fingerprint if with_model else None,
            "unit": self.inputs.unit,
            "step": self.backend.info.step,
            "logits_cost": self.backend.logits_cost,
        }
        return Provenance.parse(known | data.source)

    def resolve(self, policy: Policy | None, data: Dataset, *, force: bool = False) -> LivePolicy:
        """A policy as the engine follows it, after checking that it is for this model and such data."""
        if own := self.backend.info.own_policy:
            if policy not in (None, own):
                raise InputError(
                    f"this model always runs the policy that it was exported with, {own}; leave the policy "
                    "out, or export again with another"
                )
            policy = None  # the backend applies it
        if policy is None:
            return LivePolicy.fixed(self.loops)
        check_is_policy(policy)
        origin = self.origin(data, with_model=not force and policy.calibrated_for.model is not None)
        cap = depth_cap(policy, self.loops, origin, force=force)
        readout = live_readout(policy)
        self._warn_of_other_conditions(policy, origin, force=force or not len(data))
        return LivePolicy(readout if readout and readout.first_loop < cap else None, policy.threshold, cap)

    def predict(
        self, data: Dataset, policy: Policy | None = None, batch_size: int | None = None, force: bool = False
    ) -> Exits:
        """Each row's exit. One whose logits have a NaN gets NO_CLASS."""
        live = self.resolve(policy, data, force=force)
        exits = self.backend.run(self.inputs.batches(data, batch_size), live)
        unsound = np.flatnonzero(np.isnan(exits.confidence))
        if len(unsound):
            exits.answers[unsound] = NO_CLASS
            log.warning(
                f"inputs whose logits have a NaN get no class: {len(unsound):,}, the first at index "
                f"{unsound[0]}. In float16, try bfloat16 or float32"
            )
        return exits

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
        live = [self.resolve(policy, data, force=force) for policy in policies]
        call = partial(baseline, self.inputs.for_baseline(data)) if baseline else None
        return self.backend.time(self.inputs.batches(data, batch_size), live, repeats, call)

    def _warn_of_other_conditions(self, policy: Policy, origin: Provenance, *, force: bool) -> None:
        if policy.calibrated_for.prompt and not origin.prompt and not force:
            self.inputs.warn_once(
                "these prompts are scored as they are, but the certificate covers only prompts with the "
                "policy's template and shots; give each question as a dict of its columns to have those "
                "applied"
            )
        certified = (policy.calibration or {}).get("dtype")
        if certified and certified != dtype_name(self.dtype):
            self.inputs.warn_once(
                f"this policy was calibrated in {certified} and runs in {dtype_name(self.dtype)} here; "
                "rounding may move exits and answers, so give the same dtype, or audit the policy in this one"
            )
