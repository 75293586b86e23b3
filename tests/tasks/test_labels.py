"""How a file's labels become classes."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from haltwise import InputError
from haltwise.tasks.options import TableOptions
from haltwise.tasks.tables import formats
from haltwise.tasks.tables.columns import Layout
from haltwise.tasks.tables.labels import Classes, describe_rows, find_classes, read_labels
from haltwise.tasks.tables.reader import read_parts, read_table

MOODS = ("bad", "fair", "good")


@pytest.fixture
def labelled(write, tmp_path):
    """A table with these labels. With `names`, it is a Parquet file that names their numbers."""

    def make(labels, names=None):
        rows = [{"text": f"text {row}", "label": label} for row, label in enumerate(labels)]
        path = write("t.jsonl", rows)
        if names:
            features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
            described = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(features)})
            pq.write_table(described, path := tmp_path / "t.parquet")
        return read_table(path, Layout(), TableOptions())

    return make


@pytest.mark.parametrize(
    ("labels", "given", "numbers"),
    [
        (["Good", "bad"], (), [2, 0]),
        ([2, 0.0, "1"], (), [2, 0, 1]),
        ([1, 2], (), [1, 2]),
        ([2, -1, 0, 1, -100], (), [2, 0, 1]),
        ([2, "NA", None, "n/a", "None", 0], (), [2, 0]),
        ([1, -1, 0], MOODS, [2, 0, 1]),
        ([3, 1, 2], MOODS, [2, 0, 1]),
        ([3, 1, -1, 2], MOODS, [2, 0, 1]),
        ([3, 1], MOODS, [2, 0]),
        ([4, 0, 2], MOODS, [2, 0, 1]),
        ([2, 0], MOODS, [2, 0]),
        ([0, 1, 2], MOODS[::-1], [2, 1, 0]),
        ([1, -1], ("bad", "good"), [2, 0]),
        ([1, -1, 0], ("bad", "good"), [2, 0]),
        ([True, False], ("bad", "good"), [2, 0]),
    ],
)
def test_labels_that_have_one_reading(labelled, labels, given, numbers):
    table, found = read_labels(labelled(labels), Classes(MOODS), given)
    assert found == numbers and len(table) == len(numbers)


@pytest.mark.parametrize(
    ("labels", "given"),
    [([-1, 0, 1], ()), ([1, 2, 3], ()), ([1, 3], ()), ([0, 2, 4], ()), ([1, 2], MOODS), ([-1, 1], MOODS)],
)
def test_numbers_that_have_two_readings_are_refused_with_the_choices(labelled, labels, given):
    with pytest.raises(InputError, match=r"bad, fair, good.*-1, 0 or 1.*--classes"):
        read_labels(labelled(labels), Classes(MOODS), given)


@pytest.mark.parametrize(
    ("labels", "numbered"), [([0, 1, 7], True), ([0, 1, 2], False), (["bad", "ok"], True)]
)
def test_a_label_that_is_no_class_is_refused_with_its_line(labelled, labels, numbered):
    with pytest.raises(InputError, match=r"line \d: unknown label"):
        read_labels(labelled(labels), Classes(MOODS, numbered))


def test_a_model_reads_numbers_as_its_training_file_meant_them(labelled):
    classes = Classes(MOODS).as_written_in(labelled([1, 2, 3]), MOODS)
    assert read_labels(labelled([2, 1, "good", -1]), classes)[1] == [1, 0, 2]
    with pytest.raises(InputError):
        read_labels(labelled([0, 1, 2]), classes)
    signed = Classes(MOODS).as_written_in(labelled([-1, 0, 1]), MOODS)
    assert read_labels(labelled([-1, 0]), signed)[1] == [0, 1]


@pytest.mark.parametrize(
    ("names", "classes", "given", "numbers"),
    [
        (["GOOD", "BAD", "FAIR"], MOODS, (), [2, 0, 1]),
        (["good", "bad", "fair"], MOODS, MOODS, [2, 0, 1]),
        (["neg", "fair", "pos"], MOODS, MOODS, [0, 1, 2]),
        (["neg", "mid", "pos"], ("LABEL_0", "LABEL_1", "LABEL_2"), (), [0, 1, 2]),
        (["neg", "mid", "pos"], ("0", "1", "2"), (), [0, 1, 2]),
        (["neg", "mid", "pos"], MOODS, (), None),
        (["good", "mid", "neg"], MOODS, MOODS, None),
    ],
)
def test_a_parquet_files_own_names_outrank_its_numbers(labelled, names, classes, given, numbers):
    table = labelled([0, 1, -1, 2], names)
    assert find_classes(table) == tuple(names)
    if numbers:
        assert read_labels(table, Classes(classes), given)[1] == numbers
    else:
        with pytest.raises(InputError, match=r"unknown label.*--classes"):
            read_labels(table, Classes(classes), given)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([10, 9, 1.0], ("1", "9", "10")),
        ([1, -1], ("-1", "1")),
        ([1, 0, "NA", "nan", "NULL", -100], ("0", "1")),
        (["b", "a", "-", "?", "#N/A", -1], ("a", "b")),
        (["none", "hate"], ("hate", "none")),
        (["Arts, crafts", "Sport"], ("Arts, crafts", "Sport")),
        (["1.5 litres", "2"], ("1.5 litres", "2")),
    ],
)
def test_the_classes_of_a_file(labelled, labels, classes):
    assert find_classes(labelled(labels)) == classes


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([-1, 0, 1], "--classes -1 0 1 or with --classes 0 1"),
        ([-2, -1, 0], "--classes -2 -1 0 "),
        (["EU", "NA", "SA"], "'NA'.*--classes"),
        (["+", "-", "0"], "'-'.*--classes"),
        ([0, 1, "0,1"], "'0,1'.*multi-label"),
        ([0, 1, "0 1"], "multi-label"),
        (["['joy']", "['fear']"], "multi-label"),
        (["joy", "fear|love"], "multi-label"),
        (["joy", "joy; love"], "multi-label"),
        ([[0], [0, 1]], "line 1: .*multi-label"),
        ([0, 0.2, 5], "'0.2' is a score"),
        (["same", "same"], "from 2 to"),
    ],
)
def test_cells_that_may_not_be_one_class_are_refused(labelled, labels, cause):
    with pytest.raises(InputError, match=cause):
        find_classes(labelled(labels))


def test_every_part_of_a_sorted_file_reads_its_numbers_alike(write, monkeypatch):
    monkeypatch.setattr(formats, "PART_ROWS", 2)
    path = write("t.jsonl", [{"text": "a", "label": label} for label in (1, 1, 2, 2, 3, "")])
    parts = read_parts(path, Layout(), TableOptions())
    assert [read_labels(part, Classes(MOODS), MOODS)[1] for part in parts] == [[0, 0], [1, 1], [2, -1]]


def test_a_description_has_the_columns_and_the_commonest_and_rarest_classes(labelled):
    labels = [f"class{number}" for number in range(30) for _ in range(number + 1)]
    said = describe_rows(labelled(labels), labels)
    assert all(part in said for part in ("465 rows", "text (text)", "30 classes", "class29 30", "class0 1"))
    assert "class15" not in said
