"""Reading and splitting a table of texts."""

import json

import numpy as np
import pytest
from helpers.tiny_encoder import TOPICS, drawn, write_table

from haltwise import InputError
from haltwise.tasks.classification import Classification

ROWS = drawn(100)


def splits(path, classes=tuple(TOPICS), **settings):
    sizes = {"validation_examples": 30, "test_examples": 20} | settings
    task = Classification(path=str(path), classes=classes, **sizes)
    rows = task.read()
    return task.splits(rows, np.zeros(len(rows), bool))


def test_duplicates_and_groups_stay_in_one_split(tmp_path):
    rows = [(text, label, f"user {number % 50}") for number, (text, label) in enumerate(ROWS)]
    rows += [(f" {text.upper()}", label, "") for text, label in ROWS]
    made = splits(write_table(tmp_path / "t.csv", rows, ("text", "label", "group")), validation_examples=10)
    assert [len(made[name]) for name in ("train", "validation", "test")] == [80, 40, 80]
    for data in made.values():
        numbers = [[text for text, _ in ROWS].index(text.lower()) for text in data.inputs]
        assert all(numbers.count(number) == numbers.count((number + 50) % 100) == 2 for number in numbers)


def test_the_order_of_a_files_rows_does_not_change_the_split(tmp_path):
    first, second = (splits(write_table(tmp_path / "t.csv", rows)) for rows in (ROWS, ROWS[::-1]))
    assert first["validation"].inputs == second["validation"].inputs[::-1]


def test_a_class_with_one_example_is_trained_and_named(tmp_path, caplog):
    rare = [(f"rare {number}", f"class {number}") for number in range(8)]
    made = splits(write_table(tmp_path / "t.csv", ROWS + rare), (*TOPICS, *(label for _, label in rare)))
    assert {text for text, _ in rare} <= set(made["train"].inputs)
    assert "8 of the classes have only one example" in caplog.text and "class 0" in caplog.text


def test_a_rare_class_is_named_rightly_where_the_models_head_has_another_order(tmp_path, caplog):
    path = write_table(tmp_path / "t.csv", [*ROWS, ("seldom seen", "odd")])
    task = Classification(path=str(path), classes=(*TOPICS, "odd"), validation_examples=30, test_examples=20)
    rows = task.read(("odd", *TOPICS))
    task.splits(rows, np.zeros(len(rows), bool))
    assert "never validated: odd" in caplog.text


def test_rows_without_a_text_or_a_label_are_counted(tmp_path, caplog):
    made = splits(write_table(tmp_path / "t.csv", [("", "pet"), (" ", "pet"), ("cat", ""), *ROWS]))
    assert sum(map(len, made.values())) == 100
    assert "text are left out: 2, the first at line 2" in caplog.text
    assert "label are left out: 1, the first at line 4" in caplog.text


def test_a_test_label_that_training_lacks_is_named(tmp_path):
    test = write_table(tmp_path / "test.csv", [("a cat", "Pet"), ("a dog", "pest"), ("rain", "weather")])
    with pytest.raises(
        InputError, match=r"test.csv: line 3: unknown label 'pest'; did you mean 'pet'.*: 2\)"
    ):
        splits(write_table(tmp_path / "t.csv", ROWS), test=str(test))


@pytest.mark.parametrize(
    ("header", "text"),
    [
        (("Sentence", "note", "category"), "a"),
        (("premise", "hypothesis", "label"), ("a", "b")),
        (("Sentence 1", "Sentence 2", "target"), ("a", "b")),
        (("question", "sentence", "label"), ("a", "b")),
    ],
)
def test_usual_columns_are_found_in_any_format(header, text, tmp_path):
    (tmp_path / "t.jsonl").write_text(
        json.dumps(dict(zip(header, ("a", "b", 10.0), strict=True))), encoding="utf-8"
    )
    for file in (write_table(tmp_path / "t.csv", [("a", "b", 10)], header), tmp_path / "t.jsonl"):
        read = Classification(path=str(file), classes=("9", "10")).read()
        assert (read.inputs, read.labels.numbers.tolist()) == ([text], [1])


def test_labels_that_are_numbers_keep_their_order(tmp_path):
    read = Classification(path=str(write_table(tmp_path / "t.csv", [("a", 10), ("b", 9), ("c", 1)]))).read()
    assert (read.labels.class_names, read.labels.numbers.tolist()) == (("1", "9", "10"), [2, 1, 0])


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (("question", "A", "B", "answer"), [("q", "x", "y", "A")], "has choices"),
        (("text", "sentence", "label"), [("a", "b", "c")], "--text-column"),
        (("review", "sentiment"), [("a", "b")], "--text-column and --answer-column"),
        (("body", "label"), [("a", "b")], "--text-column"),
        (("text", "label"), [("a", "same"), ("b", "same")], "from 2 to"),
    ],
)
def test_an_ambiguous_table_is_refused(header, rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Classification(path=str(write_table(tmp_path / "t.csv", rows, header))).read()


def test_numbers_are_not_taken_for_classes_that_training_knew_by_name(tmp_path):
    test = write_table(tmp_path / "test.csv", [("a cat", 0), ("a saw", 1)])
    with pytest.raises(InputError, match="unknown label '0'"):
        splits(write_table(tmp_path / "t.csv", ROWS), test=str(test))


def test_a_column_that_is_named_is_nothing_else(tmp_path):
    made = splits(write_table(tmp_path / "t.csv", ROWS, ("text", "group")), answer_column="group")
    assert len(made["validation"]) == 30
    assert splits(write_table(tmp_path / "t.csv", ROWS), answer_column="none")["train"].labels.numbers is None
