"""The one place where a file's labels become classes.

A label is a class's name or its number. Numbers that could be read in two ways are refused, unless the
user's `--classes` settles it: a name for each different number, in ascending order.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from string import punctuation
from typing import Self

from haltwise.tasks.tables.cells import as_label, column_name, fold
from haltwise.tasks.tables.reader import MOST_CLASSES, Table
from haltwise.utils.errors import InputError, log, unknown

NO_CLASS = -1
PLACEHOLDER_TEXTS = ("-1", "-100")  # `core.labels.PLACEHOLDERS` as text; importing that would load PyTorch
_BOOLEANS = {"false": 0, "true": 1}
_MISSING = {*PLACEHOLDER_TEXTS, "-", "--", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"}
_INTEGER = re.compile(r"[-+]?[0-9]{1,9}")
_DECIMAL = re.compile(r"[-+]?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?|[-+]?[0-9.]+%")
_LIST = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)|-?[0-9]+([ ,;|]+-?[0-9]+)+", re.DOTALL)
_SHOWN_CLASSES = 12


@dataclass(frozen=True)
class Classes:
    """A model's classes, and the ways in which a file may write them."""

    names: tuple[str, ...]  # in the order of the logits
    numbered: bool = True  # whether their numbers from 0 mean them too, which a sorted order does not allow
    labels: tuple[str, ...] = ()  # as the training file wrote each

    @property
    def are_unnamed(self) -> bool:
        return all(re.fullmatch(r"(LABEL_)?[0-9]+", name) for name in self.names)

    def by_name(self, labels: Iterable[str]) -> dict[str, int]:
        """The class of each label that is a name, in any case."""
        numbers = {fold(as_label(name)): number for number, name in enumerate(self.names)}
        numbers |= {as_label(name): number for number, name in enumerate(self.names)}
        found = {label: numbers.get(label, numbers.get(fold(as_label(label)))) for label in labels}
        return {label: number for label, number in found.items() if number is not None}

    def renamed(self, given: Sequence[str]) -> Self:
        """These classes under the user's names, where they have none of their own, as with LABEL_0."""
        if self.are_unnamed and len(given) == len(self.names) and len(self.by_name(given)) < len(given):
            return type(self)(tuple(given))
        return self

    def number_of(self, table: Table, given: Sequence[str] = ()) -> dict[str, int]:
        """The class of each of a table's labels that has one. `given` are the user's --classes."""
        if not given:
            return _number_of(table, self, settled=False)
        place_of = self.by_name(given)
        for name in given:
            if name not in place_of:
                raise InputError(f"--classes: {unknown('class', name, self.names[:100])}")
        numbers = _number_of(table, Classes(tuple(given)), settled=True)
        return {label: place_of[given[number]] for label, number in numbers.items()}

    def as_written_in(self, table: Table, given: Sequence[str] = ()) -> Self:
        """These classes as a model remembers them once it has been trained on a table."""
        number_of = self.number_of(table, given)
        label_of = {number: label for label, number in number_of.items()}
        numbers = label_numbers(table)
        from_zero = bool(numbers) and all(numbers.get(label) == each for label, each in number_of.items())
        labels = tuple(label_of.get(number, "") for number in range(len(self.names)))
        return type(self)(self.names, from_zero, labels)


def read_labels(table: Table, classes: Classes, given: Sequence[str] = ()) -> tuple[Table, list[int] | None]:
    """A table's rows with each one's class, or with None if no row has a label.

    For analysis, a row without a label is left out, and an unknown label is refused. Otherwise both get
    NO_CLASS, and are only not marked right or wrong.
    """
    if "answer" not in table.columns:
        return table, None
    labels = table.labels()
    number_of = classes.number_of(table, given)
    missing = {"", *missing_marks(table.different_labels)}
    strange = [row for row, label in enumerate(labels) if label not in number_of and label not in missing]
    if strange:
        place = table.rows[strange[0]].place
        problem = unknown("label", labels[strange[0]][:80], classes.names[:100])
        if table.analysed:
            fix = "; or give --classes, with a class for each of the file's names, in their order"
            raise InputError(
                f"{place}: {problem}{fix if table.class_names else ''} (rows with such a label: "
                f"{len(strange):,})"
            )
        log.warning(
            f"{table}: {place}: the label {labels[strange[0]]!r:.80} is not one of the model's classes, so "
            "such rows are not marked right or wrong"
        )
    numbers = [number_of.get(label, NO_CLASS) for label in labels]
    if not table.analysed:
        return table, numbers
    if not number_of:
        return table, None
    kept = [number != NO_CLASS for number in numbers]
    marks = sorted({repr(label) for label in labels if label and label not in number_of})
    lacking = f"label (or {', '.join(marks)})" if marks else "label"
    return table.leaving_out(kept, lacking), [number for number in numbers if number != NO_CLASS]


def listed_names(table: Table, lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """The classes that lists of labels stand for: in the file's own order, by number, or else sorted."""
    names = sorted({label for labels in lists for label in labels})
    if all(map(_INTEGER.fullmatch, names)):
        names.sort(key=int)
    if not 2 <= len(table.class_names or names) <= MOST_CLASSES:
        raise InputError(f"it must have from 2 to {MOST_CLASSES:,} different labels, not {len(names):,}")
    warn_of_similar_labels(names)
    return table.class_names or tuple(names)


def numbers_of(
    table: Table, lists: Sequence[Sequence[str]], classes: Classes, given: Sequence[str] = ()
) -> list[list[int]]:
    """The classes of each row's list of labels. Numbers count from 0, in `given` or the file's names."""
    labels = {label for each in lists for label in each}
    named = given or table.class_names or (classes.names if classes.numbered else ())
    of_names = (
        classes.by_name(named) if not classes.are_unnamed else {name: n for n, name in enumerate(named)}
    )
    number_of = {str(n): of_names[name] for n, name in enumerate(named) if name in of_names}
    number_of |= {column_name(name): n for n, name in enumerate(classes.names)} | classes.by_name(labels)
    for row, each in zip(table.rows, lists, strict=True):
        for label in each:
            if label not in number_of:
                raise InputError(f"{row.place}: {unknown('label', label[:80], classes.names[:100])}")
    return [[number_of[label] for label in each] for each in lists]


def has_labels(table: Table) -> bool:
    return bool(set(table.different_labels) - missing_marks(table.different_labels))


def find_classes(table: Table) -> tuple[str, ...]:
    """The classes that a table's labels stand for: in the file's own order, by number, or else sorted."""
    if table.class_names:
        return table.class_names
    labels = set(table.different_labels)
    if labels == {"-1", "1"}:
        return "-1", "1"
    marks = missing_marks(labels)
    names = sorted(labels - marks)
    are_numbers = all(map(_INTEGER.fullmatch, names))
    if are_numbers:
        names.sort(key=int)
    _check_are_classes(names)
    for mark in sorted(marks):
        if _may_be_a_class(mark, names, are_numbers):
            with_it = sorted([*names, mark], key=int) if are_numbers else [*names, mark]
            raise InputError(
                f"the label {mark!r} could be a class, or could mean that a row has no label. Say which, "
                f"with --classes {' '.join(with_it):.200} or with --classes {' '.join(names):.200}"
            )
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(
            f"the column {table.columns['answer']} must have from 2 to {MOST_CLASSES:,} different labels, "
            f"not {len(names):,}; --answer-column names another, or none"
        )
    warn_of_similar_labels(names)
    return tuple(names)


def missing_marks(labels: Collection[str]) -> set[str]:
    """Those of a file's labels that mean "no label", unless a class has such a name."""
    marks = {label for label in labels if label.casefold() in _MISSING}
    nones = {label for label in labels if label.casefold() == "none"}  # among words, this is a class
    others = set(labels) - marks - nones
    return marks | nones if others and all(_number(label) is not None for label in others) else marks


def describe_rows(table: Table, labels: Iterable[str] | None) -> str:
    """What was read, for the user to check before training: the columns, and the classes' counts."""
    columns = ", ".join(f"{name} ({role.replace('answer', 'label')})" for role, name in table.columns.items())
    said = f"{table}: read {len(table):,} rows, from the columns {columns}."
    if labels is None:
        return said if "answer" in table.columns else f"{said} They have no labels."
    counts = [f"{name:.40} {count:,}" for name, count in Counter(labels).most_common()]
    shown = counts
    if len(counts) > _SHOWN_CLASSES:
        shown = [*counts[: _SHOWN_CLASSES // 2], "…", *counts[-_SHOWN_CLASSES // 2 :]]
    return f"{said} The {len(counts):,} classes and their rows: {', '.join(shown)}."


def warn_of_similar_labels(classes: Iterable[str]) -> None:
    """Warn of class names that may be meant as one class, such as 1 and 1.00, or Yes and yes."""
    first_of: dict[str, str] = {}
    for name in classes:
        bare = re.sub(r"\.0+$", "", fold(name)).lstrip("\"'(").rstrip(punctuation)
        if bare and first_of.setdefault(bare, name) != name:
            log.warning("the labels %r and %r are taken as two classes", first_of[bare], name)


def _number_of(table: Table, classes: Classes, *, settled: bool) -> dict[str, int]:
    """`settled` says that the user listed these classes, in the order of the file's numbers."""
    labels = table.different_labels
    known = {label: classes.labels.index(label) for label in labels if label in classes.labels}
    known |= classes.by_name(labels)
    numbers = label_numbers(table)
    unexplained = {number for label, number in numbers.items() if label not in known}
    could_be_signed = len(set(numbers.values())) == len(classes.names)
    if not unexplained or (unexplained == {-1} and not could_be_signed):
        return known
    order = _numbering(table, classes, settled=settled)
    by_number = {label: order.index(number) for label, number in numbers.items() if number in order}
    if table.class_names and any(by_number.get(label) != number for label, number in known.items()):
        return known  # a name outranks its number
    return classes.by_name(labels) | by_number if order else known


def _numbering(table: Table, classes: Classes, *, settled: bool) -> Sequence[int | None]:
    """The number that a table gives to each class, or nothing if its numbers do not stand for these."""
    count = len(classes.names)
    values = sorted(set(label_numbers(table).values()))
    own = [int(name) if _INTEGER.fullmatch(name) else None for name in classes.names]
    are_numerals = own != [None] * count
    if table.class_names and not (settled or classes.are_unnamed):
        return []
    if are_numerals and (table.class_names or len(values) != count):
        return own
    if len(table.class_names) == count:
        return range(count)
    if any(fold(label) in _BOOLEANS for label in table.different_labels):
        if fold(classes.names[0]) == "yes":
            raise InputError("the label false is the first class, and true the second; give --classes no yes")
        return range(2) if count == 2 and classes.numbered else []
    if not (classes.numbered or any(map(_INTEGER.fullmatch, classes.labels))):
        return []
    order = _only_order(values, count, settled=settled)
    if order is None:
        raise InputError(
            f"the labels {', '.join(map(str, values)):.200} do not say which of the classes "
            f"{', '.join(classes.names):.200} each means: they could count from -1, 0 or 1"
            f"{', and -1 could mean no label' if -1 in values else ''}. Give --classes with one name for "
            "each of these numbers, in ascending order, or write the names in the file"
        )
    if are_numerals and not settled:
        return own
    return order if classes.numbered else []


def _only_order(values: list[int], count: int, *, settled: bool) -> list[int] | None:
    """The number that stands for each of `count` classes, or None if that is not certain."""
    from_zero = list(range(count))
    from_one = list(range(1, count + 1))
    present = values if len(values) == count else [value for value in values if value != -1]
    is_a_scale = len(present) == count and len({high - low for low, high in pairwise(present)}) == 1
    if is_a_scale:
        return present if settled or present == from_zero else None
    fits_zero = set(present) <= set(from_zero)
    fits_one = set(present) <= set(from_one)
    if not settled:  # a model numbers its own classes from 0
        return None if fits_one and not fits_zero else from_zero
    if (fits_zero and fits_one) or (-1 in values and values[-1] < count - 1):
        return None
    return from_one if fits_one else from_zero


def label_numbers(table: Table) -> dict[str, int]:
    """The number of each label that has one."""
    if table.class_names:
        names = table.class_names
        return {label: names.index(label) for label in table.different_labels if label in names}
    numbers = {label: _number(label) for label in table.different_labels if label != "-100"}
    return {label: number for label, number in numbers.items() if number is not None}


def _number(label: str) -> int | None:
    return int(label) if _INTEGER.fullmatch(label) else _BOOLEANS.get(label.casefold())


def _may_be_a_class(mark: str, others: Sequence[str], are_numbers: bool) -> bool:
    """As -1 may be among numbers, NA among regions, and - beside +."""
    if are_numbers:
        return mark == "-1"
    is_boolean = all(fold(name) in _BOOLEANS for name in others)
    return (mark.casefold() == "na" and not is_boolean) or (mark == "-" and "+" in others)


def _check_are_classes(labels: Sequence[str]) -> None:
    """Refuse labels that are lists of classes, or scores."""
    fix = "If each is one class after all, list them all with --classes"
    singles = set(labels)
    for label in labels:
        parts = [part.strip() for part in re.split("[,;|]", label)]
        if _LIST.fullmatch(label) or (len(parts) > 1 and ("|" in label or singles.intersection(parts))):
            raise InputError(
                f"the label {label!r:.60} is a list of classes, but this model is not multi-label. {fix}"
            )
    scores = [label for label in labels if not _INTEGER.fullmatch(label)]
    if scores and all(map(_DECIMAL.fullmatch, labels)):
        raise InputError(
            f"the label {scores[0]!r:.60} is a score, and regression is not supported; turn the scores into "
            f"classes. {fix}"
        )
