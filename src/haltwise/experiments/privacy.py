"""Keeps the user's texts and paths out of the files that get shared: the page and the summaries.

The texts have files of their own in a run's folder, from which a page takes them only when asked to.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from haltwise.experiments.folder import RunFolder
from haltwise.experiments.results import Analysis, TextSample
from haltwise.experiments.summary import FinishedRun
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.result import from_json
from haltwise.utils.storage import open_text, read_json, write_csv, write_json

A = TypeVar("A", bound=Analysis)

MISTAKE_COLUMNS = ("row", "input", "label", "answer", "depth", "confidence")
_FOLDERS = re.compile(r"(?<![\w.~:/\\])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+")  # of an absolute path


def without_paths(value: Any) -> Any:
    """Settings or a message, with each absolute path cut down to its last part."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if Path(value).is_absolute() and ": " not in value:  # a path alone, which may have spaces
        return PureWindowsPath(value).name
    return _FOLDERS.sub("", value.replace(f"{Path.cwd()}/", "/"))


def without_texts(run: A) -> A:
    """Results without the user's texts. A question's answers are its own texts too."""
    if not run.private:
        return run
    if isinstance(run, FinishedRun) and run.generation:
        run = replace(run, generation=replace(run.generation, samples=()))
    if run.policy and run.policy.examples:
        hidden: Any = dict.fromkeys(("input", "label", "answer") if run.unit == "question" else ("input",))
        examples = tuple(replace(each, **hidden) for each in run.policy.examples)
        run = replace(run, policy=replace(run.policy, examples=examples))
    return run


def with_texts(run: FinishedRun, folder: RunFolder) -> FinishedRun:
    """A run with the texts that its folder keeps."""
    if run.generation and folder.samples.exists():
        with error_context(folder.samples):
            stored = read_json(folder.samples, "rows").get("samples", ())
            samples = tuple(from_json(TextSample, each) for each in stored)
        run = replace(run, generation=replace(run.generation, samples=samples))
    if run.policy and run.policy.examples:
        kept = {row.get("row"): row for row in saved_mistakes(folder)}
        examples = []
        for each in run.policy.examples:
            texts: Any = {
                key: text for key, text in kept.get(str(each.row), {}).items() if key in MISTAKE_COLUMNS[1:4]
            }
            examples.append(replace(each, **texts))
        run = replace(run, policy=replace(run.policy, examples=tuple(examples)))
    return run


def save_mistakes(folder: RunFolder, run: Analysis) -> None:
    if run.policy and run.policy.examples is not None:
        rows = ([getattr(each, name) for name in MISTAKE_COLUMNS] for each in run.policy.examples)
        write_csv(folder.mistakes, MISTAKE_COLUMNS, rows)


def saved_mistakes(folder: RunFolder) -> list[dict[str, str]]:
    if not folder.mistakes.exists():
        return []
    with open_text(folder.mistakes) as file:
        return list(csv.DictReader(file))


def save_samples(folder: RunFolder, samples: Sequence[TextSample]) -> None:
    write_json(folder.samples, "rows", {"samples": [each.to_json() for each in samples]})


def save_validation_texts(folder: RunFolder, data: Dataset) -> None:
    write_json(folder.validation_texts, "rows", {"texts": data.inputs})


def saved_validation_texts(folder: RunFolder) -> list[Any]:
    texts = read_json(folder.validation_texts, "rows").get("texts")
    if not isinstance(texts, list):
        raise InputError(f"{folder.validation_texts}: has no texts; delete it, and run the fine-tuning again")
    return [tuple(each) if isinstance(each, list) else each for each in texts]
