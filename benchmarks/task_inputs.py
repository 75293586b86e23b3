"""Print the inputs on which `speedup` is measured, as JSONL.

python benchmarks/task_inputs.py sentences reviews.csv --count 2500
python benchmarks/task_inputs.py texts questions.csv --count 1500
python benchmarks/task_inputs.py queries corpus.jsonl queries.jsonl --count 500
"""

import csv
import json
import random
import re
from pathlib import Path

import tyro


def texts(table: Path, /, count: int) -> None:
    """A seeded sample of a table's texts."""
    _print_sample([{"text": text} for text in dict.fromkeys(_column(table))], count)


def sentences(table: Path, /, count: int) -> None:
    """The same of the sentences that have from 4 to 60 words, in a table or in WikiText."""
    lines = _column(table) if table.suffix == ".csv" else table.read_text(encoding="utf-8").splitlines()
    texts = [each for each in lines if not each.startswith(" =")]  # WikiText's headings
    split = (each.strip() for text in texts for each in re.split(r"(?<=[.!?])\s+", text))
    _print_sample([{"text": each} for each in dict.fromkeys(split) if 4 <= len(each.split()) <= 60], count)


def queries(corpus: Path, claims: Path, /, count: int, documents: int = 50, words: int = 30) -> None:
    """Each claim has a `query`, and the ids of its `candidates` and of those that are `relevant`."""
    cut = {each["id"]: " ".join(f"{each['title']} {each['text']}".split()[:words]) for each in _lines(corpus)}
    rows = []
    for claim in _lines(claims):
        ids = claim["candidates"][:documents]
        relevance = [int(each in claim["relevant"]) for each in ids]
        rows.append({"query": claim["query"], "documents": [*map(cut.get, ids)], "relevance": relevance})
    _print_sample(rows, count)


def _column(table: Path) -> list[str]:
    with table.open(encoding="utf-8", newline="") as file:
        return [row["text"] for row in csv.DictReader(file)]


def _lines(file: Path) -> list[dict]:
    return [*map(json.loads, file.read_text(encoding="utf-8").splitlines())]


def _print_sample(rows: list[dict], count: int) -> None:
    print(*map(json.dumps, random.Random(0).sample(rows, count)), sep="\n")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({each.__name__: each for each in (texts, sentences, queries)})
