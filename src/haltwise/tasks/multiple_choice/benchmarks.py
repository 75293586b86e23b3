"""The paper's six benchmarks, with the same prompts and shots as in lm-evaluation-harness.

Their rows come from the hub, or from a folder in the hub's or the authors' layout.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from pydantic import Field, NonNegativeInt

from haltwise.tasks.multiple_choice.answers import Answer, listed_choices
from haltwise.tasks.multiple_choice.columns import QuestionLayout
from haltwise.tasks.multiple_choice.files import read_items
from haltwise.tasks.multiple_choice.parsing import unnested
from haltwise.tasks.multiple_choice.questions import (
    Item,
    Question,
    QuestionSet,
    Splits,
    Template,
    cut,
    flattened,
    groups,
    sample,
    shuffled,
)
from haltwise.tasks.options import MAX_SHOTS, Normalisation, QuestionOptions
from haltwise.tasks.tables.cells import Row, as_text
from haltwise.tasks.tables.delimited import Headings, csv_records
from haltwise.tasks.tables.formats import table_rows
from haltwise.tasks.tables.labels import PLACEHOLDER_TEXTS
from haltwise.tasks.tables.lines import file_lines
from haltwise.tasks.tables.reader import Table
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.storage import UTF8

Cells = dict[str, Any]
Parsed = tuple[dict[str, str], list[str], list[str], Any]  # fields, choices, their labels, the answer


def _labelled_choices(cells: Cells) -> Parsed:
    """Parse a row of ARC or OpenBookQA."""
    stem = cells["question_stem"] if "question_stem" in cells else cells["question"]
    return {"question": stem}, *listed_choices(cells["choices"]), cells.get("answerkey")


def _commonsense_qa(cells: Cells) -> Parsed:
    return {"question": cells["question"].strip()}, *listed_choices(cells["choices"]), cells.get("answerkey")


def _hellaswag(cells: Cells) -> Parsed:
    def clean(text: str) -> str:  # removes wikiHow's tags
        return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    question = f"{cells['activity_label']}: {cells['ctx_a']} {cells['ctx_b'].capitalize()}"
    endings, _ = listed_choices(cells["endings"])
    return {"question": clean(question)}, [clean(ending) for ending in endings], [], cells.get("label")


def _mmlu(cells: Cells) -> Parsed:
    fields = {"question": cells["question"].strip(), "subject": cells["subject"]}
    return fields, *listed_choices(cells["choices"]), cells.get("answer")


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A benchmark's files and row format, and the paper's settings for it."""

    name: str
    shots: int
    repository: str  # on the hub
    revision: str  # its commit, so that the questions cannot change under a policy
    subset: str = "data"  # the repository's folder of Parquet files
    authors_files: dict[str, str]  # each split's pattern
    parse: Callable[[Cells], Parsed] = _labelled_choices
    template: str = "{question}"
    normalisation: Normalisation = "characters"
    scored_split: str = "test"  # "validation" where the test split's answers are secret
    by_subject: bool = False  # the shots are the first `dev` rows of the question's subject

    def items(self, rows: Sequence[Row]) -> list[Item]:
        items = []
        seen: Counter[str] = Counter()
        for number, row in enumerate(rows, 1):
            with error_context(row.place):
                fields, choices, answer = self._read(row)
                name = fields.get("subject") or as_text(row.cells.get("id", row.cells.get("ind", number)))
                seen[name] += 1
                # MMLU has no ids, and nothing promises that the others' are unique.
                id_ = f"{name}/{seen[name]}" if self.by_subject or seen[name] > 1 else name
                items.append(Item(fields, choices, answer, id_))
        return items

    def _read(self, row: Row) -> tuple[dict[str, str], tuple[str, ...], int | None]:
        try:
            fields, choices, labels, given = self.parse(unnested(row).cells)
            "".join([*fields.values(), *choices])  # fails unless all are text
        except KeyError as error:
            raise InputError(f"not a row of {self.name}: it has no {error}") from None
        except (TypeError, AttributeError):
            raise InputError(f"not a row of {self.name}: its question and choices must be text") from None
        given = "" if as_text(given) in set(PLACEHOLDER_TEXTS) - set(labels) else given
        answer = Answer(row.place, as_text(given), tuple(choices), tuple(labels))
        position = answer.position("from-0") if answer.given else None
        if answer.given and (position is None or (labels and answer.given not in labels)):
            raise InputError(f"the answer {given!r:.60} is none of the {len(choices)} choices")
        return fields, answer.choices, position


def _arc(name: str, subset: str, shots: int) -> Benchmark:
    splits = {"train": "Train", "validation": "Dev", "test": "Test"}
    return Benchmark(
        name=name,
        shots=shots,
        template="Question: {question}\nAnswer:",
        repository="allenai/ai2_arc",
        revision="210d026faf9955653af8916fad021475a3f00453",
        subset=subset,
        authors_files={split: f"{subset}-{theirs}.jsonl" for split, theirs in splits.items()},
    )


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        _arc("arc_easy", "ARC-Easy", shots=8),
        _arc("arc_challenge", "ARC-Challenge", shots=25),
        Benchmark(
            name="openbookqa",
            shots=0,
            repository="allenai/openbookqa",
            revision="388097ea7776314e93a529163e0fea805b8a6454",
            subset="main",
            authors_files={"train": "train.jsonl", "validation": "dev.jsonl", "test": "test.jsonl"},
        ),
        Benchmark(
            name="hellaswag",
            shots=10,
            parse=_hellaswag,
            repository="Rowan/hellaswag",
            revision="218ec52e09a7e7462a5400043bb9a69a41d06b76",
            authors_files={"train": "hellaswag_train.jsonl", "validation": "hellaswag_val.jsonl"},
            scored_split="validation",
        ),
        Benchmark(
            name="commonsense_qa",
            shots=10,
            normalisation="none",
            template="Question: {question}\n{choices}\nAnswer:",
            parse=_commonsense_qa,
            repository="tau/commonsense_qa",
            revision="94630fe30dad47192a8546eb75f094926d47e155",
            authors_files={"train": "train_rand_split.jsonl", "validation": "dev_rand_split.jsonl"},
            scored_split="validation",
        ),
        Benchmark(
            name="mmlu",
            shots=5,
            normalisation="none",
            template="{question}\n{choices}\nAnswer:",
            parse=_mmlu,
            repository="cais/mmlu",
            revision="c30699e8356da336a370243923dbaf21066bb9fe",
            subset="all",
            authors_files={"dev": "dev/*_dev.csv", "validation": "val/*_val.csv", "test": "test/*_test.csv"},
            by_subject=True,
        ),
    )
}


def read_split(benchmark: Benchmark, split: str, data: Path | None) -> list[Item]:
    """Read one split of a benchmark from the folder `data`, or else from the hub."""
    folder = _download(benchmark, split) if data is None else data.expanduser()
    rows = []
    for path in _files(benchmark, split, folder):
        with error_context(path):
            found = list(_mmlu_rows(path) if path.suffix == ".csv" else table_rows(path, Headings()))
            if not found:
                raise InputError("has no rows")
        rows += [Row(f"{path}: {row.place}", row.cells) for row in found]
    return benchmark.items(rows)


def _download(benchmark: Benchmark, split: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import

    pattern = f"{benchmark.subset}/{split}-*.parquet"
    try:
        folder = Path(
            snapshot_download(
                benchmark.repository, repo_type="dataset", revision=benchmark.revision, allow_patterns=pattern
            )
        )
    except Exception as error:  # the HTTP library's own errors come through, and it varies with the version
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
    else:
        if any(folder.glob(pattern)):
            return folder
        cause = f"found no {pattern}"  # offline, the cache is returned even without this split
    raise InputError(
        f"{benchmark.repository}: could not be fetched from the hub ({cause}); "
        "check the connection, or give a folder with the benchmark's files as --data"
    )


def _files(benchmark: Benchmark, split: str, folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    # The files lie in `folder` itself, or in a subfolder with our name, the hub's or the archive's.
    names = (benchmark.name, benchmark.repository.partition("/")[2], benchmark.name.partition("_")[0])
    root = next((folder / name for name in names if (folder / name).is_dir()), folder)
    own = benchmark.authors_files[split]
    patterns = (f"{split}.parquet", f"{split}.jsonl", f"{benchmark.subset}/{split}-*.parquet", own)
    for pattern in (*patterns, f"{split}-*.parquet", f"data/{own}", f"Data/Main/{own}"):
        if paths := sorted(root.glob(pattern)):
            return paths
    remedy = (
        "cut one from the test split with --validation-fraction" if split == "validation" else "use --shots 0"
    )
    hint = "add it" if split == benchmark.scored_split else f"add it, or {remedy}"
    raise InputError(f"{folder}: no {split} split of {benchmark.name} ({', '.join(patterns)}); {hint}")


def _mmlu_rows(path: Path) -> Iterator[Row]:
    """Read a CSV of MMLU's authors, which has no header and is named after its subject."""
    subject = path.stem.rpartition("_")[0]
    for line, cells in csv_records(file_lines(path, UTF8)):
        if len(cells) == 6:
            row = {"question": cells[0], "choices": cells[1:5], "answer": cells[5], "subject": subject}
            yield Row(f"line {line}", row)
        elif any(cells):
            raise InputError(f"line {line}: {len(cells)} cells, not a question, four choices and a letter")


_SHOT_SEED = 1234  # the harness's default
_SUBJECT_HEADER = "The following are multiple choice questions (with answers) about {}.\n\n"


class BenchmarkPrompt(Settings):
    """The settings that a policy stores, so that new questions are formatted like a benchmark's."""

    benchmark: str
    shots: int = Field(ge=0, le=MAX_SHOTS)
    held_out: NonNegativeInt = 0  # training rows that are not drawn as shots
    seed: int = 0  # the seed that chose those rows

    def layout(self) -> QuestionLayout:
        return QuestionLayout(fields=["subject", "ctx_a"])

    def format(self, table: Table, options: QuestionOptions) -> list[Question]:
        """Format a table of new questions. It may have the benchmark's columns or the usual ones."""
        if self.benchmark not in BENCHMARKS:
            raise unknown("benchmark", self.benchmark, BENCHMARKS)
        benchmark = BENCHMARKS[self.benchmark]
        first = unnested(table.rows[0]).cells
        if benchmark.by_subject and "subject" not in first:
            raise InputError(f"{benchmark.name}'s prompt names a subject; add the column 'subject'")
        if options.answers == "auto" and _is_benchmark_row(first, benchmark):
            items = benchmark.items(table.rows)
        else:
            needed = Template("{question}{subject}" if benchmark.by_subject else "{question}")
            items = read_items(table, options, needed, ())
        pool, _ = _training_rows(benchmark, options.data, self.shots, self.held_out, self.seed)
        return _format(benchmark, items, pool, self.shots, alone=True)


def load_benchmark(benchmark: Benchmark, options: QuestionOptions) -> Splits:
    """Load a benchmark's validation and test questions, with their shots."""
    if options.extra_validation and benchmark.by_subject:
        raise InputError(f"{benchmark.name} has no training rows for --extra-validation; leave it out")
    shots = benchmark.shots if options.shots is None else options.shots
    prompt = BenchmarkPrompt(benchmark=benchmark.name, shots=shots)
    if shots and options.extra_validation:
        prompt = prompt.model_copy(update={"held_out": options.extra_validation, "seed": options.seed})
    scored = read_split(benchmark, benchmark.scored_split, options.data)
    pool, extra = _training_rows(benchmark, options.data, shots, options.extra_validation, options.seed)
    questions = _format(benchmark, scored, pool, shots)  # all of them: each draw depends on those before it
    fraction = options.validation_fraction or (0.2 if benchmark.scored_split == "validation" else None)
    cut_off, test = cut(shuffled(scored, options.seed), fraction) if fraction else ([], range(len(scored)))

    def question_set(split: str, members: Sequence[Question]) -> QuestionSet:
        kept = sample(members, options.limit, options.seed)
        stored = prompt.model_dump(exclude_defaults=True)
        normalisation = options.normalisation or benchmark.normalisation
        return QuestionSet(kept, benchmark.name, split, options.seed, stored, normalisation)

    def validation() -> QuestionSet:
        own = [] if fraction else read_split(benchmark, "validation", options.data)
        formatted = _format(benchmark, [*own, *_unseen(extra, scored)], pool, shots)
        return question_set("validation", [*(questions[index] for index in cut_off), *formatted])

    return Splits(validation, question_set("test", [questions[index] for index in test]))


def _is_benchmark_row(cells: Cells, benchmark: Benchmark) -> bool:
    """Return whether a row has the benchmark's own layout, which settles what a numbered answer means."""
    match cells:
        case {"ctx_a": _} | {"choices": {"label": _} | [{"label": _}, *_]}:
            return not benchmark.by_subject
        case {"choices": list(), "answer": int()}:
            return benchmark.by_subject
    return False


def _training_rows(
    benchmark: Benchmark, data: Path | None, shots: int, held_out: int, seed: int
) -> tuple[list[Item], list[Item]]:
    """Return the rows that shots are drawn from, and `held_out` other rows with their duplicates."""
    if not shots and not held_out:
        return [], []
    items = read_split(benchmark, "dev" if benchmark.by_subject else "train", data)
    if not held_out:
        return items, []
    order = shuffled(items, seed)
    most = len(order) - (shots + 1 if shots else 0)
    if held_out > most:
        raise InputError(f"{benchmark.name} can spare {max(most, 0)} training rows; lower --extra-validation")
    pool, extra = (
        [items[index] for index in flattened(part)] for part in (order[held_out:], order[:held_out])
    )
    return pool, [replace(item, id=f"train/{item.id}") for item in extra]


def _unseen(extra: list[Item], scored: list[Item]) -> list[Item]:
    seen = {item.fingerprint() for item in scored} if extra else set()
    unseen = [item for item in extra if item.fingerprint() not in seen]
    if len(unseen) < len(extra):
        log.warning("%d training rows duplicate a test question and are left out", len(extra) - len(unseen))
    return unseen


def _format(
    benchmark: Benchmark, items: list[Item], pool: list[Item], shots: int, *, alone: bool = False
) -> list[Question]:
    """Format items with the shots that lm-evaluation-harness would draw from `pool`.

    With `alone`, each question seeds its own draw. Otherwise every call with one question would get the same
    shots, though its policy was calibrated over many draws.
    """
    template = Template(benchmark.template)
    solved = defaultdict(list)  # by subject, where there are subjects
    for item in pool:
        solved[item.fields.get("subject", "")].append(template.shot(item))
    # Where a task declares no test split, the harness draws one more, in case it draws the question itself.
    drawn = shots + 1 if shots and benchmark.scored_split == "validation" else shots
    random = Random(_SHOT_SEED)
    questions = []
    for item, group in zip(items, groups(items), strict=True):
        subject = item.fields.get("subject", "")
        candidates = solved[subject]
        if len(candidates) < drawn:
            if subject and not candidates:
                raise unknown("subject", subject, [name for name in solved if solved[name]])
            most = len(candidates) - (drawn - shots)
            raise InputError(f"{subject or benchmark.name} has rows for only {most} shots; lower --shots")
        random = Random(item.fingerprint()) if alone else random
        chosen = candidates if benchmark.by_subject else random.sample(candidates, drawn)
        header = _SUBJECT_HEADER.format(subject.replace("_", " ")) if benchmark.by_subject else ""
        questions.append(template.format(item, shots=tuple(chosen[:shots]), header=header, group=group))
    return questions


def benchmark_name(task: object) -> str:
    """A name as `BENCHMARKS` writes it, such as arc_easy for ARC-Easy."""
    return str(task).lower().replace("-", "_")
