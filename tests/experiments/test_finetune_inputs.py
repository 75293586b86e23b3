"""What `finetune` makes of a table's labels, and of the checkpoint's own head."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers.tiny_encoder import CLASSES, TOPICS, drawn, write_encoder, write_table

import haltwise as hw

ROWS = drawn(400)
TEXTS = [text for text, _ in ROWS]
NUMBERS = [list(TOPICS).index(topic) for _, topic in ROWS]
LEARN = {"train.steps": 80, "train.lr": 0.01, "train.head_lr": 0.02, "analysis.fit_gates": False}
LEARN |= {"task.token_dropout": 0, "objective.smoothing": 0}
BRIEF = {"train.steps": 3, "analysis.fit_gates": False}


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    write_encoder(Path("bare"), "albert", "AutoModel", spread=0.1)
    write_encoder(Path("classifier"))
    write_table(Path("texts.csv"), zip(TEXTS), ["text"])


def numbered(first):
    return write_table(Path("t.csv"), zip(TEXTS, [first + number for number in NUMBERS], strict=True))


def last_logits(source):
    return hw.load(source, device="cpu").record(TEXTS[:20]).logits[:, -1]


@pytest.mark.parametrize("first", [-1, 1])
def test_classes_settle_the_numbers_and_the_model_remembers_them(first, cli):
    hw.finetune("bare", numbered(first), classes=list(TOPICS), out="out", overrides=LEARN, device="cpu")
    rows = cli("predict", "out", "t.csv", "--json").json
    right = [row["answer"] == topic for row, (_, topic) in zip(rows, ROWS, strict=True)]
    assert np.mean(right) > 0.9 and [row["correct"] for row in rows] == right


def test_the_columns_and_the_classes_are_shown_before_training(cli):
    refused = cli("finetune", "bare", "--task", numbered(-1), "--dry-run")
    assert refused.code == 2 and "--classes -1 0 1" in refused.err
    shown = cli("finetune", "bare", "--task", "t.csv", "--dry-run", "--classes", -1, 0, 1)
    assert shown.code == 0 and "text (text), label (label)" in shown.err
    assert all(f"{number - 1} {NUMBERS.count(number)}" in shown.err for number in range(3))


def test_few_groups_are_blamed_on_their_column(cli):
    rows = [(*row, f"team {number % 5}") for number, row in enumerate(ROWS)]
    outcome = cli(
        "finetune",
        "bare",
        "--task",
        write_table(Path("t.csv"), rows, ("text", "label", "group")),
        "--dry-run",
    )
    assert "validation groups" in outcome.err


def test_bad_text_in_the_test_file_is_refused_before_training(cli, write):
    test = write("test.jsonl", [{"text": "a cat", "label": 0}, {"text": "a \ud83d", "label": 1}])
    outcome = cli("finetune", "bare", "--task", numbered(0), "--test", test, "--out", "out")
    assert outcome.code == 2 and "test.jsonl: line 2" in outcome.err and not Path("out").exists()


def test_unnamed_classes_can_be_named_and_keep_their_head():
    write_encoder(Path("unnamed"), id2label={number: f"LABEL_{number}" for number in range(3)})
    hw.finetune("unnamed", "texts.csv", classes=list(TOPICS), heads_only=True, out="out", overrides=BRIEF)
    assert np.array_equal(last_logits("out"), last_logits("unnamed"))
    assert hw.load("out").record(TEXTS[:2]).class_names == tuple(TOPICS)


def test_classes_in_another_order_keep_the_head_and_renumber_the_labels():
    hw.finetune("classifier", numbered(0), classes=CLASSES[::-1], heads_only=True, out="out", overrides=BRIEF)
    assert np.array_equal(last_logits("out"), last_logits("classifier"))
    test = hw.Trajectories.load("out/test.safetensors")
    model = hw.load("out", device="cpu")
    same = model.record(TEXTS, labels=[CLASSES[2 - number] for number in NUMBERS])
    rows = [np.abs(same.logits - each).sum((1, 2)).argmin() for each in test.logits]
    assert test.class_names == CLASSES and np.array_equal(test.labels, same.labels[rows])


@pytest.mark.parametrize(
    ("head", "config", "found"),
    [
        ("AutoModelForSequenceClassification", {}, "no, maybe, yes"),
        ("AutoModelForSequenceClassification", {"id2label": {0: "score"}}, "is a reranker"),
        (
            "AutoModelForSequenceClassification",
            {"problem_type": "multi_label_classification"},
            "no, maybe",
        ),
        ("AutoModelForTokenClassification", {}, "is a tagger"),
    ],
)
@pytest.mark.parametrize("heads_only", [False, True])
def test_a_checkpoints_own_head_is_replaced_only_when_asked(head, config, found, heads_only):
    write_encoder(Path("own"), "bert", head, **config)
    options = {"heads_only": heads_only, "out": "out", "overrides": BRIEF}
    with pytest.raises(hw.InputError, match=f"{found}.*--new-head"):
        hw.finetune("own", write_table(Path("t.csv"), ROWS), **options)
    assert not Path("out").exists()
    hw.finetune("own", "t.csv", new_head=True, **options)
    assert set(hw.load("out").predict(TEXTS).answers) <= set(TOPICS)


def test_pairs_and_single_texts_are_never_mixed_up(cli):
    write_table(
        Path("pairs.csv"), [(text, "a cat", topic) for text, topic in ROWS], ("text", "text_pair", "label")
    )
    hw.finetune("bare", "pairs.csv", out="pairs", overrides=BRIEF)
    hw.finetune("bare", numbered(0), out="singles", overrides=BRIEF)
    for run, file, given in (("pairs", "texts.csv", "a cat"), ("singles", "pairs.csv", ("a", "cat"))):
        for command in (("predict", run, file), ("finetune", run, "--task", file, "--answer-column", "none")):
            outcome = cli(*command)
            assert outcome.code == 2 and "was trained on" in outcome.err
        with pytest.raises(hw.InputError, match="was trained on"):
            hw.load(run).predict([given])
    assert cli("predict", "singles", "pairs.csv", "--text-column", "text").code == 0


def test_a_data_frame_and_a_dataset_train_as_their_file_does():
    def weights(task, out, **options):
        hw.finetune("bare", task, out=out, overrides=BRIEF, device="cpu", **options)
        return last_logits(out)

    expected = weights(write_table(Path("t.csv"), ROWS), "file")
    frame = pd.DataFrame(ROWS, columns=["Text", "Label"], index=range(400, 0, -1))
    frame["mixed"] = [1, "a", None, {"b": 2}] * 100
    assert np.array_equal(weights(frame, "frame"), expected)
    assert np.array_equal(weights(frame, "frame"), expected)  # it resumes
    with pytest.raises(hw.InputError, match="other data"):
        weights(frame.assign(mixed=0), "frame")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=list(TOPICS)))
    backwards = datasets.Dataset.from_dict({"text": TEXTS[::-1], "label": NUMBERS[::-1]}, features)
    assert np.array_equal(weights(backwards.select(range(399, -1, -1)), "dataset"), expected)
    assert hw.load("dataset").record(TEXTS[:2]).class_names == tuple(TOPICS)
    assert not list(Path().glob(".haltwise*"))


def test_an_evaluation_takes_a_data_frame_and_refuses_other_objects():
    answers = hw.load("classifier").predict(TEXTS).answers
    assert hw.evaluate("classifier", pd.DataFrame({"text": TEXTS, "label": answers}), out="out").accuracy == 1
    with pytest.raises(hw.InputError, match="one of its splits"):
        hw.evaluate("classifier", datasets.DatasetDict(), out="other")
