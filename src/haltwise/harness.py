"""A model class for lm-evaluation-harness. `python -m haltwise.harness` is `lm-eval` with it registered."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from haltwise.core.policy import Policy
from haltwise.inference.generation.measure import teacher_force
from haltwise.inference.inputs.tokens import Span
from haltwise.inference.language import LanguageModel, text_runner, token_policy
from haltwise.inference.loading import load
from haltwise.inference.scoring.questions import Encoded
from haltwise.inference.scoring.scorer import tree_batches
from haltwise.models.lm.checkpoint import NEUTRAL_DECODING
from haltwise.utils.errors import InputError, import_extra
from haltwise.utils.progress import progress
from haltwise.utils.storage import PathLike, digest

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

_GENERATION_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "seed"}
# Options that are not implemented, with the values at which they do nothing.
_NEUTRAL_SAMPLING = {"top_k": (0, -1), "min_p": (0,), "typical_p": (1,)}
_NEUTRAL = {key: (value,) for key, value in NEUTRAL_DECODING.items()} | {"num_return_sequences": (1,)}
_NEUTRAL_ARGUMENTS: dict[str, tuple] = {
    "backend": ("default", "causal"),
    "truncation": (False,),
    "parallelize": (False,),
}
_NEUTRAL_ARGUMENTS |= dict.fromkeys(
    ("trust_remote_code", "use_fast_tokenizer", "logits_cache"), (True, False)
)
_LOADING = {"revision", "exits", "seed", "loops", "device", "dtype", "compile", "like"}
_CHOICES_AT_A_TIME = 64
_PROMPTS_AT_A_TIME = 512  # the harness's cache keeps each such part, if the run is interrupted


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
        add_bos_token: bool | None = None,
        **loading: Any,
    ) -> None:
        """The harness always passes batch sizes. They are unused: batches are sized in tokens and bytes."""
        super().__init__()
        if depth is not None and policy is not None:
            raise InputError("give a depth or a policy, not both")
        _refuse_others("argument", loading, _LOADING, _NEUTRAL_ARGUMENTS)
        self.add_bos_token = add_bos_token
        loading = {key: loading[key] for key in loading.keys() & _LOADING}
        if isinstance(exits := loading.get("exits"), str | int):
            loading["exits"] = [int(part) if part.isdecimal() else part for part in str(exits).split("+")]
        model = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **loading)
        if not isinstance(model, LanguageModel):
            raise InputError(f"{pretrained} is not a language model")
        runner = text_runner(model)
        self.model = model
        self.force = force
        self._texts = runner.inputs
        self._device = runner.device
        self.depth = model.loops if depth is None else depth
        self.adaptive = policy is not None
        if not isinstance(policy, Policy):
            policy = Policy.load(policy) if policy else None
        self.policy = policy or Policy.fixed(self.depth)
        self._live = token_policy(model, self.policy, force)
        context = self._texts.network.context_length
        self.max_length = min(max_length or context, context)

    @property
    def eot_token_id(self) -> int:
        """The harness uses it only to stand before a text that has no context."""
        if (prefix := self._texts.tokenizer.prefix) is None:
            raise InputError("this task needs a start or end token, and the checkpoint names none")
        return prefix

    @property
    def tokenizer_name(self) -> str:
        return digest(*self._texts.checkpoint.fingerprints)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        special = self.add_bos_token if add_special_tokens is None else add_special_tokens
        ids = self._texts.tokenizer.encode([string], special=special is not False)[0].tolist()
        is_missing = special and self.add_bos_token and ids[:1] != [self.eot_token_id]
        return [self.eot_token_id, *ids] if is_missing else ids

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._texts.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {"continue_final_message": not add_generation_prompt}
        return self._texts.tokenizer.render_chat(chat_history, options)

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
            for rows, batch in tree_batches(self._texts.network, items):
                seen = self.model.module.at_depth(batch, self.depth)
                for row, sums, misses in zip(
                    rows, seen["sums"].tolist(), seen["misses"].tolist(), strict=True
                ):
                    for column, place in enumerate(parts[row][1]):
                        results[place] = (sums[column], not misses[column])
                        if texts := requests[place][0]:
                            self.cache_hook.add_partial("loglikelihood", texts, results[place])
                advance(len(rows))
        return [results[place] for place in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], **_: Any) -> list[float]:
        """At a depth, the model is cut there. Under a policy, each token really exits."""
        owners = []
        windows = []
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
                self._texts.network, [Span(ids[:-1], ids[1:]) for ids in wholes], self._live, None
            )
            sums = [
                -losses[-len(scored) :].sum() for (losses, _), (_, scored) in zip(read, windows, strict=True)
            ]
        else:
            sums = [total for total, _ in self._loglikelihood_tokens([(None, *window) for window in windows])]
        totals = np.bincount(np.array(owners, np.int64), np.array(sums), len(requests)).tolist()
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], **_: Any) -> list[str]:
        places_of = defaultdict(list)
        for place, request in enumerate(requests):
            places_of[repr(request.args[1])].append(place)
        texts: dict[int, str] = {}
        for alike in places_of.values():
            for start in range(0, len(alike), _PROMPTS_AT_A_TIME):
                places = alike[start : start + _PROMPTS_AT_A_TIME]
                made = self._generate(
                    [requests[place].args[0] for place in places], requests[alike[0]].args[1]
                )
                for place, text in zip(places, made, strict=True):
                    self.cache_hook.add_partial("generate_until", requests[place].args, text)
                    texts[place] = text
        return [texts[place] for place in range(len(requests))]

    def _generate(self, prompts: list[str], given: dict[str, Any]) -> list[str]:
        options = normalize_gen_kwargs(given)
        tokenizer = self._texts.tokenizer
        temperature = options.get("temperature", 1.0) if options["do_sample"] else 0.0
        known = _GENERATION_OPTIONS if temperature else _GENERATION_OPTIONS | _NEUTRAL_SAMPLING.keys()
        _refuse_others("generation option", options, known, _NEUTRAL | _NEUTRAL_SAMPLING)
        if (room := self.max_length - options["max_gen_toks"]) < 1:
            raise InputError(f"max_gen_toks must be less than the context of {self.max_length} tokens")
        stops = [stop for stop in options["until"] if stop]
        made = self.model.generate(
            [self.tok_encode(prompt)[-room:] or "" for prompt in prompts],
            max_new_tokens=options["max_gen_toks"],
            policy=self.policy,
            temperature=temperature,
            top_p=options.get("top_p", 1.0) if temperature else 1.0,
            seed=options.get("seed", int(torch.randint(2**31, ()))),  # the harness's --seed seeds PyTorch
            stop=stops,
            stop_tokens=tokenizer.chat_eos,
            force=self.force,
        )
        texts = []
        for one in made:  # the harness's own models decode the new tokens alone, without the special ones
            ids = one.token_ids[: -1 if one.ending == "stop token" else None].tolist()
            texts.append(
                reduce(lambda text, stop: text.partition(stop)[0], stops, tokenizer.backend.decode(ids))
            )
        return texts


def _refuse_others(
    what: str, given: Mapping[str, Any], known: Collection[str], neutral: Mapping[str, tuple]
) -> None:
    for name, value in given.items():
        if name not in known and value is not None and value not in neutral.get(name, ()):
            raise InputError(f"the {what} {name} = {value!r:.60} is not implemented; leave it out")


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
