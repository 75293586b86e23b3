"""`finetune`, from a table to a classifier with its policy and report, on tiny random encoders."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import tiny
from helpers.page import text_of
from helpers.tiny_encoder import CLASSES, TOPICS, drawn, oracle, write_encoder, write_table
from safetensors.torch import load_file

import haltwise as hw
from haltwise.experiments import workers
from haltwise.experiments.sources.cached_exits import CachedExits
from haltwise.models.encoder.checkpoint import read_encoder
from haltwise.training.batching import RowBatch
from haltwise.training.loss_modules import LoopedLossModule
from haltwise.training.objectives import LearnedGate
from haltwise.training.trainer import Step, read_log

pytestmark = pytest.mark.slow

ROWS, NEW = drawn(1700)[:1500], drawn(1700)[1500:]
LEARN = {"train.steps": 80, "train.lr": 0.01, "train.head_lr": 0.02, "analysis.fit_gates": False}
BRIEF = ("--set", "train.steps=4", "--set", "analysis.fit_gates=false", "--device", "cpu", "--out", "out")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in ("albert", "bert", "roberta", "distilbert"):
        write_encoder(folder / family, family, "AutoModel", spread=0.1)
        write_encoder(folder / f"{family}-classifier", family)
    return folder


@pytest.fixture(autouse=True)
def users_folder(models, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "user"))
    write_table(Path("train.csv"), ROWS)
    write_table(Path("test.csv"), NEW)
    Path("texts.txt").write_text("\n".join(text for text, _ in ROWS), encoding="utf-8")


def plan(cli, *arguments):
    outcome = cli("finetune", *arguments, "--dry-run", "--json", "--device", "cpu")
    return outcome.json["runs"][0]["settings"], outcome.err


def weights(run):
    return load_file(Path(run, "model/model.safetensors")) | load_file(Path(run, "model/exits.safetensors"))


def test_from_a_table_to_a_certified_classifier_and_its_report(cli):
    settings = LEARN | {"task.token_dropout": 0, "objective.smoothing": 0}  # a single word gives the label
    summary = hw.finetune("albert", "train.csv", test="test.csv", out="out", overrides=settings, device="cpu")
    made = {
        "validation.safetensors",
        "test.safetensors",
        "policy.json",
        "summary.json",
        "report.html",
        "model",
    }
    assert made <= {path.name for path in Path("out").iterdir()}
    (run,), policy = summary.runs, hw.Policy.load("out/policy.json")
    assert run.accuracy > 0.97 and run.policy.calibration.p_value < 0.05 and run.policy.test.depth < 2
    assert run.diagnosis and run.timing.rows == 200
    page = text_of("out")
    assert "best fixed depth" in page and "ordinarily fine-tuned" in page and "paper" not in page

    model, texts = hw.load("out", device="cpu"), [text for text, _ in NEW]
    out = model.predict(texts, policy=policy)
    assert np.mean(out.answers == [label for _, label in NEW]) == pytest.approx(run.policy.test.accuracy)
    assert np.array_equal(out.depths, policy.depths(hw.Trajectories.load("out/test.safetensors")))
    assert len(model.module.heads) == 1
    rows = cli("predict", "out", "test.csv", "--policy", "out/policy.json", "--json").json
    assert [row["answer"] for row in rows] == out.answers.tolist()
    assert (
        cli("bench", "out", "--task", "test.csv", "--policy", "out/policy.json", "--repeats", "1").code == 0
    )

    before = Path("out/model/model.safetensors").stat().st_mtime_ns
    again = hw.finetune("albert", "train.csv", test="test.csv", out="out", overrides=settings, device="cpu")
    assert (
        again.to_json() == summary.to_json()
        and Path("out/model/model.safetensors").stat().st_mtime_ns == before
    )
    assert "other settings" in cli("finetune", "albert", "--task", "train.csv", *BRIEF).err


@pytest.mark.parametrize("family", ["albert", "bert", "roberta", "distilbert"])
def test_the_saved_backbone_opens_in_transformers(family, cli, no_pages):
    assert cli("finetune", family, "--task", "train.csv", *BRIEF, "--set", "model.loops=3").code == 0
    theirs, info = transformers.AutoModelForSequenceClassification.from_pretrained(
        "out/model", output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    wanted = torch.cat(oracle(theirs, NEW[0][0]).hidden_states[1:]).mean(1)
    np.testing.assert_allclose(hw.load("out", device="cpu").record([NEW[0][0]]).hidden[0], wanted, atol=1e-4)
    assert not torch.allclose(
        wanted[0], oracle(transformers.AutoModel.from_pretrained(family), NEW[0][0]).hidden_states[1].mean(1)
    )
    statement = hw.Policy.load("out/policy.json").calibrated_for.step
    assert statement == ("loop" if family == "albert" else "layer")


@pytest.mark.parametrize("family", ["albert", "bert", "roberta", "distilbert"])
def test_heads_only_distils_without_labels_and_leaves_the_original_untouched(family, no_pages):
    original, texts = hw.load(f"{family}-classifier", device="cpu"), [text for text, _ in NEW]
    summary = hw.finetune(
        f"{family}-classifier", "texts.txt", out="out", heads_only=True, overrides=LEARN, device="cpu"
    )
    before, after = original.record(texts), hw.load("out", device="cpu").record(texts)
    assert np.array_equal(after.logits[:, -1], before.logits[:, -1]) and after.class_names == CLASSES

    def distance(record):
        log_p = torch.from_numpy(record.logits).log_softmax(-1)
        return (log_p[:, -1:].exp() * (log_p[:, -1:] - log_p[:, :-1])).sum(-1).mean()

    assert distance(after) < distance(before)
    assert not summary.policy.calibration.labelled and "agreement" in summary.finding
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("out/model")
    np.testing.assert_allclose(oracle(theirs, texts[0]).logits[0], before.logits[0, -1], atol=1e-4)


def test_a_model_that_was_changed_is_certified_against_the_original(no_pages):
    hw.finetune("bert", "train.csv", out="first", overrides=LEARN | {"objective.kind": "last"}, device="cpu")
    gentle = LEARN | {"train.lr": 1e-3}
    summary = hw.finetune("first", "texts.txt", out="out", max_drop=0.05, overrides=gentle, device="cpu")
    found, policy = summary.runs[0].policy, hw.Policy.load("out/policy.json")
    assert "5% of its answers differ from the original classifier's" in found.calibration.statement
    texts = [text for text, _ in NEW]
    early = hw.load("out", device="cpu").predict(texts, policy=policy)
    assert (
        early.depths.mean() < 3 and np.mean(early.answers == hw.load("first").predict(texts).answers) > 0.95
    )

    # One huge step ruins the model. Its exits then agree with its own last layer, but not with the original.
    ruin = LEARN | {"train.steps": 2, "train.lr": 5.0}
    found = (
        hw.finetune("first", "texts.txt", out="ruined", max_drop=0.05, overrides=ruin, device="cpu")
        .runs[0]
        .policy
    )
    assert not found.calibration.certified and "--heads-only" in found.calibration.statement


def test_heads_only_keeps_the_last_head_of_an_earlier_run(no_pages):
    hw.finetune(
        "albert", "train.csv", out="first", overrides=LEARN | {"objective.kind": "last"}, device="cpu"
    )
    hw.finetune("first", "train.csv", out="out", heads_only=True, overrides=LEARN, device="cpu")
    before, after = (
        hw.load(run, device="cpu").record([text for text, _ in NEW]).logits for run in ("first", "out")
    )
    assert np.array_equal(after[:, -1], before[:, -1]) and not np.allclose(after[:, 0], before[:, 0])


def test_a_grid_takes_every_objective_that_needs_no_teacher(cli, monkeypatch):
    monkeypatch.setattr(workers, "launch_locally", tiny.in_this_process)
    write_encoder(Path("deep"), "albert", "AutoModel", num_hidden_layers=8)
    grid = ("--set", "grid.objective.kind=[last,fixed,gate,detached]")
    summary = cli("finetune", "deep", "--task", "train.csv", *BRIEF, *grid, "--json").json
    (experiment,) = summary["experiments"]
    assert [run["status"] for run in summary["runs"]] == ["finished"] * 4 and "caution" not in summary
    assert [each["readout"] == "gate" for each in experiment["variants"]] == [False, False, True, True]
    assert [len(each["forced_exits"]) for each in experiment["variants"]] == [8, 6, 6, 6]
    assert all(run["diagnosis"] for run in summary["runs"])
    assert "ordinary training" in text_of("out")
    assert "holds a grid of runs" in cli("finetune", "bert", "--task", "train.csv", *BRIEF).err


RANDOM = [f"--set={each}" for each in ("model.dropout=0.1", "task.token_dropout=0.2", "objective.sampling=1")]


def test_an_interrupted_run_ends_with_the_same_weights(cli, no_pages, monkeypatch):
    command, step = (
        ("finetune", "bert", "--task", "train.csv", *BRIEF, "--set", "train.batch=3", *RANDOM),
        Step.__call__,
    )
    assert cli(*command).code == 0
    Path("out").rename("whole")

    def interrupted(self, number, batch):
        if number == 1:
            signal.raise_signal(signal.SIGTERM)  # a shell makes its background jobs ignore SIGINT
        return step(self, number, batch)

    monkeypatch.setattr(Step, "__call__", interrupted)
    assert cli(*command).code == 130 and not Path("out/model").exists()
    assert cli(*command).code == 0
    torch.testing.assert_close(weights("out"), weights("whole"), atol=0, rtol=0)


def test_two_torchrun_processes_match_one(cli, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = (
        "finetune",
        "bert",
        "--task",
        "train.csv",
        *BRIEF,
        "--set=train.batch=5",
        "--set=model.dropout=0",
        *RANDOM[1:],
    )
    assert cli(*command).code == 0
    Path("out").rename("one")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launcher = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", "-m", "--", "haltwise"]
    shared = subprocess.run([*launcher, *command, "--json"], check=True, stdout=subprocess.PIPE, timeout=300)
    assert json.loads(shared.stdout)["runs"][0]["timing"] and Path("out/report.html").exists()  # printed once
    np.testing.assert_allclose(
        *(read_log(Path(run, "log.jsonl"))[-1]["loss"] for run in ("one", "out")), atol=1e-4
    )
    one, two = (hw.Trajectories.load(f"{run}/test.safetensors").logits for run in ("one", "out"))
    np.testing.assert_allclose(one, two, atol=1e-3)


def test_pairs_in_columns_of_any_name(cli, no_pages):
    rows = [(text, "a cat", list(TOPICS).index(label)) for text, label in ROWS[:200]]
    write_table(Path("pairs.csv"), rows, ("left", "right", "y"))
    named = ("--text-column", "left", "--pair-column", "right", "--answer-column", "y", "--classes", *TOPICS)
    assert cli("finetune", "bert", "--task", "pairs.csv", *named, *BRIEF).code == 0
    answered = cli("predict", "out", "pairs.csv", "--show-confidence", "--json").json
    direct = hw.load("out", device="cpu").predict([row[:2] for row in rows])
    assert [row["confidence"] for row in answered] == pytest.approx(direct.confidence, abs=1e-4)
    assert [row["correct"] for row in answered] == (
        direct.answers == [label for _, label in ROWS[:200]]
    ).tolist()
    assert "trained on pairs" in cli("predict", "out", "texts.txt").err


def test_a_classifier_that_others_trained_is_evaluated_with_its_own_names(cli, quick):
    write_table(Path("own.csv"), [(text, "YES") for text, _ in ROWS[:100]])
    summary = cli("evaluate", "distilbert-classifier", "--task", "own.csv", "--out", "out", "--json").json
    test = hw.Trajectories.load("out/test.safetensors")
    assert test.class_names == CLASSES and summary["accuracy"] == np.mean(test.predictions[:, -1] == 2)


def test_the_defaults_follow_the_model_and_the_data(cli):
    settings, _ = plan(cli, "bert", "--task", "train.csv")
    assert (settings["task"]["validation_examples"], settings["task"]["test_examples"]) == (300, 150)
    assert (settings["task"]["classes"], settings["objective"]["kind"]) == (list(TOPICS), "auto")
    settings, _ = plan(cli, "bert", "--task", "train.csv", "--set", "objective.kind=fixed")
    assert settings["task"]["validation_examples"] == 600
    assert (settings["model"]["heads"], settings["model"]["classifier"]) == ("each", False)
    assert plan(cli, "bert", "--task", "train.csv", "--set", "train.epochs=2")[0]["train"]["steps"] == 66
    assert (
        plan(cli, "bert-classifier", "--task", "texts.txt", "--heads-only")[0]["objective"]["kind"]
        == "distil"
    )
    assert not Path("runs").exists()
    settings, warnings = plan(cli, "bert", "--task", "test.csv")
    assert settings["task"]["validation_examples"] == 40 and "needs 399 validation texts" in warnings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bert", "--task", "texts.txt"), "has no labels, and the model has no classifier"),
        (("bert-classifier", "--task", "texts.txt", "--set", "objective.kind=last"), 'must be "distil"'),
        (("bert", "--task", "train.csv", "--set", "objective.kind=distil"), "nothing to distil"),
        (("bert", "--task", "train.csv", "--set", "objective.kind=lsat"), "did you mean 'last'"),
        (("bert", "--task", "train.csv", "--test", "texts.txt"), "must have the columns"),
        (("bert", "--task", "train.csv", "--set", "model.loops=9"), "only 4 layers"),
        (("bert", "--task", "train.csv", "--set", "model.width=8"), "decided by the checkpoint"),
        (("bert", "--task", "train.csv", "--set", "train.epochs=2"), "not both"),
        (("bert", "--task", "train.csv", "--max-drop", "5"), "--max-drop"),
        (("bert", "--task", "train.csv", "--classes", "a", "a"), "different names"),
        (
            ("bert-classifier", "--task", "texts.txt", "--heads-only", "--set", "model.block=9"),
            "leave out block",
        ),
        (("bert", "--task", "trian.csv"), "trian.csv"),
        (("./bret", "--task", "train.csv"), "no such folder"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(cli, arguments, message):
    outcome = cli("finetune", *arguments, *BRIEF)
    assert outcome.code == 2 and message in outcome.err and not Path("out").exists()


def test_a_language_model_is_refused_by_name(cli, folders):
    assert "is a language model" in cli("finetune", folders["ouro"], "--task", "train.csv", *BRIEF).err


def test_cached_states_train_the_heads_as_the_whole_model_would():
    checkpoint = read_encoder(Path("bert-classifier"))
    network, tokens = checkpoint.network, checkpoint.tokenizer.encode([text for text, _ in NEW])[0]
    network.add_exits(3, "each", "linear")
    rows, labels, draws = [5, 0, 170], torch.tensor([0, 2, 1]), torch.zeros(3)
    gradients = []
    for module, inputs in ((network, [tokens[row] for row in rows]), (CachedExits(network, tokens), rows)):
        loss, _ = LoopedLossModule(module, LearnedGate())(RowBatch(inputs, labels, draws, 1 / 3, 0))
        gradients.append(torch.autograd.grad(loss, [*network.heads.parameters(), *network.gate.parameters()]))
    torch.testing.assert_close(*gradients)


def test_rows_that_trained_a_model_never_certify_it(cli, no_pages):
    short = ("--set", "model.block=8", "--set", "task.validation_examples=300")
    assert cli("finetune", "bert", "--task", "train.csv", *BRIEF, *short).code == 0
    first = Path("out").rename("first")
    held_out = {
        each
        for split in ("validation", "test")
        for each in hw.Trajectories.load(first / f"{split}.safetensors").ids
    }
    outcome = cli("finetune", first, "--task", "train.csv", "--heads-only", *BRIEF, "--set", "task.seed=1")
    assert outcome.code == 0 and "not trained on these texts" not in outcome.err
    assert cli("record", first, "--task", "train.csv", "--split", "test", "--out", "r.safetensors").code == 0
    for file in ("out/validation.safetensors", "out/test.safetensors", "r.safetensors"):
        assert set(hw.Trajectories.load(file).ids) <= held_out
    assert (
        "trained on 1,050 of these 1,500"
        in cli("record", first, "--task", "train.csv", "--out", "r.safetensors").err
    )
    before, after = (hw.load(run, device="cpu").record([text for text, _ in NEW]) for run in (first, "out"))
    assert np.array_equal(before.logits[:, -1], after.logits[:, -1]) and after.tokens.max() == 8
    assert "not trained on these texts" in plan(cli, "bert-classifier", "--task", "texts.txt")[1]


def test_a_looser_drop_needs_no_training_and_another_releases_folder_keeps_to_its_data(cli, no_pages):
    assert cli("finetune", "bert", "--task", "test.csv", *BRIEF).code == 0
    summary = cli("finetune", "bert", "--task", "test.csv", *BRIEF, "--max-drop", "0.1", "--json").json
    assert summary["runs"][0]["policy"]["calibration"]["method"] == "certified"
    manifest = json.loads(Path("out/run.json").read_text(encoding="utf-8"))
    manifest["settings"]["train"]["lr"] = 0.5
    Path("out/run.json").write_text(json.dumps(manifest | {"recipe": "of another release"}), encoding="utf-8")
    assert "other data" in cli("finetune", "roberta", "--task", "test.csv", *BRIEF).err
    outcome = cli("finetune", "bert", "--task", "test.csv", *BRIEF)
    assert outcome.code == 0 and "which are kept" in outcome.err


def test_a_classifier_keeps_its_classes_and_each_depth_its_head(cli, no_pages):
    named = {
        "classes": np.array(["No", "Maybe", "Yes"]),
        "answer_column": "none",
        "overrides": {"train.steps": 9},
    }
    hw.finetune("bert-classifier", "train.csv", out="out", heads_only=True, device="cpu", **named)
    texts = [text for text, _ in NEW]
    whole, cut = (hw.load("out", loops=loops, device="cpu").record(texts) for loops in (None, 2))
    assert whole.class_names == CLASSES and np.array_equal(cut.logits, whole.logits[:, :2])
    outcome = cli("predict", "out", "test.csv", "--json")
    assert outcome.json[0]["correct"] is None and "not one of the model's classes" in outcome.err
    assert cli("record", "out", "--task", "test.csv", "--out", "r.safetensors").code == 2


@pytest.mark.parametrize("kind", ["halt", "act"])
def test_an_encoder_trains_with_the_other_halting_objectives(kind):
    hw.finetune(
        "albert", "train.csv", out="out", overrides=LEARN | {"train.steps": 4, "objective.kind": kind}
    )
    model = hw.load("out", device="cpu")
    record, policy = model.record([text for text, _ in NEW]), hw.Policy(kind, 0.99)
    assert (
        model.predict([text for text, _ in NEW], policy=policy).depths.tolist()
        == policy.depths(record).tolist()
    )
    assert isinstance(model.module, hw.losses.ACT) == (kind == "act")
