"""The wrapper that `haltwise.load` returns for a language model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from haltwise.errors import InputError
from haltwise.models.language import Checkpoint, read_checkpoint
from haltwise.policy import Policy, exit_depths
from haltwise.progress import Advance
from haltwise.readouts import Readout
from haltwise.runtime.exit import LivePolicy
from haltwise.runtime.language.choosing import ChoiceModel
from haltwise.runtime.language.continuation import Decoding, Generation, Token
from haltwise.runtime.language.generation import Generator
from haltwise.runtime.language.quality import ExitCost, agreement, perplexity, read_with_exits
from haltwise.runtime.language.texts import TextReader, record_tokens
from haltwise.runtime.language.timing import GenerationTiming, time_generation
from haltwise.storage import PathLike
from haltwise.trajectories import HIDDEN_BYTES, Origin, Trajectories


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

    def _token_origin(self, **labels: Any) -> Origin:
        cost = self._network.logits_cost
        return Origin.parse({"model": self._fingerprint, "unit": "token", "logits_cost": cost} | labels)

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
