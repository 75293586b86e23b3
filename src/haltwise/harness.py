"""A model class for lm-evaluation-harness. `python -m haltwise.harness` is `lm-eval` with it registered."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from haltwise.core.policy import Policy
from haltwise.inference.generation.measure import teacher_force
from haltwise.inference.language import LanguageModel, text_runner
from haltwise.inference.loading import load
from haltwise.inference.scoring.questions import Encoded
from haltwise.inference.scoring.texts import Span
from haltwise.utils.errors import InputError, import_extra
from haltwise.utils.progress import progress
from haltwise.utils.storage import PathLike

if not TYPE_CHECKING:
    try:
        import_extra("lm_eval", "lm-eval")
    except InputError as error:
        raise (SystemExit(f"haltwise: error: {error}") if __name__ == "__main__" else error) from None

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

_GENERATION_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
_CHOICES_AT_A_TIME = 64


@register_model("haltwise")
class HaltwiseLM(TemplateLM):
    """Runs the harness's tasks at a `depth`, or its generation and perplexity tasks under a `policy`.

    `pretrained` is a loaded model, or what `haltwise.load` takes along with the `loading` options.
    Exits may be written "10+20", since the harness splits its arguments at commas.
    """

    def __init__(
        self,
        pretrained: PathLike | LanguageModel,
        *,
        depth: int | None = None,
        policy: Policy | PathLike | None = None,
        force: bool = False,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **loading: Any,
    ) -> None:
        """The harness always passes batch sizes. They are unused: batches are sized in tokens and bytes."""
        super().__init__()
        if depth is not None and policy is not None:
            raise InputError("give a depth or a policy, not both")
        if isinstance(exits := loading.get("exits"), str | int):
            loading["exits"] = [int(part) if part.isdecimal() else part for part in str(exits).split("+")]
        model = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **loading)
        if not isinstance(model, LanguageModel):
            raise InputError(f"{pretrained} is not a language model")
        runner = text_runner(model)
        self.model, self.force, self._runner, self._device = model, force, runner, runner.device
        self.depth = model.loops if depth is None else depth
        self.adaptive = policy is not None
        if not isinstance(policy, Policy):
            policy = Policy.load(policy) if policy else None
        self.policy = policy or Policy.fixed(self.depth)
        self._live = runner.token_policy(self.policy, force)
        context = runner.network.context_length
        self.max_length = min(max_length or context, context)

    @property
    def eot_token_id(self) -> int:
        """The harness uses it only to stand before a text that has no context."""
        if (prefix := self._runner.tokenizer.prefix) is None:
            raise InputError("this task needs a start or end token, and the checkpoint names none")
        return prefix

    @property
    def tokenizer_name(self) -> str:
        return self._runner.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._runner.tokenizer.encode([string], special=add_special_tokens is not False)[0].tolist()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._runner.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        text = self._runner.tokenizer.render_chat(
            chat_history, {"add_generation_prompt": add_generation_prompt}
        )
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"].strip()  # the model continues it, so its turn stays open
        return text[: text.rindex(last) + len(last)]

    def _loglikelihood_tokens(self, requests: Sequence[tuple], **_: Any) -> list[tuple[float, bool]]:
        if self.adaptive:
            raise InputError(
                "the harness asks for choices one by one, so a policy cannot stop a question; give a depth, "
                "or use haltwise evaluate"
            )
        places_of = defaultdict(list)
        for place, (_texts, context, continuation) in enumerate(requests):
            if not 1 <= len(continuation) <= self.max_length:
                raise InputError(f"a continuation has {len(continuation)} tokens, not 1 to {self.max_length}")
            places_of[tuple(context[len(continuation) - self.max_length - 1 :])].append(place)
        parts = [
            (context, places[start : start + _CHOICES_AT_A_TIME])
            for context, places in places_of.items()
            for start in range(0, len(places), _CHOICES_AT_A_TIME)
        ]
        ones = np.ones(_CHOICES_AT_A_TIME, np.float32)
        items = [
            Encoded(np.array(context), [np.array(requests[p][2]) for p in places], ones)
            for context, places in parts
        ]
        results = {}
        with progress("Scoring", len(items)) as advance:
            for rows, batch in self._runner.tree_batches(items):
                seen = self.model.module.at_depth(batch, self.depth)
                for row, sums, misses in zip(
                    rows, seen["sums"].tolist(), seen["misses"].tolist(), strict=True
                ):
                    for column, place in enumerate(parts[row][1]):
                        results[place] = (sums[column], not misses[column])
                advance(len(rows))
        return [results[place] for place in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], **_: Any) -> list[float]:
        """At a depth, the model is cut there. Under a policy, each token really exits."""
        owners, windows = [], []
        for owner, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(
                ids, self.prefix_token_id, self.max_length, context_len=1
            ):
                owners.append(owner)
                windows.append(make_disjoint_window(window))
        if self.adaptive:
            wholes = [np.array(context + scored) for context, scored in windows]
            read = teacher_force(
                self._runner.network, [Span(ids[:-1], ids[1:]) for ids in wholes], self._live, None
            )
            sums = [
                -losses[-len(scored) :].sum() for (losses, _), (_, scored) in zip(read, windows, strict=True)
            ]
        else:
            sums = [total for total, _ in self._loglikelihood_tokens([(None, *window) for window in windows])]
        return np.bincount(np.array(owners, np.int64), np.array(sums), len(requests)).tolist()

    def generate_until(self, requests: Sequence[Instance], **_: Any) -> list[str]:
        places_of = defaultdict(list)
        for place, request in enumerate(requests):
            places_of[repr(request.args[1])].append(place)
        texts: dict[int, str] = {}
        for places in places_of.values():
            options = normalize_gen_kwargs(requests[places[0]].args[1])
            if unknown := sorted(options.keys() - _GENERATION_OPTIONS):
                raise InputError(f"the generation option {unknown[0]} is not implemented")
            if (room := self.max_length - options["max_gen_toks"]) < 1:
                raise InputError(f"max_gen_toks must be less than the context of {self.max_length} tokens")
            temperature = options.get("temperature", 1.0) if options["do_sample"] else 0.0
            made = self.model.generate(
                [self.tok_encode(requests[place].args[0])[-room:] or "" for place in places],
                max_new_tokens=options["max_gen_toks"],
                policy=self.policy,
                temperature=temperature,
                top_p=options.get("top_p", 1.0) if temperature else 1.0,
                stop=[stop for stop in options["until"] if stop],
                stop_tokens=self._runner.tokenizer.chat_eos,
                force=self.force,
            )
            texts |= {place: generation.text for place, generation in zip(places, made, strict=True)}
        return [texts[place] for place in range(len(requests))]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
