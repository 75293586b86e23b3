"""Tokens per second in generation, in float32 and with no early stop.

python benchmarks/generation.py transformers
python benchmarks/generation.py exits MODEL TEXTS --readout gate --threshold 0.5
python benchmarks/generation.py ouro-shaped
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import scipy.optimize
import tokenizers
import torch
import tyro

import haltwise as hw
from haltwise.cli.output import show
from haltwise.inference.generation.decoder import Decoder
from haltwise.inference.language import LanguageModel, text_runner
from haltwise.inference.model import runner_of
from haltwise.inference.timing import Stopwatch, interleave
from haltwise.models.lm.checkpoint import Checkpoint
from haltwise.models.lm.ouro import Ouro, OuroConfig
from haltwise.models.lm.products import MOST_PACKED_BYTES
from haltwise.models.lm.tokenizer import Tokenizer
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
STAGES = {"loop": "block", "_leaving": "exit rule", "_fill_skipped_kv": "cache fill"}  # of a Decoder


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
    texts: Path,
    /,
    *,
    readout: str,
    threshold: float,
    prompts: int = 64,
    new_tokens: int = 64,
    draft_tokens: int = 4,
    window: int | None = None,
    batches: tuple[int, ...] = (1, 16),
    repeats: int = 5,
    device: str = "auto",
) -> None:
    """Full depth, exits and lossless mode, with the quality of each, on a sample of a file's long lines."""
    loaded, rule = hw.load(model, device=device, dtype="float32"), hw.Policy(readout, threshold)
    lines = [line for line in read_text(texts).split("\n") if len(line.split()) >= 2 * PROMPT_TOKENS]
    chosen = np.random.default_rng(0).permutation(len(lines))[:prompts]
    sample = text_runner(loaded).inputs.texts([lines[at] for at in chosen])
    starts, options = [ids[:PROMPT_TOKENS] for ids in sample], {"max_new_tokens": new_tokens}
    cost = loaded.measure_exits(sample, policy=rule, window=window, prompt_tokens=PROMPT_TOKENS, **options)
    drafting = {"policy": rule, "lossless": True, "draft_tokens": draft_tokens}
    full, verified = (loaded.generate(starts, stop_tokens=(), **options, **mode) for mode in ({}, drafting))
    exact = np.mean([(a.token_ids == b.token_ids).all() for a, b in zip(full, verified, strict=True)])
    groups = {size: starts[: 4 * size] for size in batches}
    show(
        speeds(model, loaded, rule, groups, repeats, draft_tokens, new_tokens),
        profile(loaded, rule, groups, new_tokens),
        f"On {cost.tokens:,} tokens of {cost.texts} texts, and continuations of their beginnings:",
        f"Full depth: perplexity {cost.full_perplexity:.2f}.",
        f"Exits: perplexity {cost.real_perplexity:.2f} at depth {cost.real_depth:.2f}, where the record "
        f"predicts {cost.recorded_perplexity:.2f} at {cost.recorded_depth:.2f}. Full depth agrees with "
        f"{cost.token_agreement:.1%} of the generated tokens; {cost.identical:.0%} of texts are identical.",
        f"Lossless: {exact:.0%} of texts are identical.",
    )


def ouro_shaped(
    *,
    width: int = 768,
    layers: int = 2,
    vocabulary: int = 1536,
    depth: float = 2.0,
    new_tokens: int = 24,
    batches: tuple[int, ...] = (1, 16, 64),
    queue: int = 6,
    repeats: int = 3,
    device: str = "auto",
) -> None:
    """Ouro's architecture with random weights, whose gate's threshold is set to give a mean `depth` of 4.

    With the default vocabulary, the head has 8% of the block's weights, as in Ouro-1.4B. Each batch size gets
    `queue` times as many prompts, of 8 random tokens each. With 1, no prompt is ever waiting.
    """
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 128}
    torch.manual_seed(0)
    network = Ouro(OuroConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes)).initialise()
    torch.nn.init.normal_(network.model.early_exit_gate.weight, std=width**-0.5)
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(vocabulary)})
    tokenizer = Tokenizer(tokenizers.Tokenizer(words))
    model = LanguageModel(Checkpoint(network.to(choose_device(device)), tokenizer, "random"))
    prompts = list(np.random.default_rng(0).integers(vocabulary, size=(max(queue * max(batches), 16), 8)))

    def excess_depth(threshold: float) -> float:
        made = model.generate(prompts[:16], max_new_tokens=6, policy=hw.Policy("gate", threshold))
        return np.mean([one.depths[1:] for one in made]) - depth

    policy = hw.Policy("gate", scipy.optimize.bisect(excess_depth, 0, 1, xtol=0.02))
    groups = {size: prompts[: queue * size] for size in batches}
    show(
        speeds("Random weights", model, policy, groups, repeats, 0, new_tokens),
        profile(model, policy, groups, new_tokens),
        packing(model, groups),
    )


def packing(model: LanguageModel, prompts: dict[int, list]) -> Table:
    """Full depth with packed weights, against the same with no room for any."""

    def generate(group: list, room: int) -> None:
        with patch("haltwise.models.lm.products.MOST_PACKED_BYTES", room):
            model.generate(group, max_new_tokens=8)

    rows = []
    for size, group in prompts.items():
        sides = {room: partial(generate, group[:size], room) for room in (MOST_PACKED_BYTES, 0)}
        packed, plain = map(statistics.median, interleave(sides, 5, runner_of(model).device).values())
        rows.append([size, f"{plain / packed:.2f}×"])
    return Table("What packed weights gain at full depth", ("batch", "speed-up"), rows)


def speeds(
    title: str,
    model: LanguageModel,
    policy: hw.Policy,
    prompts: dict[int, list],
    repeats: int,
    draft_tokens: int,
    new_tokens: int,
) -> Table:
    """A row for exits at each batch size, and one for lossless mode if there are `draft_tokens`."""
    modes = {"exits": {}} | (
        {"lossless": {"lossless": True, "draft_tokens": draft_tokens}} if draft_tokens else {}
    )
    rows = []
    for (size, group), (mode, options) in product(prompts.items(), modes.items()):
        timed = model.bench_generation(
            group, policy=policy, max_new_tokens=new_tokens, batch_size=size, repeats=repeats, **options
        )
        rows.append(
            [
                *(size, mode, f"{timed.full_tokens_per_second:.0f}", f"{timed.mean_depth:.2f}"),
                "{:.2f}× ({:.2f} to {:.2f})".format(timed.speedup, *timed.speedup_range),
                timed.ceiling and f"{timed.ceiling:.2f}×",
                timed.realised_saving and f"{timed.realised_saving:.0%}",
                timed.acceptance_rate and f"{timed.acceptance_rate:.0%}",
            ]
        )
    header = (
        "batch",
        "mode",
        "full depth's tokens/s",
        "depth",
        "speed-up",
        "ceiling",
        "realised",
        "accepted",
    )
    return Table(f"{title}, {policy}, {timed.hardware}", header, rows)


def profile(model: LanguageModel, policy: hw.Policy, prompts: dict[int, list], new_tokens: int) -> Table:
    """Where a CPU's time goes in one run of each side, and how full the block's batches are."""
    watches, decoded, rows = defaultdict(partial(Stopwatch, choose_device("cpu"))), [], []

    def timed(name: str, method: Callable) -> Callable:
        def call(*arguments: Any) -> Any:
            if name == "loop":
                decoded.append(arguments[-1])
            return watches[name].run(method, *arguments)

        return call

    with ExitStack() as patches:
        for name in [*STAGES, "run"]:
            patches.enter_context(patch.object(Decoder, name, timed(name, getattr(Decoder, name))))
        for (size, group), rule in product(prompts.items(), (None, policy)):
            watches.clear()
            decoded.clear()
            model.generate(group, policy=rule, max_new_tokens=new_tokens, batch_size=size, stop_tokens=())
            parts = [watches[name].seconds for name in STAGES]
            times = (f"{1000 * each:,.0f}" for each in (*parts, watches["run"].seconds - sum(parts)))
            rows.append([size, "exits" if rule else "full", len(decoded), f"{np.mean(decoded):.1f}", *times])
    return Table("Milliseconds", ("batch", "mode", "calls", "rows a call", *STAGES.values(), "other"), rows)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"transformers": transformers, "exits": exits, "ouro-shaped": ouro_shaped}, description=__doc__
    )
