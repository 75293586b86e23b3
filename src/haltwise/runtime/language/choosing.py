"""The half of a language model's wrapper that answers questions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from haltwise.errors import log
from haltwise.hardware import dtype_name
from haltwise.models.language import Checkpoint
from haltwise.policy import Policy
from haltwise.progress import Advance
from haltwise.readouts import Readout
from haltwise.runtime.batching import Batches
from haltwise.runtime.exit import LivePolicy, run
from haltwise.runtime.language.questions import Encoder, as_questions, refuse_lone_question
from haltwise.runtime.language.record import record_questions
from haltwise.runtime.language.scoring import Scorer
from haltwise.runtime.language.tree import TreeBatches
from haltwise.runtime.model import Model, Predictions
from haltwise.runtime.record import unroll
from haltwise.runtime.timing import Timing
from haltwise.tasks.choice import pose
from haltwise.tasks.choice.question import Normalisation, QuestionSet
from haltwise.tasks.table import GivenRows
from haltwise.trajectories import HIDDEN_BYTES, Origin, Trajectories


class ChoiceModel(Model):
    """Answers questions with one exit decision for each.

    Questions are (prompt, choices) pairs, whose `normalisation` is "none" unless you give another, or a
    task's QuestionSet. Under a policy that says how its questions were posed, they may also be dicts
    with the columns of a file of questions. An answer is the index of a choice.
    """

    module: Scorer

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(Scorer(checkpoint.network))
        self._network, self._tokenizer = checkpoint.network, checkpoint.tokenizer
        self._fingerprint = checkpoint.fingerprint
        self._encoder = Encoder(self._tokenizer, self._network.context_length)
        self._batch_tokens = 1024 if self._device.type == "cpu" else 8192
        self._notices: set[str] = set()

    def __repr__(self) -> str:
        return f"<{type(self._network).__name__}: {self.loops} loops, on {self._device}>"

    @torch.inference_mode()
    def score(self, prompt: str, choices: Sequence[str]) -> NDArray[np.float32]:
        """[T, C]: each choice's summed log-probability after each loop. The texts are joined as they are."""
        encoded = self._encoder.encode(as_questions([(prompt, choices)]), "none", least_choices=1)
        return torch.cat([seen["sums"] for seen in unroll(self.module, encoded)]).numpy(force=True)

    def predict(
        self,
        inputs: Any,
        *,
        policy: Policy | None = None,
        batch_size: int | None = None,
        force: bool = False,
        normalisation: Normalisation | None = None,
    ) -> Predictions:
        """Answer each question, running only the loops that the policy asks for; all of them by default."""
        batches, live = self._prepare(inputs, policy, batch_size, force, normalisation)
        return Predictions._of(*run(self.module, batches, live))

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
        normalisation: Normalisation | None = None,
        advance: Advance = lambda questions: None,
    ) -> Trajectories:
        """Run all loops and keep every signal. Labels, ids and the like default to the questions' own.

        `advance` is called with the number of questions in each finished batch.
        """
        origin, questions = self._origin(inputs, normalisation), as_questions(inputs)
        batches = self._batches(questions, batch_size, origin)
        given = {"labels": labels, "difficulty": difficulty, "ids": ids, "groups": groups}
        recorder = record_questions(self.module, questions, batches, given, readouts, hidden_bytes, advance)
        return Trajectories._recorded(recorder, origin)

    def bench(
        self,
        inputs: Any,
        *,
        policy: Policy,
        batch_size: int | None = None,
        repeats: int = 5,
        force: bool = False,
        normalisation: Normalisation | None = None,
    ) -> Timing:
        """Time the policy against full depth on these questions."""
        batches, live = self._prepare(inputs, policy, batch_size, force, normalisation)
        return self._time(batches, [live], repeats)[0]

    def _prepare(
        self,
        inputs: Any,
        policy: Policy | None,
        batch_size: int | None,
        force: bool,
        normalisation: Normalisation | None,
    ) -> tuple[Batches, LivePolicy]:
        policy = self._or_full_depth(policy)
        own = policy.calibrated_for
        refuse_lone_question(inputs)
        if own.prompt and isinstance(inputs, Iterable):  # which a QuestionSet is not
            if not (inputs := list(inputs)):
                normalisation = own.normalisation
            elif all(isinstance(row, Mapping) for row in inputs):
                inputs = pose(GivenRows(inputs), own.prompt, own.normalisation or "none")
            elif not force:
                self._notify(
                    "these prompts are scored as they are, and the certificate covers only those posed as "
                    "the policy's were; give each question as a dict of its columns to have it posed so"
                )
        origin = self._origin(inputs, normalisation)
        live = self._live(policy, origin, force=force)
        dtype = dtype_name(self._network.embeddings.dtype)
        if (certified := (policy.calibration or {}).get("dtype", dtype)) != dtype:
            self._notify(
                f"this policy was calibrated in {certified} and runs in {dtype} here; rounding may move "
                "exits and answers, so give the same dtype, or audit the policy in this one"
            )
        return self._batches(inputs, batch_size, origin), live

    def _work(self, depth: int) -> float:
        return self._network.work(depth)

    def _origin(self, inputs: Any = None, normalisation: Normalisation | None = None) -> Origin:
        known: dict[str, Any] = {"normalisation": normalisation or "none"}
        if isinstance(inputs, QuestionSet):
            known = {name: getattr(inputs, name) for name in ("prompt", "task", "split", "seed")}
            known["normalisation"] = normalisation or inputs.normalisation
        cost = self._network.logits_cost
        return Origin.parse({"model": self._fingerprint, "unit": "question", "logits_cost": cost} | known)

    def _batches(
        self, inputs: Any, batch_size: int | None, origin: Origin | None = None, columns: int | None = None
    ) -> Batches:
        """Checks and tokenises every question, so a bad one is refused before any is run.

        `columns` fixes C, for a set that is recorded in parts.
        """
        origin = origin or self._origin(inputs)
        encoded = self._encoder.encode(as_questions(inputs), origin.normalisation or "none", columns)
        if any(question.dropped_shots for question in encoded):
            self._notify(
                f"some prompts{f' of {origin.task}' if origin.task else ''} exceed the model's context of "
                f"{self._network.context_length:,} tokens, and lose their first shots"
            )
        return self._tree_batches(encoded, batch_size)

    def _tree_batches(self, items: Sequence[Any], batch_size: int | None = None) -> Batches:
        tokens = np.array([item.tokens for item in items], np.int64)
        return TreeBatches.sized(items, tokens, self._batch_tokens, batch_size)

    def _notify(self, notice: str) -> None:
        """Once, however many parts the work comes in."""
        if notice not in self._notices:
            self._notices.add(notice)
            log.warning(notice)
