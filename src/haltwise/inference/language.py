"""`LanguageModel`, the public wrapper that `haltwise.load` returns for a language model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.core.policy import Policy, check_is_for_rows, exit_depths
from haltwise.core.readouts import Readout, missing_field
from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.core.trajectories import Trajectories
from haltwise.inference.engine import LivePolicy, unroll
from haltwise.inference.generation.generator import Decoding, Generation, Generator, Token
from haltwise.inference.generation.measure import (
    ExitCost,
    GenerationTiming,
    agreement,
    perplexity,
    teacher_force,
    time_generation,
)
from haltwise.inference.inputs.questions import QuestionInputs
from haltwise.inference.inputs.tokens import TokenInputs
from haltwise.inference.model import Model, runner_of
from haltwise.inference.runner import Runner
from haltwise.inference.scoring.questions import QuestionEncoder, as_questions
from haltwise.inference.scoring.scorer import language_backend
from haltwise.models.lm.checkpoint import Checkpoint
from haltwise.tasks.base import Dataset
from haltwise.utils.devices import dtype_name
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json, digest


class LanguageModel(Model):
    """Answers questions with one exit for each, and reads or writes text with one for each token.

    Questions are (prompt, choices) pairs, whose `normalisation` is "none" unless you give another, or a
    task's QuestionSet. Under a policy that stores its prompt template, they may also be dicts with the
    columns of a file of questions. An answer is the index of a choice. A text or a prompt is a string or a
    sequence of token ids.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        backend = language_backend(checkpoint)
        super().__init__(Runner(backend, QuestionInputs(checkpoint)))
        self._texts = TokenInputs(checkpoint)
        self._network = checkpoint.network
        self._tokenizer = checkpoint.tokenizer

    def __repr__(self) -> str:
        runner = runner_of(self)
        return (
            f"<{type(self._network).__name__}: {self.loops} {runner.backend.info.step}s, on {runner.device}>"
        )

    @torch.inference_mode()
    def score(self, prompt: str, choices: Sequence[str]) -> NDArray[np.float32]:
        """[T, C]: each choice's summed log-probability after each loop. The texts are joined as they are."""
        encoder = QuestionEncoder(self._tokenizer, self._network.context_length)
        encoded = encoder.encode(as_questions([(prompt, choices)]), "none", least_choices=1)
        return torch.cat([seen["logits"] for seen in unroll(self.module, encoded, ("logits",))]).numpy(
            force=True
        )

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

        `lossless` is self-speculative decoding: the policy only drafts, and the result is full depth's greedy
        text. `stop_tokens` replace the checkpoint's. With `chat`, a prompt is a user's message or a list of
        messages, and `chat_options` go to the template. `on_token` is given each token as soon as its text is
        certain.
        """
        if stop_tokens is None:
            stop_tokens = self._tokenizer.chat_eos if chat else self._tokenizer.eos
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
        for name in self._texts.checkpoint.decoding_options:
            self._texts.warn_once(
                f"this checkpoint's generation_config.json sets {name}, which is not applied"
            )
        if not lossless:
            used = conditions(self, generator.decoding, chat, chat_options)
            text_runner(self).resolve(policy, force=force, decoding=used)
        return generator.run(
            self._texts.prompts(prompts, max_new_tokens, chat=chat, options=chat_options), on_token
        )

    def record_text(
        self,
        texts: Sequence[Any],
        *,
        window: int | None = None,
        readouts: Sequence[Readout] = (),
        batch_size: int | None = None,
        hidden_bytes: int = HIDDEN_BYTES,
    ) -> Trajectories:
        """A row for each token but a text's first, and a group for each text. All tokens run all loops.

        A text is read in windows of the model's context, or of `window` tokens.
        """
        runner = Runner(runner_of(self).backend, TokenInputs(self._texts.checkpoint, window))
        return runner.recording(Dataset(inputs=texts), readouts, batch_size, hidden_bytes).run()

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
        read = self._texts.texts(texts)
        readout, threshold, cap, _ = early.policy
        prompts = self._texts.prompts([ids[:prompt_tokens] for ids in read], max_new_tokens)
        record = self.record_text(read, window=window, readouts=[readout] if readout else [], hidden_bytes=0)
        recorded = np.full(len(record), cap)
        if readout:
            recorded = exit_depths(record.signal(readout), readout.stops, threshold, cap)
        real = teacher_force(
            self._network, TokenInputs(self._texts.checkpoint, window).spans(read), early.policy, batch_size
        )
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
        read = self._texts.prompts(prompts, max_new_tokens)
        if not read or repeats < 1 or max_new_tokens < 2:
            raise InputError("timing needs at least one prompt, one repeat and two new tokens")
        return time_generation(generator, read, repeats)

    def _generator(self, policy: Policy | None, force: bool, **options: Any) -> Generator:
        decoding = Decoding.parse(options)
        live = token_policy(self, policy, force)
        if decoding.lossless and (policy is None or decoding.temperature):
            raise InputError("lossless mode needs a policy to draft with, and is greedy: give no temperature")
        if decoding.top_p < 1 and not decoding.temperature:
            raise InputError("top_p applies only to sampling; give a temperature above 0")
        return Generator(self._network, self._tokenizer, decoding, live, self._texts.warn_once)


def conditions(
    model: LanguageModel, decoding: Decoding, chat: bool, chat_options: Mapping[str, Any] | None
) -> Json:
    """The options that change what a policy generates, as a certificate stores them."""
    templates = text_runner(model).inputs.tokenizer.chat.templates
    return {
        "max_new_tokens": decoding.max_new_tokens,
        "chat": chat,
        "chat_template": digest(dict(templates), repr(sorted((chat_options or {}).items())))
        if chat
        else None,
        "stop": sorted(decoding.stop),
        "stop_tokens": sorted(set(decoding.stop_tokens)),
        "temperature": decoding.temperature,
        "dtype": dtype_name(runner_of(model).dtype),
    }


def text_runner(model: LanguageModel) -> Runner[TokenInputs]:
    """The runner for a model's texts and prompts."""
    return Runner(runner_of(model).backend, model._texts)


def token_policy(model: LanguageModel, policy: Policy | None, force: bool) -> LivePolicy:
    """A policy as the decoder follows it, after checking that it is for this model's tokens."""
    if isinstance(policy, Policy):
        check_is_for_rows(policy, "used to generate")
    live = text_runner(model).resolve(policy, force=force)
    if live.readout and live.readout.reads == "gate_logits" and not model.module.has_gate:
        raise missing_field(live.readout)
    return live
