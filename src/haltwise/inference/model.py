"""`Model`, the public wrapper that records, runs and times any looped model."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from haltwise.core.policy import Policy
from haltwise.core.protocols import LoopedModel
from haltwise.core.readouts import Readout
from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.core.trajectories import Trajectories
from haltwise.inference.runner import Baseline, Predictions, Runner
from haltwise.inference.timing import Timing
from haltwise.utils.errors import InputError


class Model:
    """Runs anything that has the `LoopedModel` protocol. `haltwise.load` returns one.

    Inputs are a list, an array or a tensor, with one entry per row. `batch_size` counts rows. With
    `class_names`, in the order of the logits, answers are names.
    """

    def __init__(self, module: LoopedModel | Runner, *, class_names: Sequence[str] | None = None) -> None:
        self._runner = module if isinstance(module, Runner) else Runner(module, class_names)

    @property
    def module(self) -> Any:
        """The LoopedModel that it runs."""
        return self._runner.module

    @module.setter
    def module(self, module: LoopedModel) -> None:
        if hasattr(self, "_runner"):
            self._runner.module = module
        else:  # a subclass's __init__ may set it without calling this class's
            self._runner = Runner(module)

    @property
    def loops(self) -> int:
        return self._runner.loops

    def predict(
        self, inputs: Any, *, policy: Policy | None = None, batch_size: int | None = None, force: bool = False
    ) -> Predictions:
        """Answer each input, running only the loops that the policy asks for; all of them by default."""
        runner = self._runner
        return runner.predictions(runner.exits(runner.dataset(inputs), policy, batch_size, force))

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
        """Run all loops and keep every signal. Hidden states are kept for a sample within `hidden_bytes`.

        Labels are class numbers or class names.
        """
        data = self._runner.dataset(inputs, labels=labels, difficulty=difficulty, ids=ids, groups=groups)
        return self._runner.recording(data, readouts, batch_size, hidden_bytes).run()

    def bench(
        self,
        inputs: Any,
        *,
        policy: Policy | None = None,
        batch_size: int | None = None,
        repeats: int = 5,
        force: bool = False,
        baseline: Baseline | None = None,
    ) -> Timing:
        """Time the policy against full depth on these inputs, and against any `baseline(inputs)`."""
        data = self._runner.dataset(inputs)
        return self._runner.time(
            data,
            [policy_to_time(self._runner, policy)],
            batch_size=batch_size,
            repeats=repeats,
            force=force,
            baseline=baseline,
        )[0]


def policy_to_time(runner: Runner, policy: Policy | None) -> Policy:
    if (policy := policy or runner.own_policy) is None:
        raise InputError("give the policy to time (policy=, --policy); only an exported model has its own")
    return policy


def runner_of(model: Model) -> Runner:
    return model._runner
