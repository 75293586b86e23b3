"""The half of a language model's wrapper that answers questions.

The wrapper that `haltwise.load` returns for a language model.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from haltwise.core.policy import Policy, exit_depths
from haltwise.core.readouts import Readout
from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.core.trajectories import Provenance, Trajectories
from haltwise.inference.engine import Batches, LivePolicy, run, unroll
from haltwise.inference.generation.generator import Decoding, Generation, Generator, Token
from haltwise.inference.generation.measure import (
    ExitCost,
    GenerationTiming,
    agreement,
    perplexity,
    read_with_exits,
    time_generation,
)
from haltwise.inference.model import Model, Predictions
from haltwise.inference.scoring.questions import Encoder, as_questions, refuse_lone_question
from haltwise.inference.scoring.scorer import Scorer, record_questions
from haltwise.inference.scoring.texts import TextReader, record_tokens
from haltwise.inference.scoring.tree import TreeBatches
from haltwise.inference.timing import Timing
from haltwise.models.lm.checkpoint import Checkpoint, read_checkpoint
from haltwise.tasks.multiple_choice import format_questions
from haltwise.tasks.multiple_choice.questions import Normalisation, QuestionSet
from haltwise.tasks.table import GivenRows
from haltwise.utils.devices import dtype_name
from haltwise.utils.errors import InputError, log
from haltwise.utils.progress import Advance
from haltwise.utils.storage import PathLike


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
                inputs = format_questions(GivenRows(inputs), own.prompt, own.normalisation or "none")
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

    def _origin(self, inputs: Any = None, normalisation: Normalisation | None = None) -> Provenance:
        known: dict[str, Any] = {"normalisation": normalisation or "none"}
        if isinstance(inputs, QuestionSet):
            known = {name: getattr(inputs, name) for name in ("prompt", "task", "split", "seed")}
            known["normalisation"] = normalisation or inputs.normalisation
        cost = self._network.logits_cost
        return Provenance.parse({"model": self._fingerprint, "unit": "question", "logits_cost": cost} | known)

    def _batches(
        self,
        inputs: Any,
        batch_size: int | None,
        origin: Provenance | None = None,
        columns: int | None = None,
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


def load(folder: PathLike, **options: Any) -> "LanguageModel":
    """With the options of `read_checkpoint`."""
    return LanguageModel(read_checkpoint(folder, **options))


class LanguageModel(ChoiceModel):
    """Answers questions with one exit for each, and reads or writes text with one for each token.

    A text or a prompt is a string or a sequence of token ids.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._reader = TextReader(self._network, self._tokenizer)

    def generate(
        self,
        prompts: Sequence[Any],
        *,
        max_new_tokens: int = 64,
        policy: Policy | None = None,
        lossless: bool = False,
        draft_tokens: int = 4,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        stop_tokens: Sequence[int] | None = None,
        chat: bool = False,
        chat_options: Mapping[str, Any] | None = None,
        on_token: Callable[[Token], object] | None = None,
        batch_size: int | None = None,
        force: bool = False,
    ) -> list[Generation]:
        """Continue each prompt, greedily unless there is a temperature. Each token exits under the policy.

        `lossless` uses the policy only to draft, and returns full depth's greedy text. `stop_tokens`
        replace the checkpoint's. With `chat`, a prompt is a user's message or a list of messages, and
        `chat_options` go to the template. `on_token` is given each token as soon as its text is certain.
        """
        if stop_tokens is None:
            stop_tokens = self._tokenizer.chat_eos if chat else self._tokenizer.eos
        if chat_options and not chat:
            raise InputError("chat options apply only to a chat (chat=True, --chat)")
        generator = self._generator(
            policy,
            force,
            max_new_tokens=max_new_tokens,
            lossless=lossless,
            draft_tokens=draft_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop=(stop,) if isinstance(stop, str) else stop,
            stop_tokens=stop_tokens,
            batch_size=batch_size,
        )
        return generator.run(
            self._reader.prompts(prompts, max_new_tokens, chat=chat, options=chat_options), on_token
        )

    def record_text(
        self,
        texts: Sequence[Any],
        *,
        window: int | None = None,
        readouts: Sequence[Readout] = (),
        batch_size: int | None = None,
        hidden_bytes: int = HIDDEN_BYTES,
        task: str | None = None,
        split: str | None = None,
        seed: int | None = None,
        advance: Advance = lambda tokens: None,
    ) -> Trajectories:
        """A row for each token but a text's first, and a group for each text. All tokens run all loops.

        A text is read in windows of the model's context, or of `window` tokens. `task`, `split` and
        `seed` only label the record. `advance` is called with the number of tokens in each finished batch.
        """
        origin, read = self._token_origin(task=task, split=split, seed=seed), self._reader.texts(texts)
        batches = self._tree_batches(self._reader.spans(read, window), batch_size)
        return Trajectories._recorded(
            record_tokens(self._network, read, batches, readouts, hidden_bytes, advance), origin
        )

    def measure_exits(
        self,
        texts: Sequence[Any],
        *,
        policy: Policy,
        window: int | None = None,
        prompt_tokens: int = 16,
        max_new_tokens: int = 64,
        batch_size: int | None = None,
        force: bool = False,
    ) -> ExitCost:
        """What the policy costs in generation: in perplexity, and in continuing each text's beginning."""
        options = {"max_new_tokens": max_new_tokens, "batch_size": batch_size}
        early, full = (self._generator(side, force, **options) for side in (policy, None))
        if prompt_tokens < 1:
            raise InputError(f"prompt_tokens must be at least 1, not {prompt_tokens}")
        read, (readout, threshold, cap) = self._reader.texts(texts), early.policy
        prompts = self._reader.prompts([ids[:prompt_tokens] for ids in read], max_new_tokens)
        record = self.record_text(read, window=window, readouts=[readout] if readout else [], hidden_bytes=0)
        recorded = np.full(len(record), cap)
        if readout:
            recorded = exit_depths(record.signal(readout), readout.stops, threshold, cap)
        real = read_with_exits(self._network, self._reader.spans(read, window), early.policy, batch_size)
        losses, depths = map(np.concatenate, zip(*real, strict=True))
        return ExitCost(
            full_perplexity=perplexity(record.loss[:, -1]),
            recorded_perplexity=perplexity(record.loss[np.arange(len(record)), recorded - 1]),
            real_perplexity=perplexity(losses),
            recorded_depth=float(recorded.mean()),
            real_depth=float(depths.mean()),
            **agreement(self.module, prompts, full.run(prompts), early.run(prompts)),
            texts=len(read),
            tokens=len(record),
        )

    def bench_generation(
        self,
        prompts: Sequence[Any],
        *,
        policy: Policy,
        max_new_tokens: int = 64,
        lossless: bool = False,
        draft_tokens: int = 4,
        batch_size: int | None = None,
        repeats: int = 5,
        force: bool = False,
    ) -> GenerationTiming:
        """Time greedy generation under the policy against full depth. Nothing stops either side early."""
        options = {"lossless": lossless, "draft_tokens": draft_tokens, "batch_size": batch_size}
        generator = self._generator(policy, force, max_new_tokens=max_new_tokens, **options)
        read = self._reader.prompts(prompts, max_new_tokens)
        if not read or repeats < 1 or max_new_tokens < 2:
            raise InputError("timing needs at least one prompt, one repeat and two new tokens")
        return time_generation(generator, read, repeats)

    def _token_origin(self, **labels: Any) -> Provenance:
        cost = self._network.logits_cost
        return Provenance.parse({"model": self._fingerprint, "unit": "token", "logits_cost": cost} | labels)

    def _live_for_tokens(self, policy: Policy | None, force: bool) -> LivePolicy:
        live = self._live(policy, self._token_origin(), force=force)
        if live.readout and live.readout.reads == "gate_logits" and not self.module.has_gate:
            raise InputError(f"the readout {live.readout.name} reads gate_logits, which this model lacks")
        return live

    def _generator(self, policy: Policy | None, force: bool, **options: Any) -> Generator:
        decoding, live = Decoding.parse(options), self._live_for_tokens(policy, force)
        if decoding.lossless and (policy is None or decoding.temperature):
            raise InputError("lossless mode needs a policy to draft with, and is greedy: give no temperature")
        if decoding.top_p < 1 and not decoding.temperature:
            raise InputError("top_p applies only to sampling; give a temperature above 0")
        if policy and policy.calibration and not decoding.lossless:
            self._notify(
                "this policy's certificate comes from a record at full depth, and does not cover generation; "
                "measure what it costs there (measure_exits, --measure), or use lossless mode"
            )
        return Generator(self._network, self._tokenizer, decoding, live)
