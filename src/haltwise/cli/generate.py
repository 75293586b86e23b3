"""The commands that generate text, and that certify a policy for doing so."""

import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Console
from rich.style import Style
from tyro.conf import UseAppendAction, arg

from haltwise.cli import options as flags
from haltwise.cli.output import print_json, show, show_next
from haltwise.reporting.pieces import Table
from haltwise.utils.errors import InputError, escape_control_characters, log
from haltwise.utils.storage import UTF8, check_out, check_replaceable, codec, read_text, undecodable

if TYPE_CHECKING:
    from haltwise.inference.generation.generator import Generation
    from haltwise.inference.language import LanguageModel

# From shallow to deep, among the terminal's 256 colours that read well on light and on dark.
COLOURS = (33, 38, 36, 70, 142, 172, 166, 160)
DRAFT_TOKENS = 4
MEASURED_PROMPT = 16  # tokens of each sample text that are continued


def generate(
    model: str,
    /,
    *,
    prompts: Annotated[tuple[str, ...], UseAppendAction, arg(name="prompt", metavar="TEXT")] = (),
    file: Path | None = None,
    policy: Path | None = None,
    readout: flags.ReadoutName = None,
    threshold: flags.Threshold = None,
    max_new_tokens: int = 64,
    lossless: bool = False,
    draft_tokens: int = DRAFT_TOKENS,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    stop: Annotated[tuple[str, ...], UseAppendAction, arg(metavar="TEXT")] = (),
    chat: bool = False,
    system: str | None = None,
    thinking: bool = False,
    measure: bool = False,
    encoding: flags.Encoding = UTF8,
    batch_size: int | None = None,
    loading: flags.LoadFlags = flags.DEFAULT_LOAD,
    signals: flags.Signals = (),
    force: flags.Force = False,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    json: flags.Json = False,
) -> None:
    """Generate text, with a depth for each token. A terminal shows the depths as colours.

    For example: haltwise generate MODEL --prompt "The tide" --readout top1 --threshold 0.9

    Args:
        model: A hub name, a checkpoint folder or a run's folder.
        prompts: A prompt. May be repeated. By default, all of standard input is one prompt.
        file: A text file with a prompt on each line.
        policy: A policy.json. Without one, every loop runs.
        max_new_tokens: The most tokens to add to each prompt.
        lossless: Self-speculative decoding: draft under the policy, and verify at full depth.
        draft_tokens: The most drafted tokens that wait to be verified.
        temperature: Sample at this temperature; 0 is greedy.
        top_p: Sample among the likeliest tokens that reach this probability.
        seed: The seed for sampling.
        stop: Stop before this text. May be repeated.
        chat: Each prompt is a user's message, put through the checkpoint's chat template.
        system: The system message of a chat.
        thinking: Ask the chat template for reasoning first, as Ouro's Thinking models can.
        measure: Print no text, but what the policy costs and saves. The prompts are then sample texts.
        batch_size: Prompts in a batch. By default as many as fit, up to 64.
    """
    from haltwise.inference.language import text_runner

    as_chat = _Chat(chat, system, thinking)
    if measure and (not (policy or readout) or chat or temperature or top_p != 1 or stop):
        raise InputError("--measure needs a --policy, and takes no options for chat, sampling or stopping")
    if seed and not temperature:
        log.warning("--seed does nothing without a --temperature; Huginn's first state takes --state-seed")
    if draft_tokens != DRAFT_TOKENS and not lossless:
        log.warning("--draft-tokens does nothing without --lossless")
    texts = _read_prompts(prompts, file, encoding)
    flags.import_code(signals)
    loaded_policy = flags.chosen_policy(policy, readout, threshold)
    loaded = _load(model, loading, like=loaded_policy, device=device, dtype=dtype)
    common: dict[str, Any] = {
        "policy": loaded_policy,
        "max_new_tokens": max_new_tokens,
        "batch_size": batch_size,
        "force": force,
    }
    drafting: dict[str, Any] = {"lossless": lossless, "draft_tokens": draft_tokens}
    if measure:
        quality = (
            {} if lossless else asdict(loaded.measure_exits(texts, prompt_tokens=MEASURED_PROMPT, **common))
        )
        beginnings = [ids[:MEASURED_PROMPT] for ids in text_runner(loaded).inputs.texts(texts)]
        _print_measures(quality, asdict(loaded.bench_generation(beginnings, **common, **drafting)), json)
        return
    colours, streaming = DepthColours(loaded.loops), len(texts) == 1 and not json
    made = loaded.generate(
        as_chat.prompts(texts),
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        stop=stop,
        on_token=(lambda token: print(colours.paint(token.text, token.depth), end="", flush=True))
        if streaming
        else None,
        **as_chat.options,
        **common,
        **drafting,
    )
    if json:
        print_json([_as_json(text, one) for text, one in zip(texts, made, strict=True)])
        return
    if streaming:
        print()
    else:
        for text, one in zip(texts, made, strict=True):
            painted = "".join(map(colours.paint, one.pieces, one.depths))
            print(escape_control_characters(text), painted, sep="\n" if chat else "", end="\n\n")
    sys.stdout.flush()
    print(_summary(made, loaded.loops) + colours.legend(), file=sys.stderr)


def calibrate_generation(
    model: str,
    /,
    *,
    file: Path,
    out: Path,
    max_difference: float = 0.1,
    confidence: float = 0.95,
    difference: Literal["any", "f1"] = "any",
    readouts: Annotated[tuple[str, ...], UseAppendAction, arg(name="readout", metavar="NAME")] = (),
    max_new_tokens: int = 64,
    stop: Annotated[tuple[str, ...], UseAppendAction, arg(metavar="TEXT")] = (),
    chat: bool = False,
    system: str | None = None,
    thinking: bool = False,
    encoding: flags.Encoding = UTF8,
    batch_size: int | None = None,
    loading: flags.LoadFlags = flags.DEFAULT_LOAD,
    signals: flags.Signals = (),
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    json: flags.Json = False,
) -> None:
    """Choose the cheapest threshold whose text is certified to stay close to full depth's.

    For example: haltwise calibrate-generation MODEL --file prompts.txt --out policy.json

    Args:
        model: A hub name, a checkpoint folder or a run's folder.
        file: A text file with a prompt on each line. They should be like those that you will serve.
        out: Save the policy in this JSON file.
        max_difference: The mean difference from full depth's text that is allowed, from 0 to 1.
        confidence: How sure the certificate must be.
        difference: any counts a continuation that differs at all as 1. f1 counts 1 minus its token F1.
        readouts: Try only this readout. May be repeated.
        max_new_tokens: The most tokens to add to each prompt.
        stop: Stop before this text. May be repeated.
        chat: Each prompt is a user's message, put through the checkpoint's chat template.
        system: The system message of a chat.
        thinking: Ask the chat template for reasoning first.
        batch_size: Prompts in a batch. By default as many as fit, up to 64.
    """
    as_chat, texts = _Chat(chat, system, thinking), _read_prompts((), file, encoding)
    check_out(out, file)
    own = flags.import_code(signals)
    import haltwise as hw

    check_replaceable(out, hw.Policy.load)
    policy = hw.calibrate_generation(
        _load(model, loading, device=device, dtype=dtype),
        as_chat.prompts(texts),
        max_difference=max_difference,
        confidence=confidence,
        difference=difference,
        readouts=[*readouts, *own] or None,
        max_new_tokens=max_new_tokens,
        stop=stop,
        batch_size=batch_size,
        **as_chat.options,
    )
    found: dict[str, Any] = (policy.calibration or {}) | {
        "loaded_as": {"source": model, **loading.model_dump(mode="json")}
    }
    replace(policy, calibration=found).save(out)
    same = ["--max-new-tokens", str(max_new_tokens), *(part for text in stop for part in ("--stop", text))]
    if json:
        print_json(found)
        return
    show(found["statement"])
    show_next("generate", model, "--policy", out, *same, *as_chat.flags, "--prompt", "TEXT")


@dataclass(frozen=True)
class _Chat:
    """The flags that make each prompt a user's message."""

    chat: bool
    system: str | None
    thinking: bool

    def __post_init__(self) -> None:
        if (self.system or self.thinking) and not self.chat:
            raise InputError("--system and --thinking apply only to a chat; add --chat")

    def prompts(self, texts: list[str]) -> list[Any]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [[*opening, {"role": "user", "content": text}] if self.chat else text for text in texts]

    @property
    def options(self) -> dict[str, Any]:
        return {"chat": self.chat, "chat_options": {"enable_thinking": True} if self.thinking else None}

    @property
    def flags(self) -> list[str]:
        switches = [f"--{name}" for name in ("chat", "thinking") if getattr(self, name)]
        return [*switches, "--system", self.system] if self.system else switches


def _load(source: str, loading: flags.LoadFlags, **options: Any) -> "LanguageModel":
    from haltwise.inference.language import LanguageModel
    from haltwise.inference.loading import load_with

    if not isinstance(model := load_with(source, loading, **options), LanguageModel):
        raise InputError(f"{source} is not a language model; use haltwise predict")
    return model


class DepthColours:
    """Colours text by its depth, where the terminal can show that."""

    def __init__(self, loops: int) -> None:
        console = Console()
        self.loops, self.coloured = (
            loops,
            console.is_terminal and not console.no_color and bool(console.color_system),
        )

    def paint(self, text: str, depth: int) -> str:
        colour = COLOURS[round((depth - 1) / max(self.loops - 1, 1) * (len(COLOURS) - 1))]
        return (
            Style(color=f"color({colour})").render(escape_control_characters(text))
            if self.coloured
            else escape_control_characters(text)
        )

    def legend(self) -> str:
        depths = (self.paint(str(depth), depth) for depth in range(1, self.loops + 1))
        return f" Depths: {' '.join(depths)}" if self.coloured else ""


def _read_prompts(prompts: tuple[str, ...], file: Path | None, encoding: str) -> list[str]:
    if file:
        if not (lines := [line for line in read_text(file, encoding).split("\n") if line.strip()]):
            raise InputError(f"{file}: has no prompts; write one on each line")
        return [*prompts, *lines]
    if prompts:
        return list(prompts)
    try:
        text = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode(codec(encoding))
    except UnicodeError as error:
        raise undecodable("standard input", error, encoding) from None
    if not text.strip():
        raise InputError("there is no prompt; give --prompt or --file, or pipe one in")
    return [text.replace("\r\n", "\n").removesuffix("\n")]


def _as_json(prompt: str, made: "Generation") -> dict[str, Any]:
    arrays = {"token_ids": made.token_ids.tolist(), "depths": made.depths.tolist()}
    return {"prompt": prompt, **asdict(made), **arrays, "acceptance_rate": made.acceptance_rate}


def _summary(made: list["Generation"], loops: int) -> str:
    tokens = sum(len(one.depths) for one in made)
    depth = sum(one.depths.sum() for one in made) / tokens
    cost = sum(one.cost * len(one.depths) for one in made) / tokens
    line = f"{tokens:,} tokens stopped after {depth:.2f} of {loops} loops on average."
    if round(cost, 2) != round(depth, 2):
        line += f" With all other work, each cost {cost:.2f} loops."
    if drafted := sum(one.drafted for one in made):
        line += f" {sum(one.accepted for one in made) / drafted:.0%} of {drafted:,} drafts were accepted."
    return line


def _print_measures(quality: dict[str, Any], timing: dict[str, Any], json: bool) -> None:
    if json:
        print_json({"quality": quality or None, "timing": timing})
        return

    def shown(value: Any) -> Any:
        if isinstance(value, tuple):
            return " to ".join(map(shown, value))
        return f"{value:,.3f}" if isinstance(value, float) else value

    tables = {"Quality, measured and not certified": quality, "Time": timing}
    rows = {
        title: [(name.replace("_", " "), shown(value)) for name, value in each.items()]
        for title, each in tables.items()
    }
    show(*(Table(title, ("measure", "value"), each) for title, each in rows.items() if each))
