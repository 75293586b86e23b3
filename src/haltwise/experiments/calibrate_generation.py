"""`haltwise.calibrate_generation`, which runs a language model for the certificate of its generated text."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np

from haltwise.analysis.calibrate import SELECTION_FRACTION, examples_needed
from haltwise.analysis.generation import (
    TextBound,
    Trial,
    certify,
    plan_chain,
    token_f1,
)
from haltwise.analysis.options import CONFIDENCE
from haltwise.analysis.splits import check_rate
from haltwise.core.certificate import GenerationCertificate, TextDifference
from haltwise.core.policy import Policy
from haltwise.core.readouts import Readout, find
from haltwise.core.trajectories import Trajectories
from haltwise.inference.generation.generator import Decoding, Generation
from haltwise.inference.language import LanguageModel, conditions, text_runner, token_policy
from haltwise.models.lm.tokenizer import Ids
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import InputError, check_type, log, unknown
from haltwise.utils.progress import progress
from haltwise.utils.storage import digest


def calibrate_generation(
    model: LanguageModel,
    prompts: Sequence[Any],
    *,
    max_difference: float = 0.1,
    confidence: float = CONFIDENCE,
    difference: TextDifference = "any",
    readouts: Sequence[str | Readout] | None = None,
    max_new_tokens: int = 64,
    stop: str | Sequence[str] = (),
    chat: bool = False,
    chat_options: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
) -> Policy:
    """The cheapest policy whose greedy text is certified to stay close to full depth's. It needs no labels.

    With `difference="any"`, at most the fraction `max_difference` of prompts get another continuation. With
    "f1", the mean of 1 - token F1 is at most that. The prompts must be independent, and like those that will
    be served. The other options are `generate`'s, and the certificate holds only under the same ones.
    """
    check_type("the model", model, LanguageModel, "open a language model with haltwise.load")
    check_rate("max_difference", max_difference)
    check_rate("confidence", confidence)
    if difference not in get_args(TextDifference):
        raise unknown("difference", str(difference), get_args(TextDifference))
    if isinstance(readouts, str | Readout):
        raise InputError('give readouts as a list, such as ["gate"]')
    runner = text_runner(model)
    bound = TextBound(difference, max_difference, confidence)
    given = [find(each) if isinstance(each, str) else each for each in readouts or ()]
    for readout in given:
        token_policy(model, Policy(readout, 0), force=False)
    read = runner.inputs.prompts(prompts, max_new_tokens, chat=chat, options=chat_options)
    selection, certifying = _split(read, bound)
    tokenizer = runner.inputs.tokenizer
    stop_tokens = tokenizer.chat_eos if chat else tokenizer.eos
    stop = (stop,) if isinstance(stop, str) else stop
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "stop": stop, "stop_tokens": stop_tokens}

    def shown(description: str, prompts: list[Ids], policy: Policy | None = None) -> list[Generation]:
        with progress(description, len(prompts) * max_new_tokens) as advance:
            return model.generate(
                prompts, policy=policy, batch_size=batch_size, on_token=lambda _: advance(1), **options
            )

    chain = []
    if record := _record(model, selection, shown("planning", selection), given):
        chain = plan_chain(record, given or [*map(find, record.readouts)], bound, len(selection))
    full = shown("full depth", certifying) if chain else []

    def run(policy: Policy) -> Trial:
        early = shown(str(policy), certifying, policy)
        differences = [
            float(a.text != b.text)
            if difference == "any"
            else 1 - token_f1(a.token_ids.tolist(), b.token_ids.tolist())
            for a, b in zip(full, early, strict=True)
        ]
        return Trial(np.array(differences), np.concatenate([each.depths[1:] for each in early]))

    covered = conditions(model, Decoding.parse(options), chat, chat_options)
    full_depth = GenerationCertificate(
        method="generation",
        certified=True,
        origin=runner.origin(Dataset(inputs=[])),
        reference="full depth",
        loss="any difference" if difference == "any" else "1 - token F1",
        rows_fingerprint=digest(*certifying),
        difference=difference,
        max_difference=max_difference,
        confidence=confidence,
        n=len(certifying),
        loops=model.loops,
        depth=model.loops,
        mean_difference=0.0,
        p_value=None,
        dtype=covered.pop("dtype"),
        generation=covered,
    )
    return certify(chain, run, bound, full_depth, runner.backend.logits_cost)


def _split(prompts: list[Ids], bound: TextBound) -> tuple[list[Ids], list[Ids]]:
    """The prompts that plan, and those that certify. Copies count once, and their order does not matter."""
    distinct = [ids for _, ids in sorted({ids.tobytes(): ids for ids in prompts}.items())]
    needed = max(examples_needed(bound.limit, bound.confidence), 4)
    if len(distinct) < needed:
        raise InputError(
            f"a difference of at most {bound.limit:g} with a confidence of {bound.confidence:g} needs at "
            f"least {needed:,} different prompts, and there are {len(distinct):,}; give more, or allow a "
            f"larger one"
        )
    if len(distinct) < len(prompts):
        log.warning(f"{len(prompts) - len(distinct):,} prompts repeat others, and are left out")
    shuffled = [distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))]
    count = int(SELECTION_FRACTION * len(distinct))
    return shuffled[:count], shuffled[count:]


def _record(
    model: LanguageModel, prompts: list[Ids], made: list[Generation], readouts: Sequence[Readout]
) -> Trajectories | None:
    """A record of the new tokens that could have exited early, if there are any."""
    texts = [np.concatenate([ids, each.token_ids]) for ids, each in zip(prompts, made, strict=True)]
    could_exit = np.concatenate(
        [np.arange(1, len(text)) > len(ids) for ids, text in zip(prompts, texts, strict=True)]
    )
    if model.loops == 1 or not could_exit.any():
        return None
    return model.record_text(texts, readouts=readouts, hidden_bytes=0).take(could_exit)
