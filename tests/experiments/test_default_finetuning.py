"""The default fine-tuning: an ordinary one as the reference, the choice of model, and other references."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import adapter, tiny
from helpers.made_up import write_questions
from helpers.planted import gradual_arrays
from helpers.tiny_encoder import drawn, write_encoder, write_table
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import haltwise as hw
from haltwise.analysis.calibrate import SELECTION_FRACTION, expected_cost
from haltwise.analysis.options import Guarantee
from haltwise.analysis.statistics import Groups
from haltwise.experiments import linear_probe
from haltwise.experiments.sources import staged
from haltwise.training.trainer import Step

pytestmark = pytest.mark.slow

ROWS, NEW = drawn(1700)[:1500], drawn(1700)[1500:]
TEXTS = [text for text, _ in NEW]
SETTINGS = ["--set=analysis.fit_gates=false", "--set=task.token_dropout=0", "--max-drop=0.05", "--device=cpu"]
LEARN = [*SETTINGS, "--set=train.steps=60", "--set=train.lr=0.005", "--set=train.head_lr=0.01"]
BRIEF = [*SETTINGS, "--set=train.steps=4"]
FINETUNE = ("finetune", "base", "--task", "train.csv", "--test", "test.csv")


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    write_encoder(Path("base"), "bert", "AutoModel", spread=0.1)
    write_table(Path("train.csv"), ROWS)
    write_table(Path("test.csv"), NEW)


@pytest.fixture
def prefers_distilled(monkeypatch):
    def cost(self, stage):
        return 4.0 if stage.model.frozen else 1.0

    monkeypatch.setattr(staged.StagedFinetuning, "_expected_cost", cost)


def last_logits(run):
    return hw.load(run, device="cpu").record(TEXTS).logits[:, -1]


def test_full_depth_is_an_ordinary_fine_tuning_on_the_same_rows(cli):
    (run,) = cli(*FINETUNE, *LEARN, "--out", "run", "--json").json["runs"]
    same = f"--set=task.validation_examples={run['validation_rows']}", "--set=model.classifier=true"
    assert cli(*FINETUNE, *LEARN, "--out", "last", "--set=objective.kind=last", *same).code == 0
    assert np.array_equal(last_logits("run"), last_logits("last"))
    assert np.array_equal(last_logits("run"), last_logits("run/ordinary"))
    found = run["policy"]["calibration"]
    assert (found["certified"], found["reference"]) == (True, "the ordinary fine-tuning")
    assert run["choice"]["shipped"] == "heads" and run["policy"]["test"]["depth"] < 2.5
    assert run["accuracy"] > 0.95 and not Path("run/scratch").exists()
    assert hw.export("run", out="onnx").certified


@pytest.mark.usefixtures("prefers_distilled")
def test_a_distilled_model_is_certified_against_the_ordinary_one_wherever_it_goes(cli):
    (run,) = cli(*FINETUNE, *LEARN, "--out", "run", "--json").json["runs"]
    assert (run["choice"]["shipped"], run["choice"]["tries"]) == ("distilled", 2)
    assert not np.allclose(last_logits("run"), last_logits("run/ordinary"))
    policy, ordinary = (
        hw.Policy.load("run/policy.json"),
        hw.Trajectories.load("run/ordinary/test.safetensors"),
    )
    assert policy.calibration["confidence"] == 0.95 and policy.calibration["p_value"] <= 0.025
    assert run["policy"]["test"]["reference_accuracy"] == pytest.approx(
        ordinary.correct[:, -1].mean(), abs=1e-4
    )
    test = hw.Trajectories.load("run/test.safetensors")
    with pytest.raises(hw.InputError, match="the ordinary fine-tuning"):
        hw.audit(policy, test)
    assert hw.audit(policy, test, against=ordinary).verdict != "broken"
    shutil.rmtree("run/ordinary")
    assert "below the ordinary fine-tuning's" in hw.export("run", out="onnx", int8=True).statement
    assert cli(*FINETUNE, *LEARN, "--out", "run").code == 0


@pytest.mark.usefixtures("prefers_distilled")
def test_a_distilled_model_that_fails_its_test_is_not_shipped(cli, monkeypatch):
    schedule = staged._schedule
    monkeypatch.setattr(staged, "_schedule", lambda steps: schedule(steps) | {"lr": 5.0})
    (run,) = cli(*FINETUNE, *LEARN, "--out", "run", "--json").json["runs"]
    assert (run["choice"]["shipped"], run["choice"]["tries"]) == ("heads", 2)
    assert run["policy"]["calibration"]["certified"]
    assert np.array_equal(last_logits("run"), last_logits("run/ordinary"))


def test_the_choice_reads_no_row_that_tests_the_certificate():
    arrays = gradual_arrays(0, 2000)
    is_selected = Groups(np.arange(2000)).sample(SELECTION_FRACTION, 1)

    def outcome(spoilt):
        logits = arrays["logits"].copy()
        logits[spoilt, :-1] = np.roll(logits[spoilt, :-1], 1, -1)
        record = hw.Trajectories.from_arrays(logits, labels=arrays["labels"])
        return expected_cost(record, Guarantee(), None), hw.calibrate(record).calibration["depth"]

    cost, depth = outcome(np.zeros(2000, bool))
    assert cost == pytest.approx(depth, abs=1) and depth < 4
    assert outcome(~is_selected) == (cost, 6)
    assert outcome(is_selected)[0] > cost + 1


@pytest.mark.usefixtures("prefers_distilled")
def test_it_resumes_from_within_every_stage_to_the_same_weights(cli, monkeypatch):
    assert cli(*FINETUNE, *BRIEF, "--out", "whole").code == 0
    step = Step.__call__

    def interrupted(self, number, batch):
        if number == 0:
            signal.raise_signal(signal.SIGTERM)
        return step(self, number, batch)

    monkeypatch.setattr(Step, "__call__", interrupted)
    assert [cli(*FINETUNE, *BRIEF, "--out", "run").code for _ in range(4)] == [130, 130, 130, 0]
    for name in ("model.safetensors", "exits.safetensors"):
        weights = (load_file(Path(run, "model", name)) for run in ("whole", "run"))
        torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_grid_of_seeds_and_one_that_an_earlier_release_began(cli, monkeypatch):
    monkeypatch.setattr("haltwise.experiments.workers.launch_locally", tiny.in_this_process)
    command = *FINETUNE, *BRIEF, "--set=grid.seed=[0,1]", "--json", "--out"
    assert [run["name"] for run in cli(*command, "new").json["runs"]] == ["auto-seed0", "auto-seed1"]
    old = cli(*command, "old", "--set=objective.kind=fixed").json
    assert "this model itself" in old["caution"] and not list(Path("old").glob("*/ordinary"))
    for file in Path("old").glob("*/run.json"):
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"recipe": "older"}), encoding="utf-8")
    assert cli(*command, "old").json["runs"] == old["runs"]


def test_a_small_file_keeps_most_of_its_rows(cli):
    settings = cli(*FINETUNE, "--dry-run", "--json").json["runs"][0]["settings"]
    assert settings["task"]["validation_examples"] == len(ROWS) / 5


def test_a_looped_encoder_with_few_classes_takes_smaller_steps(cli):
    write_encoder(Path("looped"), "albert", "AutoModel")
    planned = (
        cli("finetune", each, "--task", "train.csv", "--dry-run", "--json") for each in ("base", "looped")
    )
    assert [each.json["runs"][0]["settings"]["train"]["lr"] for each in planned] == [2e-4, 8e-5]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, []) for family in ("albert", "bert", "roberta", "distilbert")),
        ("albert", ["--set=objective.kind=fixed", "--set=model.classifier=true"]),
        ("bert", ["--set=model.loops=3"]),
    ],
)
def test_transformers_pipeline_gives_the_answers_of_full_depth(cli, family, flags):
    write_encoder(Path("base"), family, "AutoModel", spread=0.1)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids"]}
    Path("base/tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    assert cli(*FINETUNE, *BRIEF, *flags, "--out", "run").code == 0
    ours = hw.load("run", device="cpu").predict(TEXTS[:20])
    theirs = transformers.pipeline("text-classification", model="run/model", device="cpu")(TEXTS[:20])
    assert [each["label"] for each in theirs] == ours.answers.tolist()
    np.testing.assert_allclose([each["score"] for each in theirs], ours.confidence, atol=1e-5)


def test_the_report_says_when_a_linear_head_is_as_good(cli):
    summary = cli(*FINETUNE, *BRIEF, "--out", "run", "--json").json
    (run,) = summary["runs"]
    assert run["baseline"]["accuracy"] > run["accuracy"] and "linear head" in summary["finding"]
    summary = cli(*FINETUNE, *LEARN, "--out", "learnt", "--json").json
    assert summary["runs"][0]["baseline"]["lead"]["low"] > 0 and "linear head" not in summary["finding"]


def test_the_linear_head_is_scikit_learns_logistic_regression(monkeypatch):
    monkeypatch.setattr(linear_probe, "PENALTIES", [0.01])
    rng = np.random.default_rng(0)
    labels = {name: rng.integers(4, size=500) for name in ("train", "validation", "test")}
    states = {name: rng.normal(size=(500, 8)) + np.eye(8)[each] for name, each in labels.items()}
    ours = linear_probe.linear_probe({k: torch.tensor(v).float() for k, v in states.items()}, labels, 4)
    mean, spread = states["train"].mean(0), states["train"].std(0)
    theirs = LogisticRegression(C=1 / (0.01 * 500)).fit((states["train"] - mean) / spread, labels["train"])
    assert np.mean(ours == theirs.predict((states["test"] - mean) / spread)) > 0.99


def with_answers(path, rows, wrong_every):
    """A table with an older system's answers, of which some are wrong. Returns which are right."""
    right = np.arange(len(rows)) % wrong_every > 0
    answers = [
        label if is_right else "pet" if label != "pet" else "tool"
        for (_, label), is_right in zip(rows, right, strict=True)
    ]
    write_table(
        Path(path),
        [(*row, answer) for row, answer in zip(rows, answers, strict=True)],
        ("text", "label", "Old"),
    )
    return right


def test_a_column_of_answers_is_the_reference(cli):
    with_answers("train.csv", ROWS, 5)
    right = with_answers("test.csv", NEW, 5)
    command = *FINETUNE, *LEARN, "--out", "run", "--json", "--against", "old"
    policy = cli(*command).json["runs"][0]["policy"]
    assert policy["calibration"]["certified"] and policy["calibration"]["reference"] == "your present model"
    assert policy["calibration"]["reference_accuracy"] == pytest.approx(0.8, abs=0.08)
    assert policy["test"]["reference_accuracy"] == right.mean()
    assert "your present model's" in hw.export("run", out="onnx", int8=True).statement

    evaluate = "evaluate", "run", "--task", "test.csv", "--out", "out", "--max-drop", 0.1, "--json"
    before = cli(*evaluate, "--against", "old").json["policy"]["test"]["reference_accuracy"]
    with_answers("test.csv", NEW, 2)
    assert cli(*evaluate, "--against", "old").json["policy"]["test"]["reference_accuracy"] < before - 0.1


def test_a_model_is_the_reference_by_its_class_names_until_it_changes(cli):
    ordinary = *FINETUNE, "--set=objective.kind=last", "--classes", "tool", "fruit", "pet", "--out", "present"
    present = cli(*ordinary, *LEARN, "--json").json["runs"][0]
    command = *FINETUNE, *BRIEF, "--out", "run", "--against", "present", "--json"
    policy = cli(*command).json["runs"][0]["policy"]
    assert policy["test"]["reference_accuracy"] == present["accuracy"] > 0.9
    assert not policy["calibration"]["certified"] and policy["calibration"]["policy"] == "fixed depth 4"
    shutil.rmtree("present")
    present = cli(*ordinary, *BRIEF, "--json").json["runs"][0]
    assert cli(*command).json["runs"][0]["policy"]["test"]["reference_accuracy"] == present["accuracy"] < 0.9


def test_an_evaluation_without_labels_is_held_to_another_model(cli):
    Path("texts.txt").write_text("\n".join(adapter.texts(600)), encoding="utf-8")
    model = f"{adapter.__file__}:load"
    found = cli(
        "evaluate", model, "--task", "texts.txt", "--against", model, "--max-drop", 0.05, "--json"
    ).json
    assert (
        found["policy"]["calibration"]["certified"] and found["policy"]["test"]["reference_agreement"] > 0.9
    )


def test_a_language_model_is_held_to_another_or_to_a_column(cli, folders):
    questions = write_questions(Path("questions.csv"))
    lines = questions.read_text(encoding="utf-8").splitlines()
    questions.write_text(
        "\n".join([f"{lines[0]},old", *(f"{line},A" for line in lines[1:])]), encoding="utf-8"
    )
    evaluate = "evaluate", folders["ouro"], "--task", questions, "--out", "out", "--json", "--against"
    other = cli("evaluate", folders["llama"], "--task", questions, "--json").json["accuracy"]
    assert cli(*evaluate, folders["llama"]).json["policy"]["test"]["reference_accuracy"] == other
    labels = hw.Trajectories.load("out/test.safetensors").labels
    assert cli(*evaluate, "old").json["policy"]["test"]["reference_accuracy"] == np.mean(labels == 0)


@pytest.mark.parametrize(
    ("against", "cause"),
    [
        ("odl", "odl"),
        ("./classifier", "this model's classes are no, maybe, yes"),
        ("old", "has no answer for"),
    ],
)
def test_a_reference_that_cannot_answer_is_refused_before_training(cli, against, cause):
    write_encoder(Path("classifier"))
    for name, rows in {"train.csv": ROWS, "test.csv": NEW}.items():
        cells = [(text, label, label if number % 3 else "") for number, (text, label) in enumerate(rows)]
        write_table(Path(name), cells, ("text", "label", "old"))
    refused = cli(*FINETUNE, *BRIEF, "--out", "run", "--against", against)
    assert refused.code == 2 and "--against" in refused.err and cause in refused.err
    assert not Path("run").exists()
