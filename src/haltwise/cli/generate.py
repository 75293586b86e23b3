"""The commands that generate text, and that certify a policy for doing so."""

import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Console
from rich.style import Style
from tyro.conf import UseAppendAction, arg

from haltwise.analysis.options import CONFIDENCE
from haltwise.cli import options as flags
from haltwise.cli.options import Group
from haltwise.cli.output import print_json, show, show_next
from haltwise.reporting.pieces import Table
from haltwise.utils.errors import InputError, escape_control_characters, log
from haltwise.utils.storage import UTF8, check_out, check_replaceable, codec, read_text, undecodable

if TYPE_CHECKING:
    from haltwise.inference.generation.generator import Generation, Token
    from haltwise.inference.language import LanguageModel

# From shallow to deep, among the terminal's 256 colours that read well on light and on dark.
COLOURS = (33, 38, 36, 70, 142, 172, 166, 160)
DRAFT_TOKENS = 4
MEASURED_PROMPT = 16  # tokens of each sample text that are continued


@dataclass(frozen=True)
class Stopping:
    """The flags that end a continuation."""

    max_new_tokens: Annotated[int, arg(help="The most tokens to add to each prompt.")] = 64
    stop: Annotated[
        tuple[str, ...], UseAppendAction, flags.repeatable("stop", "TEXT", "Stop before this text.")
    ] = ()


@dataclass(frozen=True)
class Decoding(Stopping):
    """Those of `generate`, which has a keyword for each."""

    lossless: Annotated[
        bool, arg(help="Self-speculative decoding: draft under the policy, and verify at full depth.")
    ] = False
    draft_tokens: Annotated[int, arg(help="The most drafted tokens that wait to be verified.")] = DRAFT_TOKENS
    temperature: Annotated[float, arg(help="Sample at this temperature; 0 is greedy.")] = 0.0
    top_p: Annotated[float, arg(help="Sample among the likeliest tokens that reach this probability.")] = 1.0
    seed: Annotated[int, arg(help="The seed for sampling.")] = 0


@dataclass(frozen=True)
class Chat:
    """The flags that make each prompt a user's message."""

    chat: Annotated[bool, arg(help="Put each prompt through the checkpoint's chat template.")] = False
    system: Annotated[str | None, arg(help="The system message of a chat.")] = None
    thinking: Annotated[bool, arg(help="Ask the chat template for reasoning first, as Ouro's can.")] = False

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
    def as_flags(self) -> list[str]:
        switches = [f"--{name}" for name in ("chat", "thinking") if getattr(self, name)]
        return [*switches, "--system", self.system] if self.system else switches


def generate(
    model: str,
    /,
    *,
    prompts: Annotated[tuple[str, ...], UseAppendAction, arg(name="prompt", metavar="TEXT")] = (),
    file: Path | None = None,
    policy: Path | None = None,
    readout: flags.ReadoutName = None,
    threshold: flags.Threshold = None,
    decoding: Group[Decoding] = Decoding(),
    chat: Group[Chat] = Chat(),
    measure: bool = False,
    encoding: flags.Encoding = UTF8,
    loading: Group[flags.LanguageLoading] = flags.LanguageLoading(),
    signals: flags.Signals = (),
    force: flags.Force = False,
    hardware: Group[flags.Batched] = flags.Batched(),
    output: Group[flags.JsonOutput] = flags.JsonOutput(),
) -> None:
    """Generate text, with a depth for each token. A terminal shows the depths as colours.

    For example: haltwise generate MODEL --prompt "The tide" --readout top1 --threshold 0.9

    Args:
        model: A hub name, a checkpoint folder or a run's folder.
        prompts: A prompt. May be repeated. By default, all of standard input is one prompt.
        file: A text file with a prompt on each line.
        policy: A policy.json. Without one, every loop runs.
        measure: Print no text, but what the policy costs and saves. The prompts are then sample texts.
    """
    from haltwise.inference.language import text_runner

    is_sampled = decoding.temperature or decoding.top_p != 1
    if measure and (not (policy or readout) or chat.chat or is_sampled or decoding.stop):
        raise InputError("--measure needs a --policy, and takes no options for chat, sampling or stopping")
    if decoding.seed and not decoding.temperature:
        log.warning("--seed does nothing without a --temperature; Huginn's first state takes --state-seed")
    if decoding.draft_tokens != DRAFT_TOKENS and not decoding.lossless:
        log.warning("--draft-tokens does nothing without --lossless")
    texts = _read_prompts(prompts, file, encoding)
    flags.import_code(signals)
    rule = flags.chosen_policy(policy, readout, threshold)
    loaded = _load(model, loading, like=rule, **hardware.placement)
    common: dict[str, Any] = {"policy": rule, "batch_size": hardware.batch_size, "force": force}
    if measure:
        common["max_new_tokens"] = decoding.max_new_tokens
        cost = (
            None
            if decoding.lossless
            else loaded.measure_exits(texts, prompt_tokens=MEASURED_PROMPT, **common)
        )
        beginnings = [ids[:MEASURED_PROMPT] for ids in text_runner(loaded).inputs.texts(texts)]
        timing = loaded.bench_generation(
            beginnings, **common, lossless=decoding.lossless, draft_tokens=decoding.draft_tokens
        )
        _print_measures(asdict(cost) if cost else {}, asdict(timing), output.json)
        return
    colours = DepthColours(loaded.loops)
    streaming = len(texts) == 1 and not output.json
    on_token = colours.print_token if streaming else None
    made = loaded.generate(
        chat.prompts(texts), on_token=on_token, **asdict(decoding), **chat.options, **common
    )
    if output.json:
        print_json([_as_json(text, one) for text, one in zip(texts, made, strict=True)])
        return
    if streaming:
        print()
    else:
        for text, one in zip(texts, made, strict=True):
            painted = "".join(map(colours.paint, one.pieces, one.depths))
            print(escape_control_characters(text), painted, sep="\n" if chat.chat else "", end="\n\n")
    sys.stdout.flush()
    print(_summary(made, loaded.loops) + colours.legend(), file=sys.stderr)


def calibrate_generation(
    model: str,
    /,
    *,
    file: Path,
    out: Path,
    max_difference: float = 0.1,
    confidence: float = CONFIDENCE,
    difference: Literal["any", "f1"] = "any",
    readouts: Annotated[tuple[str, ...], UseAppendAction, arg(name="readout", metavar="NAME")] = (),
    decoding: Group[Stopping] = Stopping(),
    chat: Group[Chat] = Chat(),
    encoding: flags.Encoding = UTF8,
    loading: Group[flags.LanguageLoading] = flags.LanguageLoading(),
    signals: flags.Signals = (),
    hardware: Group[flags.Batched] = flags.Batched(),
    output: Group[flags.JsonOutput] = flags.JsonOutput(),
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
    """
    texts = _read_prompts((), file, encoding)
    check_out(out, file)
    own = flags.import_code(signals)
    import haltwise as hw

    check_replaceable(out, hw.Policy.load)
    policy = hw.calibrate_generation(
        _load(model, loading, **hardware.placement),
        chat.prompts(texts),
        max_difference=max_difference,
        confidence=confidence,
        difference=difference,
        readouts=[*readouts, *own] or None,
        **asdict(decoding),
        batch_size=hardware.batch_size,
        **chat.options,
    )
    assert policy.certificate
    source = Path(model).name if Path(model).is_absolute() else model
    found = replace(policy.certificate, loaded_as={"source": source, **loading.model_dump(mode="json")})
    replace(policy, certificate=found).save(out)
    stops = (part for text in decoding.stop for part in ("--stop", text))
    same = ["--max-new-tokens", str(decoding.max_new_tokens), *stops]
    if output.json:
        print_json(found.to_json())
        return
    show(found.statement)
    show_next("generate", model, "--policy", out, *same, *chat.as_flags, "--prompt", "TEXT")


def _load(source: str, loading: flags.LanguageLoading, **options: Any) -> "LanguageModel":
    from haltwise.inference.language import LanguageModel
    from haltwise.inference.loading import load_with

    model = load_with(source, loading, **options)
    if not isinstance(model, LanguageModel):
        raise InputError(f"{source} is not a language model; use haltwise predict")
    return model


class DepthColours:
    """Colours text by its depth, where the terminal can show that."""

    def __init__(self, loops: int) -> None:
        console = Console()
        self.loops = loops
        self.coloured = console.is_terminal and not console.no_color and bool(console.color_system)

    def print_token(self, token: "Token") -> None:
        print(self.paint(token.text, token.depth), end="", flush=True)

    def paint(self, text: str, depth: int) -> str:
        colour = COLOURS[round((depth - 1) / max(self.loops - 1, 1) * (len(COLOURS) - 1))]
        shown = escape_control_characters(text)
        return Style(color=f"color({colour})").render(shown) if self.coloured else shown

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
    line = f"{tokens:,} tokens stopped at a mean depth of {depth:.2f} of {loops}."
    if round(cost, 2) != round(depth, 2):
        line += f" With all other work, each cost {cost:.2f}."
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
