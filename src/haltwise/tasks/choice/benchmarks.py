"""The six benchmarks: the paper's settings, and their rows as lm-evaluation-harness reads them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from haltwise.errors import InputError, located
from haltwise.tasks.choice.cells import Answer, listed_choices, unnested
from haltwise.tasks.choice.item import Item
from haltwise.tasks.choice.question import Normalisation
from haltwise.tasks.table import Row
from haltwise.tasks.values import as_text

Cells = dict[str, Any]
Parsed = tuple[dict[str, str], list[str], list[str], Any]  # fields, choices, their labels, the answer


def _labelled_choices(cells: Cells) -> Parsed:
    """ARC and OpenBookQA."""
    stem = cells["question_stem"] if "question_stem" in cells else cells["question"]
    return {"question": stem}, *listed_choices(cells["choices"]), cells.get("answerkey")


def _commonsense_qa(cells: Cells) -> Parsed:
    return {"question": cells["question"].strip()}, *listed_choices(cells["choices"]), cells.get("answerkey")


def _hellaswag(cells: Cells) -> Parsed:
    def clean(text: str) -> str:  # of wikiHow's tags
        return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    question = f"{cells['activity_label']}: {cells['ctx_a']} {cells['ctx_b'].capitalize()}"
    endings, _ = listed_choices(cells["endings"])
    return {"question": clean(question)}, [clean(ending) for ending in endings], [], cells.get("label")


def _mmlu(cells: Cells) -> Parsed:
    fields = {"question": cells["question"].strip(), "subject": cells["subject"]}
    return fields, *listed_choices(cells["choices"]), cells.get("answer")


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    shots: int
    normalisation: Normalisation
    template: str
    parse: Callable[[Cells], Parsed]
    repository: str  # on the hub
    subset: str  # the repository's folder of Parquet files
    authors_files: dict[str, str]  # each split's pattern
    scored_split: str = "test"  # "validation" where the test split's answers are secret
    by_subject: bool = False  # the shots are the first `dev` rows of the question's subject

    def items(self, rows: Sequence[Row]) -> list[Item]:
        items = []
        seen: Counter[str] = Counter()
        for number, row in enumerate(rows, 1):
            with located(row.place):
                fields, choices, answer = self._read(row)
                name = fields.get("subject") or as_text(row.cells.get("id", row.cells.get("ind", number)))
                seen[name] += 1
                # MMLU has no ids, and nothing promises that the others' are unique.
                id_ = f"{name}/{seen[name]}" if self.by_subject or seen[name] > 1 else name
                items.append(Item(fields, choices, answer, id_))
        return items

    def _read(self, row: Row) -> tuple[dict[str, str], tuple[str, ...], int | None]:
        try:
            fields, choices, labels, given = self.parse(unnested(row.cells))
            "".join([*fields.values(), *choices])  # fails unless all are text
        except KeyError as error:
            raise InputError(f"not a row of {self.name}: it has no {error}") from None
        except (TypeError, AttributeError):
            raise InputError(f"not a row of {self.name}: its question and choices must be text") from None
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
        normalisation="characters",
        template="Question: {question}\nAnswer:",
        parse=_labelled_choices,
        repository="allenai/ai2_arc",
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
            normalisation="characters",
            template="{question}",
            parse=_labelled_choices,
            repository="allenai/openbookqa",
            subset="main",
            authors_files={"train": "train.jsonl", "validation": "dev.jsonl", "test": "test.jsonl"},
        ),
        Benchmark(
            name="hellaswag",
            shots=10,
            normalisation="characters",
            template="{question}",
            parse=_hellaswag,
            repository="Rowan/hellaswag",
            subset="data",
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
            subset="data",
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
            subset="all",
            authors_files={"dev": "dev/*_dev.csv", "validation": "val/*_val.csv", "test": "test/*_test.csv"},
            by_subject=True,
        ),
    )
}
