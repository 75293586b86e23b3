"""Text classification: the user's table of texts or pairs, with or without labels, and its splits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from scipy.cluster.hierarchy import DisjointSet

from haltwise.core.labels import Labels
from haltwise.tasks.base import Dataset, Task, pick, seeded_order
from haltwise.tasks.file_task import MOST_CLASSES, TABLES, read_inputs
from haltwise.tasks.multiple_choice.columns import (
    ANSWER,
    TEXT,
    answer_names,
    choice_columns,
    column_names,
    find_column,
)
from haltwise.tasks.stream import InputFile
from haltwise.tasks.table import (
    BOOLEANS,
    Row,
    as_difficulty,
    as_label,
    as_text,
    fold,
    placeholders,
    read_table,
    warn_of_similar_labels,
)
from haltwise.utils.config import omitted
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.storage import UTF8, digest

Text = str | tuple[str, str]
Columns = Mapping[str, str | None]  # by the option that names each, such as text_column

COLUMNS = ("text_column", "pair_column", "answer_column", "difficulty_column", "id_column")
NO_COLUMN = "none"  # as the answer column: the file has no labels, whatever its columns are called
PAIRS = (
    *((f"{stem}{gap}1", f"{stem}{gap}2") for stem in ("sentence", "question", "text") for gap in ("", "_")),
    *(("premise", "hypothesis"), ("text", "text_pair"), ("text_a", "text_b"), ("question", "sentence")),
)


@dataclass(frozen=True)
class Texts:
    """A file's rows as they were read. `labels` are the file's own words, and "" where a row has none."""

    file: InputFile
    places: list[str]
    texts: list[Text]
    labels: list[str]
    columns: dict[str, str]  # those that were read
    ids: list[str]
    difficulty: list[float | None]
    given_groups: list[str]

    @property
    def labelled(self) -> bool:
        return any(self.labels)

    def without_placeholders(self, classes: Sequence[str]) -> "Texts":
        """With no label in place of -1 and -100, unless that is one of the `classes`."""
        absent = placeholders(classes)
        return replace(self, labels=["" if label in absent else label for label in self.labels])

    def complete(self) -> "Texts":
        """Without the rows that lack a text or, in a file with labels, a label."""
        kept, labelled = np.ones(len(self.texts), bool), self.labelled
        lacking = {"text": [is_empty(text) for text in self.texts]}
        lacking["label"] = [labelled and not label for label in self.labels]
        for what, rows in lacking.items():
            if len(empty := np.flatnonzero(kept & rows)):
                log.warning(
                    f"{self.file}: rows with an empty {what} are left out: {len(empty):,}, the first at "
                    f"{self.places[empty[0]]}"
                )
                kept[empty] = False
        if not kept.any():
            raise InputError(f"{self.file}: every row's text is empty; name its column with --text-column")
        lists = {name: values for name, values in vars(self).items() if isinstance(values, list)}
        taken: dict[str, Any] = {name: pick(values, np.flatnonzero(kept)) for name, values in lists.items()}
        return replace(self, **taken)

    def class_names(self) -> tuple[str, ...]:
        """The different labels, in the order of their numbers if they are numbers."""
        names = sorted(set(self.labels) - {""})
        if not 2 <= len(names) <= MOST_CLASSES:
            raise InputError(
                f"{self.file}: the column {self.columns['answer_column']} must have from 2 to "
                f"{MOST_CLASSES:,} different labels, not {len(names):,}; --answer-column names another, or "
                "none"
            )
        warn_of_similar_labels(names)
        return tuple(sorted(names, key=int) if all(name.isdecimal() for name in names) else names)

    @property
    def numbered(self) -> bool:
        return any(label.isdecimal() or fold(label) in BOOLEANS for label in self.labels)

    def numbers(self, class_names: Sequence[str], *, numbered: bool) -> NDArray[np.int64]:
        """Each row's class, or -1 where its label is none of them."""
        number_of = class_numbers(class_names, numbered=numbered)
        return np.array([number_of.get(each, number_of.get(fold(each), -1)) for each in self.labels])

    def dataset(self, class_names: Sequence[str], *, numbered: bool, whose: str = "the model's") -> Dataset:
        """With its labels, if every row has one. With `numbered`, a label may be its class's number."""
        numbers = None
        if all(self.labels):
            numbers = self.numbers(class_names, numbered=numbered)
            if len(unseen := np.flatnonzero(numbers < 0)):
                problem = unknown("label", self.labels[unseen[0]][:80], [*class_names[:100]])
                raise InputError(
                    f"{self.file}: {self.places[unseen[0]]}: {problem} (rows whose label is not one of "
                    f"{whose} classes: {len(unseen):,})"
                )
        elif self.labelled:
            log.warning(f"{self.file}: {self.places[self.labels.index('')]} has no label, so none are read")
        return Dataset(
            inputs=self.texts,
            labels=Labels(numbers, tuple(class_names)),
            difficulty=None if None in self.difficulty else self.difficulty,
            ids=self.ids,
            groups=self.groups(),
            texts=[text if isinstance(text, str) else " | ".join(text) for text in self.texts],
            source={"task": self.file.name if self.file else "standard input"},
        )

    def groups(self) -> list[str]:
        """Each row's group, by its text without regard to case and spacing, and by the column `group`."""
        keys = list(map(_key, self.texts))
        if not any(self.given_groups):
            return keys
        joined, first = DisjointSet(keys), dict[str, str]()
        for key, given in zip(keys, self.given_groups, strict=True):
            joined.merge(key, first.setdefault(given, key) if given else key)
        return [joined[key] for key in keys]


def _key(text: Text) -> str:
    return digest([*map(fold, [text] if isinstance(text, str) else text)])


def text_hashes(texts: Sequence[Text]) -> NDArray[np.int64]:
    """A 32-bit hash of each text, without regard to case and spacing."""
    return np.array([int(_key(text)[:8], 16) for text in texts], np.int64)


def is_empty(text: Text) -> bool:
    return not (text.strip() if isinstance(text, str) else all(part.strip() for part in text))


def class_numbers(names: Sequence[str], *, numbered: bool) -> dict[str, int]:
    """The ways to write each class: its name, in any case, and perhaps its number, if no name is a number."""
    numerals = range(len(names)) if numbered and not any(name.isdecimal() for name in names) else ()
    ways = {str(number): number for number in numerals} | (BOOLEANS if len(numerals) == 2 else {})
    ways |= {fold(name): number for number, name in enumerate(names)}
    return ways | {name: number for number, name in enumerate(names)}


def read_texts(
    file: InputFile,
    named: Columns,
    usual: Columns | None = None,
    *,
    encoding: str = UTF8,
    analysed: bool = True,
) -> Texts:
    """A table, or a file or standard input with one text on each line.

    `named` columns must be there. `usual` ones, a model's own from its training, are read if they are.
    Only rows that will be `analysed` need their difficulty.
    """
    if file is None or file.suffix.lower() not in TABLES:
        if any(named.values()):
            raise InputError(f"{file or 'standard input'}: has no columns; a table is a .csv or .jsonl file")
        rows, columns = (
            [Row(each.place, {"text": each.text}) for each in read_inputs(file, encoding)],
            {"text_column": "text"},
        )
    else:
        given = [*named.values(), *(usual or {}).values()]
        names = [
            *filter(None, given),
            *TEXT,
            *ANSWER,
            *(name for pair in PAIRS for name in pair),
        ]
        hint = "; name its columns with --text-column and --answer-column"
        rows = read_table(file, columns=dict.fromkeys(names), hint=hint, encoding=encoding)
        with error_context(file):
            columns = _find_columns(column_names(rows), named, usual or {})

    def column(option: str, read: Callable[[Any], Any] = as_text) -> list:
        values = []
        for row in rows:
            with error_context(f"{file}: {row.place}"):
                values.append(read(row.cells.get(columns.get(option, option))))
        return values

    texts = column("text_column")
    return Texts(
        file,
        places=[row.place for row in rows],
        texts=list(zip(texts, column("pair_column"), strict=True)) if "pair_column" in columns else texts,
        labels=column("answer_column", as_label),
        columns=columns,
        ids=[
            given or f"{file and file.name}: {row.place}"
            for given, row in zip(column("id_column"), rows, strict=True)
        ],
        difficulty=column("difficulty_column", as_difficulty) if analysed else [None] * len(rows),
        given_groups=[""] * len(rows) if "group" in columns.values() or not analysed else column("group"),
    )


def _find_columns(present: list[str], named: Columns, usual: Columns) -> dict[str, str]:
    wanted = {key: named.get(key) or (usual[key] if usual.get(key) in present else None) for key in COLUMNS}
    if not wanted["text_column"] and not wanted["pair_column"]:
        pair = next((pair for pair in PAIRS if set(pair) <= set(present)), None)
        if pair:
            wanted["text_column"], wanted["pair_column"] = pair
        elif choices := choice_columns(present):
            raise InputError(
                f"has choices ({', '.join(choices)}), but a classifier needs the same classes for every row; "
                "if it is one of texts to classify, name their column with --text-column"
            )
    candidates = {
        "text_column": [name for name in TEXT if name != wanted["pair_column"]],
        "answer_column": answer_names(present, has_choices=False),
        "difficulty_column": ["difficulty"],
        "id_column": ["id"],
    }
    if unlabelled := wanted["answer_column"] == NO_COLUMN and NO_COLUMN not in present:
        wanted["answer_column"], candidates["answer_column"] = None, []
    found = {
        key: find_column(key.removesuffix("_column"), wanted[key], candidates.get(key, ()), present)
        for key in COLUMNS
    }
    if not found["text_column"]:
        raise InputError(
            f"has no column of texts, only {', '.join(present):.200}; name it with --text-column"
        )
    if not (found["answer_column"] or unlabelled) and (
        unread := [name for name in present if name not in (*found.values(), "group")]
    ):
        log.warning(
            f"no labels were read; if one of the columns {', '.join(unread):.200} has them, name it with "
            "--answer-column"
        )
    return {key: name for key, name in found.items() if name}


class Classification(Task):
    """A training file, from which validation rows are held out, and test rows too unless they have a file."""

    name: Literal["classification"] = "classification"
    path: str
    test: str | None = None
    text_column: str | None = None
    pair_column: str | None = None
    answer_column: str | None = None
    encoding: str = omitted(UTF8)
    classes: tuple[str, ...] = ()  # in the order of the logits
    validation_examples: PositiveInt | None = None  # different texts, as are the next
    test_examples: PositiveInt | None = None
    seed: NonNegativeInt = 42  # of the split
    token_dropout: float = Field(0.0, ge=0, le=0.5)  # the chance that a token is left out of a training text

    @field_validator("classes")
    @classmethod
    def _are_classes(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(classes) == 1 or len(set(classes)) < len(classes):
            raise ValueError(f"give at least two names, all different, not {list(classes)!r:.80}")
        return classes

    def __str__(self) -> str:
        return Path(self.path).name

    @property
    def files(self) -> list[Path]:
        return [Path(path) for path in (self.path, self.test) if path]

    def read(self) -> Texts:
        """The training file's rows, before any are held out."""
        texts = read_texts(Path(self.path), self.model_dump(include=set(COLUMNS)), encoding=self.encoding)
        found = set(texts.labels) - {""}
        classes = self.classes or (tuple(found) if found == {"-1", "1"} else ())
        if absent := found & placeholders(classes):
            log.warning(
                f"{self.path}: the label {min(absent)} is taken to mean no label; if it is a class, list all "
                f"the classes with --classes"
            )
        return texts.without_placeholders(classes).complete()

    def dataset(self, split: str) -> Dataset:
        return self.splits(self.read(), np.empty(0, np.int64))[split]

    def splits(self, texts: Texts, seen: NDArray[np.int64]) -> dict[str, Dataset]:
        """The training, validation and test rows. A group stays in one of them.

        `seen` has the hashes of texts that the model was trained on before, which are never held out.
        """
        whole = texts.dataset(self.classes, numbered=True)
        split_of = self._deal(whole, np.isin(text_hashes(texts.texts), seen))
        splits = {
            name: whole.take(np.flatnonzero(split_of == name)) for name in ("train", "validation", "test")
        }
        if self.test:
            given = (
                read_texts(
                    Path(self.test),
                    {"answer_column": None if texts.labelled else self.answer_column},
                    texts.columns,
                    encoding=self.encoding,
                )
                .without_placeholders(self.classes)
                .complete()
            )
            if given.labelled != texts.labelled or ("pair_column" in given.columns) != (
                "pair_column" in texts.columns
            ):
                raise InputError(
                    f"{self.test}: must have the columns that {self} has "
                    f"({', '.join(texts.columns.values())}), and labels only if that has them; or leave out "
                    "--test, and test rows are held out"
                )
            splits["test"] = given.dataset(self.classes, numbered=texts.numbered, whose="the training file's")
            splits["test"] = replace(splits["test"], ids=[f"test {each}" for each in given.ids])
        for name, rows in splits.items():
            if not len(rows):
                raise InputError(
                    f"{self.path}: has too few different texts that are new to the model to leave any "
                    f"{name} rows; add more"
                )
        return {
            name: replace(rows, source={"task": str(self), "split": name, "seed": self.seed})
            for name, rows in splits.items()
        }

    def _deal(self, data: Dataset, seen: NDArray[np.bool_]) -> NDArray:
        """Each row's split. A class that would have no training row gets one."""
        groups, of_row = np.unique(data.groups, return_inverse=True)
        order, is_seen = seeded_order(groups.tolist(), self.seed), np.bincount(of_row, seen) > 0
        rank = order[is_seen[order].argsort(kind="stable")].argsort()[of_row]
        held_out = np.cumsum([self.validation_examples or 0, 0 if self.test else self.test_examples or 0])
        if is_seen.any() and held_out[-1] > (new := np.count_nonzero(~is_seen)):
            held_out = held_out * new // held_out[-1]
        split_of = np.array(["validation", "test", "train"])[held_out.searchsorted(rank, side="right")]
        if (labels := data.labels.numbers) is not None:
            for missing in np.setdiff1d(labels, labels[split_of == "train"]):
                split_of[rank == rank[labels == missing].max()] = "train"
            counts = Counter(labels.tolist())
            for what, count in {
                "only one example, and so are trained but never validated": 1,
                "no example": 0,
            }.items():
                if rare := [name for number, name in enumerate(self.classes) if counts[number] == count]:
                    log.warning(
                        f"{self.path}: {len(rare):,} of the classes have {what}: {', '.join(rare):.200}"
                    )
        return split_of
