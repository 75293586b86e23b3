"""Tokens per second in generation, in float32 and with no early stop.

python benchmarks/generation.py transformers
python benchmarks/generation.py exits MODEL POLICY TEXTS
"""

import statistics
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

import haltwise as hw
from haltwise.cli.output import show
from haltwise.inference.model import runner_of
from haltwise.inference.timing import interleave
from haltwise.reporting.pieces import Table
from haltwise.utils.devices import choose_device, describe
from haltwise.utils.storage import read_text

TOPICS = ("tides", "how bread rises", "the rules of chess, for a child who has never seen a board", "glass")
REQUESTS = (
    "Explain {}.",
    "Write a long poem about {}.",
    "List ten facts on {}.",
    "Tell me a story about {}.",
)
PROMPT_TOKENS = 16


def transformers(
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    new_tokens: int = 32,
    batches: tuple[int, ...] = (1, 16),
    repeats: int = 3,
    device: str = "auto",
) -> None:
    """Greedy chat at full depth against transformers' generate, in turns, for batches of up to 16."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    where, rows = choose_device(device), []
    ours = hw.load(model, device=where, dtype="float32")
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(where)
    theirs.generation_config.eos_token_id = None
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    chats = [[{"role": "user", "content": ask.format(topic)}] for ask in REQUESTS for topic in TOPICS]

    def with_haltwise(batch: list) -> list[list[int]]:
        made = ours.generate(batch, max_new_tokens=new_tokens, chat=True, stop_tokens=())
        return [one.token_ids.tolist() for one in made]

    def with_transformers(batch: list) -> list[list[int]]:
        inputs = tokenizer.apply_chat_template(
            batch, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        return theirs.generate(**inputs.to(where), max_new_tokens=new_tokens, do_sample=False)[
            :, -new_tokens:
        ].tolist()

    for size in batches:
        batch = chats[:size]
        sides = {"haltwise": partial(with_haltwise, batch), "transformers": partial(with_transformers, batch)}
        equal = sides["haltwise"]() == sides["transformers"]()
        seconds = interleave(sides, repeats, where).values()
        rates = [len(batch) * new_tokens / statistics.median(times) for times in seconds]
        rows.append([len(batch), *(f"{rate:.1f}" for rate in rates), f"{rates[0] / rates[1]:.2f}×", equal])
    header = ("batch", "haltwise", "transformers", "ratio", "same tokens")
    show(Table(f"Tokens per second, {model}, {describe(where)}", header, rows))


def exits(
    model: str,
    policy: Path,
    texts: Path,
    /,
    *,
    prompts: int = 16,
    new_tokens: int = 64,
    draft_tokens: int = 4,
    window: int | None = None,
    batches: tuple[int, ...] = (1, 16),
    repeats: int = 5,
    device: str = "auto",
) -> None:
    """Full depth, exits and lossless mode, with the quality of each, on a sample of a file's long lines."""
    loaded, rule = hw.load(model, device=device, dtype="float32"), hw.Policy.load(policy)
    lines = [line for line in read_text(texts).split("\n") if len(line.split()) >= 2 * PROMPT_TOKENS]
    sample = (
        runner_of(loaded)
        .for_plain_text(window)
        .texts([lines[at] for at in np.random.default_rng(0).permutation(len(lines))[:prompts]])
    )
    starts, options = [ids[:PROMPT_TOKENS] for ids in sample], {"max_new_tokens": new_tokens}
    cost = loaded.measure_exits(sample, policy=rule, window=window, prompt_tokens=PROMPT_TOKENS, **options)
    drafting = {"policy": rule, "lossless": True, "draft_tokens": draft_tokens}
    full, verified = (loaded.generate(starts, stop_tokens=(), **options, **mode) for mode in ({}, drafting))
    exact = np.mean([(a.token_ids == b.token_ids).all() for a, b in zip(full, verified, strict=True)])
    rows = []
    for size in batches:
        early, lossless = (
            loaded.bench_generation(starts, batch_size=size, repeats=repeats, **options, **mode)
            for mode in ({"policy": rule}, drafting)
        )
        rows.append(
            [size, "full depth", f"{early.full_tokens_per_second:.0f}", "1.00×", loaded.loops, None, None]
        )
        for name, timing in {"exits": early, "lossless": lossless}.items():
            rows.append(
                [
                    *(size, name, f"{timing.policy_tokens_per_second:.0f}", f"{timing.speedup:.2f}×"),
                    f"{timing.mean_cost:.2f}",
                    timing.ceiling and f"{timing.ceiling:.2f}×",
                    timing.realised_saving and f"{timing.realised_saving:.0%}",
                ]
            )
    header = ("batch", "mode", "tokens a second", "speed-up", "cost in loops", "ceiling", "realised saving")
    show(
        Table(f"{model}, {rule}, {early.hardware}", header, rows),
        f"On {cost.tokens:,} tokens of {cost.texts} texts, and continuations of their beginnings:",
        f"Full depth: perplexity {cost.full_perplexity:.2f}.",
        f"Exits: perplexity {cost.real_perplexity:.2f} at depth {cost.real_depth:.2f}, where the record "
        f"predicts {cost.recorded_perplexity:.2f} at {cost.recorded_depth:.2f}. Full depth agrees with "
        f"{cost.token_agreement:.1%} of the generated tokens; {cost.identical:.0%} of texts are identical.",
        f"Lossless: {lossless.acceptance_rate:.1%} of drafts accepted; {exact:.0%} of texts are identical.",
    )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"transformers": transformers, "exits": exits}, description=__doc__)
