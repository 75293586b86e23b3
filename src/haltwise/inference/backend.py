"""A backend is a loaded model as a `Runner` runs it: a module in PyTorch, or an exported graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch

from haltwise.core.policy import Policy
from haltwise.core.protocols import LoopedModel, check_protocol, optional_method
from haltwise.inference.engine import Batches, LivePolicy, run
from haltwise.inference.exits import Exits
from haltwise.inference.fingerprint import ModuleFingerprints, weights_of
from haltwise.inference.refilling import TRIED_ROWS, can_concatenate
from haltwise.inference.timing import Timing, time_policies
from haltwise.models.fingerprints import Fingerprints
from haltwise.utils.errors import InputError

Placement = tuple[torch.device, torch.dtype]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What a loader knows of its model."""

    fingerprints: Callable[[], Fingerprints]
    step: str = "loop"  # what a depth counts
    work: Callable[[int], float] = float  # what it takes to reach a depth, in loops of the mean size
    placement: Placement | None = None  # by default that of its first weight
    arithmetic: str | None = None  # such as int8, where the dtype does not say it
    is_users_code: bool = False  # which may change without its fingerprint showing that
    own_policy: Policy | None = None  # one that is built in, and always runs


class Backend(ABC):
    """What runs batches under a policy."""

    info: ModelInfo
    logits_cost = 0.0  # the work of computing the logits once, in loops

    @property
    @abstractmethod
    def module(self) -> Any:
        """The LoopedModel, which shows every loop."""

    @property
    @abstractmethod
    def loops(self) -> int: ...

    @abstractmethod
    def run(self, batches: Batches, policy: LivePolicy) -> Exits: ...

    def run_in_full(self, batches: Batches) -> Exits:
        return self.run(batches, LivePolicy.fixed(self.loops))

    @abstractmethod
    def time(
        self,
        batches: Batches,
        policies: Sequence[LivePolicy],
        repeats: int,
        baseline: Callable[[], object] | None,
    ) -> list[Timing]:
        """Time each policy in turns with full depth, and with any baseline."""

    @property
    def placement(self) -> Placement:
        return self.info.placement or placement_of(self.module)


class TorchBackend(Backend):
    """A LoopedModel in the early-exit engine. Without `info`, it is the user's own."""

    def __init__(self, module: LoopedModel, info: ModelInfo | None = None) -> None:
        check_protocol(module)
        self._module = module
        self.info = info or ModelInfo(fingerprints=ModuleFingerprints(module), is_users_code=True)
        cost = getattr(module, "logits_cost", 0.0)
        if not isinstance(cost, Real) or not 0 <= float(cost) < float("inf"):
            raise InputError(f"logits_cost must be a number of loops, such as 0.5, not {cost!r:.60}")
        self.logits_cost = float(cost)
        self._may_concatenate = self.info.is_users_code and not optional_method(module, "merge")
        # By whether the lengths differed, since a trial on equal ones says nothing of padding.
        self._concatenates: dict[bool, bool | None] = {}

    @property
    def module(self) -> Any:
        return self._module

    @property
    def loops(self) -> int:
        return self._module.loops

    def run(self, batches: Batches, policy: LivePolicy) -> Exits:
        return run(self._module, self._refilling(batches, [policy]), policy)

    def time(
        self,
        batches: Batches,
        policies: Sequence[LivePolicy],
        repeats: int,
        baseline: Callable[[], object] | None,
    ) -> list[Timing]:
        device, _ = self.placement
        return time_policies(
            self._module,
            self._refilling(batches, policies),
            policies,
            device=device,
            repeats=repeats,
            work=self.info.work,
            baseline=baseline,
        )

    def _refilling(self, batches: Batches, policies: Sequence[LivePolicy]) -> Batches:
        """With states that are concatenated, where there is no `merge` and that has proved to be safe."""
        thins_out = any(each.readout for each in policies) and not any(each.per_position for each in policies)
        if not (self._may_concatenate and thins_out):
            return batches
        if batches.is_one or batches.most_rows == 1 or len(batches) < TRIED_ROWS:
            return batches
        is_ragged = bool(batches.tokens.min() < batches.tokens.max())
        if self._concatenates.get(is_ragged) is None:
            self._concatenates[is_ragged] = can_concatenate(self._module, batches, self.placement[0])
        return replace(batches, concatenates=bool(self._concatenates[is_ragged]))


def placement_of(module: object) -> Placement:
    for weight in weights_of(module):
        return weight.device, weight.dtype
    return torch.device("cpu"), torch.float32
