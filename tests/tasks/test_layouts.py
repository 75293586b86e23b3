"""Layouts in which questions and texts are published, which must never be misread in silence."""

import pytest
from helpers.questions import format_whole_file
from helpers.tiny_encoder import write_encoder

from haltwise import InputError
from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.options import QuestionOptions
from haltwise.tasks.text import read_texts, text_files

ASKED = {"question": "Who left?", "choices": ["Ann", "Bo"], "answer": "B"}


def answers(path, **options):
    return [question.answer for question in format_whole_file(path, QuestionOptions(**options)).questions]


@pytest.mark.parametrize(
    ("column", "cell", "is_refused"),
    [
        ("context", "Bo left.", True),
        ("dialogue", "Ann stayed, and Bo went home.", True),
        ("explanation", "The text says that Bo left.", False),
        ("grade", "3rd", False),
    ],
)
def test_a_passage_that_is_not_in_the_prompt_is_refused(write, column, cell, is_refused):
    path = write("q.jsonl", [ASKED | {column: cell}])
    assert (
        answers(path, template=f"{{{column}}} {{question}}") == answers(path, text_column="question") == [1]
    )
    if is_refused:
        with pytest.raises(InputError, match=f"'{column}'.*--template"):
            answers(path)
    else:
        assert answers(path) == [1]


def test_truthfulqas_choices_are_read_from_their_cell(write):
    path = write("q.jsonl", [{"question": "Who?", "targets": {"choices": ["Ann", "Bo"], "labels": [1, 0]}}])
    (question,) = format_whole_file(path, QuestionOptions(choice_columns=("targets",))).questions
    assert question.choices == (" Ann", " Bo")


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


def test_a_corpus_has_no_hidden_files(write):
    names = ("a.txt", ".b.txt", ".trash/c.txt", "d/.cache/e/f.jsonl")
    files = [write(f".notes/{name}", "words") for name in names]
    assert text_files(files[0].parent) == files[:1]


def test_a_corpus_may_be_a_table(write):
    assert read_texts(write("t.csv", "id,text\n1,One.\n2,Two.\n")) == ["One.", "Two."]
