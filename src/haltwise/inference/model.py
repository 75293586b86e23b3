"""The wrapper that records, runs and times any looped model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from haltwise.core.arrays import as_array, describe_rows, whole_numbers
from haltwise.core.policy import Policy, check_is_policy
from haltwise.core.protocols import LoopedModel
from haltwise.core.readouts import Readout
from haltwise.core.recorder import HIDDEN_BYTES, Recorder
from haltwise.core.trajectories import Provenance, Trajectories
from haltwise.inference.engine import Batches, LivePolicy, check_indexable, record_batches, run
from haltwise.inference.timing import Timing, time_policies
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import digest

_SAMPLED_WEIGHTS = 4096


class Prediction(NamedTuple):
    answer: Any
    depth: int


@dataclass(frozen=True, eq=False)
class Predictions:
    """Each input's answer and depth, in input order: as arrays, or one `Prediction` at a time."""

    answers: NDArray
    depths: NDArray[np.int64]

    @classmethod
    def _of(cls, answers: NDArray[np.int64], depths: NDArray[np.int64]) -> "Predictions":
        """From what the live exit returns."""
        if len(unsound := np.unique((answers < 0).nonzero()[0])):
            log.warning(
                f"inputs whose logits have a NaN: {len(unsound):,}, the first at index {unsound[0]}. Their "
                "answers mean nothing; in float16, try bfloat16 or float32"
            )
        return cls(answers.clip(min=0), depths)

    def __len__(self) -> int:
        return len(self.depths)

    def __getitem__(self, row: int) -> Prediction:
        return Prediction(self.answers[row].tolist(), int(self.depths[row]))

    def __iter__(self) -> Iterator[Prediction]:
        return map(Prediction, self.answers.tolist(), self.depths.tolist())


class Model:
    """Runs anything that has the `LoopedModel` protocol. `haltwise.load` returns one.

    Inputs are a list, an array or a tensor, with one entry per row. `batch_size` counts rows.
    """

    _batch_tokens = 256  # inputs of unknown length count as one token each

    def __init__(self, module: LoopedModel) -> None:
        lacking = [
            name for name in ("loops", "start", "step", "observe", "select") if not hasattr(module, name)
        ]
        if lacking:
            raise InputError(f"{type(module).__name__} lacks {', '.join(lacking)}: see haltwise.LoopedModel")
        self.module = module

    @property
    def loops(self) -> int:
        return self.module.loops

    def predict(
        self, inputs: Any, *, policy: Policy | None = None, batch_size: int | None = None, force: bool = False
    ) -> Predictions:
        """Answer each input, running only the loops that the policy asks for; all of them by default."""
        live = self._live(policy, self._origin(), force=force)
        return Predictions._of(*run(self.module, self._batches(inputs, batch_size), live))

    def record(
        self,
        inputs: Any,
        *,
        labels: ArrayLike | None = None,
        difficulty: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        readouts: Sequence[Readout] = (),
        batch_size: int | None = None,
        hidden_bytes: int = HIDDEN_BYTES,
    ) -> Trajectories:
        """Run all loops and keep every signal. Hidden states are kept for a sample within `hidden_bytes`."""
        batches = self._batches(inputs, batch_size)
        if not len(batches):
            raise InputError("there are no inputs to record")
        known = None if labels is None else whole_numbers("labels", as_array("labels", labels))
        if known is not None and known.shape[:1] != (len(batches),):
            raise InputError(f"there are {len(batches)} inputs, but labels has shape {list(known.shape)}")
        given = {"ids": ids, "groups": groups, "tokens": batches.tokens, "difficulty": difficulty}
        recorder = Recorder(describe_rows(len(batches), given), readouts=readouts, hidden_bytes=hidden_bytes)
        record_batches(self.module, batches, recorder, known)
        return Trajectories._recorded(recorder, self._origin())

    def bench(
        self,
        inputs: Any,
        *,
        policy: Policy,
        batch_size: int | None = None,
        repeats: int = 5,
        force: bool = False,
    ) -> Timing:
        """Time the policy against full depth on these inputs."""
        live = self._live(policy, self._origin(), force=force)
        return self._time(self._batches(inputs, batch_size), [live], repeats)[0]

    @property
    def _device(self) -> torch.device:
        return next((tensor.device for tensor in _tensors(self.module)), torch.device("cpu"))

    def _origin(self) -> Provenance:
        """A user's module may still be training, so its fingerprint is taken anew each time."""
        return Provenance(model=fingerprint(self.module), unit="example")

    def _encode(self, inputs: Any) -> tuple[Any, NDArray[np.int64]]:
        """The inputs as the module's `start` takes them, and each one's tokens."""
        check_indexable(inputs)
        return inputs, np.ones(len(inputs), np.int64)

    def _batches(self, inputs: Any, batch_size: int | None) -> Batches:
        if isinstance(inputs, str):
            raise InputError("give a list of inputs, not one string")
        return Batches.sized(*self._encode(inputs), self._batch_tokens, batch_size)

    def _or_full_depth(self, policy: Policy | None) -> Policy:
        policy = policy or Policy.fixed(self.loops)
        check_is_policy(policy)
        return policy

    def _live(self, policy: Policy | None, origin: Provenance, *, force: bool) -> LivePolicy:
        policy = self._or_full_depth(policy)
        readout, cap = policy._live_readout(), policy._cap(self.loops, origin, force=force)
        return LivePolicy(readout if readout and readout.first_loop < cap else None, policy.threshold, cap)

    def _time(self, batches: Batches, policies: Sequence[LivePolicy], repeats: int) -> list[Timing]:
        return time_policies(
            self.module, batches, policies, device=self._device, repeats=repeats, work=self._work
        )

    def _work(self, depth: int) -> float:
        return depth


def fingerprint(module: object) -> str | None:
    """Identifies a module by evenly spaced samples of its weights, whatever device it is on."""
    samples = [
        tensor.detach().flatten()[:: max(1, tensor.numel() // _SAMPLED_WEIGHTS)].float().numpy(force=True)
        for tensor in _tensors(module)
    ]
    return digest(*(sample.tobytes() for sample in samples)) if samples else None


def _tensors(module: object) -> Iterator[torch.Tensor]:
    """The parameters of a module, or of the modules that an adapter holds."""
    parts = [module] if isinstance(module, nn.Module) else getattr(module, "__dict__", {}).values()
    return chain.from_iterable(part.parameters() for part in parts if isinstance(part, nn.Module))
