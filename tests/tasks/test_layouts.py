"""Layouts in which questions and texts are published, which must never be misread in silence."""

import pytest
from helpers.tiny_encoder import TOPICS, drawn, write_encoder

from haltwise import InputError
from haltwise.tasks.classification import Classification
from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.multiple_choice.files import format_whole_file
from haltwise.tasks.multiple_choice.questions import PredictionOptions, QuestionOptions
from haltwise.tasks.text import read_texts

ASKED = {"question": "Who left?", "choices": ["Ann", "Bo"], "answer": "B"}


def answers(path, **options):
    return [question.answer for question in format_whole_file(path, PredictionOptions(**options)).questions]


@pytest.mark.parametrize(
    ("column", "cell", "warns"),
    [
        ("context", "Bo left.", True),
        ("dialogue", "Ann stayed, and Bo went home.", True),
        ("explanation", "The text says that Bo left.", False),
        ("grade", "3rd", False),
    ],
)
def test_a_passage_that_is_not_in_the_prompt_is_named(write, caplog, column, cell, warns):
    path = write("q.jsonl", [ASKED | {column: cell}])
    answers(path, template=f"{{{column}}} {{question}}")
    assert not caplog.text
    answers(path)
    assert (f"{column!r} is not in the prompt" in caplog.text) == warns


def test_choices_that_are_keys_are_refused_but_labelled_numbers_are_read(write):
    with pytest.raises(InputError, match="choices seem to be the keys"):
        answers(write("q.jsonl", [{"question": "Who left?", "choices": {"Ann": 0, "Bo": 1.0}}]))
    assert answers(write("q.jsonl", [ASKED | {"choices": {"A": 0, "B": 1}}])) == [1]


def test_a_right_answer_in_one_place_warns_until_the_choices_are_shuffled(write, caplog):
    rows = [
        {"question": f"{n} + 1?", "wrong": "none", "also": "all", "correct": f"is {n + 1}"} for n in range(90)
    ]
    path, columns = write("q.jsonl", rows), ("wrong", "also", "correct")
    shuffled = load_task(path, QuestionOptions(choice_columns=columns, shuffle_choices=True)).test.questions
    assert not caplog.text
    assert {question.answer for question in shuffled} == {0, 1, 2}
    assert all(question.choices[question.answer].startswith(" is") for question in shuffled)
    load_task(path, QuestionOptions(choice_columns=columns))
    assert "always in the same place" in caplog.text


@pytest.mark.parametrize("labels", [(True, False), ("TRUE", "false"), (1, 0)])
def test_false_and_true_are_the_first_and_the_second_class(write, labels):
    path = write("q.jsonl", [{"text": f"Claim {n}", "label": label} for n, label in enumerate(labels)])
    assert answers(path, classes=("wrong", "right")) == [1, 0]


@pytest.mark.parametrize("placeholder", [-1, "-100", -1.0])
def test_a_placeholder_is_no_answer_unless_it_is_a_choice(write, placeholder):
    assert answers(write("q.jsonl", [ASKED | {"answer": placeholder}, ASKED])) == [None, 1]
    assert answers(write("q.jsonl", [ASKED | {"choices": ["7", "-1"], "answer": "-1"}])) == [1]


def test_ids_and_difficulties_are_checked_only_where_they_are_used(write):
    path = write("q.jsonl", [ASKED | {"id": 1, "difficulty": "grade 3"}] * 2)
    assert answers(path) == [1, 1]
    with pytest.raises(InputError, match="difficulty"):
        load_task(path)


def test_a_classifier_predicts_rows_whose_labels_are_hidden(cli, write, tmp_path):
    write_encoder(tmp_path / "model")
    path = write("t.jsonl", [{"text": "a cat", "label": label, "difficulty": "odd"} for label in (-1, -100)])
    assert [row.get("correct") for row in cli("predict", tmp_path / "model", path, "--json").json] == [
        None
    ] * 2


def test_a_placeholder_is_not_trained_as_a_class_but_minus_one_beside_one_is(write):
    rows = [{"text": text, "label": list(TOPICS).index(topic) - 1} for text, topic in drawn(30)]
    path = str(write("t.jsonl", rows))
    assert set(Classification(path=path).read().labels) == {"0", "1"}
    assert set(Classification(path=path, classes=("-1", "0", "1")).read().labels) == {"-1", "0", "1"}
    signed = str(write("t.jsonl", [row for row in rows if row["label"]]))
    assert set(Classification(path=signed).read().labels) == {"-1", "1"}


@pytest.mark.parametrize("encoding", ["UTF-16", "cp1252"])
@pytest.mark.parametrize("family", ["ouro", "bert"])
def test_a_file_in_another_encoding(cli, write, folders, tmp_path, encoding, family):
    model = folders.get(family) or (write_encoder(tmp_path / family) and tmp_path / family)
    text = "question\tA\tB\r\nIs the café here?\tyes\tno\r\n" if family == "ouro" else "text\r\nA café\r\n"
    clean, other = write("clean.tsv", text), write("other.tsv", text.encode(encoding))
    refused = cli("predict", model, other)
    assert refused.code == 2 and "--encoding" in refused.err
    read = cli("predict", model, other, "--encoding", encoding, "--json").json
    assert read == cli("predict", model, clean, "--json").json


def test_a_corpus_on_one_line_is_cut_between_words(write):
    corpus = " ".join(f"word{n}" for n in range(20_000))
    texts = read_texts(write("corpus.txt", corpus))
    assert len(texts) > 100 and " ".join(texts).split() == corpus.split()
