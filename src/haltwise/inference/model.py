"""`Model`, the public wrapper that records, runs and times any looped model."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from haltwise.core.policy import Policy, check_is_policy
from haltwise.core.protocols import LoopedModel
from haltwise.core.readouts import Readout
from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.core.trajectories import Trajectories
from haltwise.inference.backend import TorchBackend
from haltwise.inference.inputs.arrays import ArrayInputs
from haltwise.inference.predictions import Predictions
from haltwise.inference.runner import Baseline, Runner
from haltwise.inference.timing import Timing
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import InputError


class Model:
    """Runs anything that has the `LoopedModel` protocol. `haltwise.load` returns one.

    Inputs are a list, an array or a tensor, with one entry per row. `batch_size` counts rows. With
    `class_names`, in the order of the logits, answers are names. The methods' further `options` belong to a
    kind of input, as `normalisation` does to a language model's questions.
    """

    def __init__(self, module: LoopedModel | Runner, *, class_names: Sequence[str] | None = None) -> None:
        self._runner = module if isinstance(module, Runner) else own_runner(module, class_names)

    @property
    def module(self) -> Any:
        """The LoopedModel that it runs."""
        return self._runner.backend.module

    @property
    def loops(self) -> int:
        return self._runner.loops

    def predict(
        self,
        inputs: Any,
        *,
        policy: Policy | None = None,
        batch_size: int | None = None,
        force: bool = False,
        **options: Any,
    ) -> Predictions:
        """Answer each input, running only the loops that the policy asks for; all of them by default."""
        exits = self._runner.predict(self._dataset(inputs, policy, options), policy, batch_size, force)
        return self._runner.inputs.predictions(exits)

    def record(
        self,
        inputs: Any,
        *,
        labels: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        difficulty: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        readouts: Sequence[Readout] = (),
        batch_size: int | None = None,
        hidden_bytes: int = HIDDEN_BYTES,
        policy: Policy | None = None,
        **options: Any,
    ) -> Trajectories:
        """Run all loops and keep every signal. Hidden states are kept for a sample within `hidden_bytes`.

        Labels are class numbers or class names. `mask` [N, P] is true at the positions that count.
        Under a `policy` for positions, the record is of what the model does with those frozen.
        """
        given = Dataset(inputs=inputs, mask=mask, difficulty=difficulty, ids=ids, groups=groups)
        data = self._runner.inputs.from_program(given, labels, None, **options)
        runner = self._runner if policy is None else self._runner.under(policy)
        return runner.recording(data, readouts, batch_size, hidden_bytes).run()

    def bench(
        self,
        inputs: Any,
        *,
        policy: Policy | None = None,
        batch_size: int | None = None,
        repeats: int = 5,
        force: bool = False,
        baseline: Baseline | None = None,
        **options: Any,
    ) -> Timing:
        """Time the policy against full depth on these inputs, and against any `baseline(inputs)`."""
        (timing,) = self._runner.time(
            self._dataset(inputs, policy, options),
            [policy_to_time(self._runner, policy)],
            batch_size=batch_size,
            repeats=repeats,
            force=force,
            baseline=baseline,
        )
        return timing

    def _dataset(self, inputs: Any, policy: Policy | None, options: dict[str, Any]) -> Dataset:
        if policy is not None:
            check_is_policy(policy)
        return self._runner.inputs.from_program(Dataset(inputs=inputs), None, policy, **options)


def own_runner(module: LoopedModel, class_names: Sequence[str] | None = None) -> Runner:
    """The runner of a user's own module."""
    return Runner(TorchBackend(module), ArrayInputs(module, class_names))


def policy_to_time(runner: Runner, policy: Policy | None) -> Policy:
    policy = policy or runner.backend.info.own_policy
    if policy is None:
        raise InputError("give the policy to time (policy=, --policy); only an exported model has its own")
    return policy


def runner_of(model: Model) -> Runner:
    return model._runner
