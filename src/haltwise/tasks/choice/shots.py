"""A benchmark's questions, posed and given shots exactly as lm-evaluation-harness does it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from pydantic import Field, NonNegativeInt

from haltwise.errors import InputError, located, log, unknown
from haltwise.settings import Settings
from haltwise.tasks.choice.benchmarks import BENCHMARKS, Benchmark, Cells
from haltwise.tasks.choice.item import Item, Template
from haltwise.tasks.choice.options import MAX_SHOTS, AnswerForm, QuestionOptions
from haltwise.tasks.choice.question import Question, QuestionSet
from haltwise.tasks.choice.rows import new_items, read_rows
from haltwise.tasks.choice.sources import read_split
from haltwise.tasks.choice.splits import Splits, cut, flattened, groups, sample, shuffled
from haltwise.tasks.table import Source

_SHOT_SEED = 1234  # the harness's default
_SUBJECT_HEADER = "The following are multiple choice questions (with answers) about {}.\n\n"


class BenchmarkPrompt(Settings):
    """With the benchmark's rows, all that is needed to pose more questions as its own were posed."""

    benchmark: str
    shots: int = Field(ge=0, le=MAX_SHOTS)
    held_out: NonNegativeInt = 0  # training rows that are not drawn as shots
    seed: int = 0  # which chose them


def load_benchmark(benchmark: Benchmark, options: QuestionOptions) -> Splits:
    if options.extra_validation and benchmark.by_subject:
        raise InputError(f"{benchmark.name} has no training rows for --extra-validation; leave it out")
    shots = benchmark.shots if options.shots is None else options.shots
    prompt = BenchmarkPrompt(benchmark=benchmark.name, shots=shots)
    if shots and options.extra_validation:
        prompt = prompt.model_copy(update={"held_out": options.extra_validation, "seed": options.seed})
    scored = read_split(benchmark, benchmark.scored_split, options.data)
    pool, extra = _training_rows(benchmark, options.data, shots, options.extra_validation, options.seed)
    questions = _pose(benchmark, scored, pool, shots)  # all of them: each draw depends on those before it
    fraction = options.validation_fraction or (0.2 if benchmark.scored_split == "validation" else None)
    cut_off, test = cut(shuffled(scored, options.seed), fraction) if fraction else ([], range(len(scored)))

    def question_set(split: str, members: Sequence[Question]) -> QuestionSet:
        return QuestionSet(
            sample(members, options.limit, options.seed),
            task=benchmark.name,
            split=split,
            seed=options.seed,
            prompt=prompt.model_dump(exclude_defaults=True),
            normalisation=options.normalisation or benchmark.normalisation,
        )

    def validation() -> QuestionSet:
        own = [] if fraction else read_split(benchmark, "validation", options.data)
        posed = _pose(benchmark, [*own, *_unseen(extra, scored)], pool, shots)
        return question_set("validation", [*(questions[at] for at in cut_off), *posed])

    return Splits(validation, question_set("test", [questions[at] for at in test]))


def pose_like_benchmark(
    path: Source, prompt: BenchmarkPrompt, data: Path | None, form: AnswerForm
) -> list[Question]:
    """The file may have the benchmark's own columns, or those of any file of questions."""
    if prompt.benchmark not in BENCHMARKS:
        raise unknown("benchmark", prompt.benchmark, BENCHMARKS)
    benchmark, options = BENCHMARKS[prompt.benchmark], QuestionOptions(answers=form)
    needed = Template("{question}{subject}" if benchmark.by_subject else "{question}")
    rows = read_rows(path, options, needed)
    first = rows[0].cells
    with located(path):
        if benchmark.by_subject and "subject" not in first:
            raise InputError(f"{benchmark.name}'s prompt names a subject; add the column 'subject'")
        if form == "auto" and _is_benchmark_row(first, benchmark):
            items = benchmark.items(rows)
        else:
            items = new_items(path, rows, options, needed)
    pool, _ = _training_rows(benchmark, data, prompt.shots, prompt.held_out, prompt.seed)
    with located(path):
        return _pose(benchmark, items, pool, prompt.shots)


def _is_benchmark_row(cells: Cells, benchmark: Benchmark) -> bool:
    """Whether a row has the benchmark's own layout, in which the meaning of a numbered answer is known."""
    match cells:
        case {"ctx_a": _} | {"choices": {"label": _} | [{"label": _}, *_]}:
            return not benchmark.by_subject
        case {"choices": list(), "answer": int()}:
            return benchmark.by_subject
    return False


def _training_rows(
    benchmark: Benchmark, data: Path | None, shots: int, held_out: int, seed: int
) -> tuple[list[Item], list[Item]]:
    """The rows that shots are drawn from, and `held_out` others with their duplicates."""
    if not shots and not held_out:
        return [], []
    items = read_split(benchmark, "dev" if benchmark.by_subject else "train", data)
    if not held_out:
        return items, []
    order = shuffled(items, seed)
    if held_out > (most := len(order) - (shots + 1 if shots else 0)):
        raise InputError(f"{benchmark.name} can spare {max(most, 0)} training rows; lower --extra-validation")
    pool, extra = ([items[at] for at in flattened(part)] for part in (order[held_out:], order[:held_out]))
    return pool, [replace(item, id=f"train/{item.id}") for item in extra]


def _unseen(extra: list[Item], scored: list[Item]) -> list[Item]:
    seen = {item.fingerprint() for item in scored} if extra else set()
    unseen = [item for item in extra if item.fingerprint() not in seen]
    if len(unseen) < len(extra):
        log.warning("training rows that repeat a scored question are left out: %d", len(extra) - len(unseen))
    return unseen


def _pose(benchmark: Benchmark, items: list[Item], pool: list[Item], shots: int) -> list[Question]:
    template = Template(benchmark.template)
    solved = defaultdict(list)  # by subject, where there are subjects
    for item in pool:
        solved[item.fields.get("subject", "")].append(template.shot(item))
    # Where a task declares no test split, the harness draws one more, in case it draws the question itself.
    drawn = shots + 1 if shots and benchmark.scored_split == "validation" else shots
    random, questions = Random(_SHOT_SEED), []
    for item, group in zip(items, groups(items), strict=True):
        subject = item.fields.get("subject", "")
        candidates = solved[subject]
        if len(candidates) < drawn:
            if subject and not candidates:
                raise unknown("subject", subject, [name for name in solved if solved[name]])
            most = len(candidates) - (drawn - shots)
            raise InputError(f"{subject or benchmark.name} has rows for only {most} shots; lower --shots")
        chosen = candidates if benchmark.by_subject else random.sample(candidates, drawn)
        header = _SUBJECT_HEADER.format(subject.replace("_", " ")) if benchmark.by_subject else ""
        questions.append(template.pose(item, shots=tuple(chosen[:shots]), header=header, group=group))
    return questions
