"""`speedup`, `pipeline`, and the record and audit of an export, on a tiny classifier."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import transformers
from helpers.exported import assert_alike, their_pipeline
from helpers.tiny_encoder import drawn, oracle, write_encoder, write_table

import haltwise as hw
from haltwise.experiments import rivals
from haltwise.experiments.sources import speedup
from haltwise.inference.export import quantise
from haltwise.reporting.files import write_page

pytestmark = pytest.mark.slow

ROWS = drawn(2200, seed=5)
TEXTS = [text for text, _ in ROWS[:1200]]
NEW = [text for text, _ in ROWS[1200:]]
COMMAND = "speedup", "original", "--task", "texts.txt", "--out", "fast"


@pytest.fixture(scope="module", autouse=True)
def quickly():
    """The tiny model is no faster in int8, so that is given the clock of a real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("haltwise.commands.write_page", lambda page, folder: None)
        patch.setattr(speedup, "HEADS", speedup.HEADS | {"steps": 60, "head_lr": 0.02})
        patch.setattr(speedup, "ENOUGH_TO_TRAIN", 400)
        patch.setattr(speedup.Speedup, "_seconds", lambda *_: {"int8": 1.0, "float32": 3.0})
        yield


@pytest.fixture
def no_rivals(monkeypatch):
    monkeypatch.setattr(speedup, "usual_rivals", lambda *_: {})


@pytest.fixture(scope="module")
def made(tmp_path_factory, quickly):
    """A folder with an ordinarily trained classifier `original`, its `texts.txt`, and the export `fast`."""
    folder = tmp_path_factory.mktemp("speedup")
    write_encoder(folder / "base", "bert", "AutoModel", spread=0.1, num_hidden_layers=3)
    settings = {"train.steps": 80, "train.lr": 0.01, "objective.kind": "last", "model.classifier": True}
    table = write_table(folder / "t.csv", drawn(300))
    hw.finetune(
        folder / "base", table, out=folder / "run", overrides=settings | {"analysis.fit_gates": False}
    )
    shutil.copytree(folder / "run/model", folder / "original", ignore=shutil.ignore_patterns("exits*"))
    (folder / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    hw.speedup(folder / "original", folder / "texts.txt", out=folder / "fast", max_drop=0.03)
    return folder


@pytest.fixture
def here(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "copy"))


def test_it_ships_certified_int8_exits_against_the_original(here, cli):
    said = cli(*COMMAND, "--max-drop", 0.03)
    assert "recording" not in said.err and "exporting" not in said.err  # all is resumed
    for words in (
        "certified export is in int8",
        "Against transformers",
        "Against plain int8",
        "batches of 32",
    ):
        assert words in said.out
    claim = hw.Policy.load("fast/policy.json").calibration
    assert (claim["dtype"], claim["reference"], claim["confidence"]) == ("int8", "the original", 0.95)
    assert claim["reference_fingerprint"] == hw.load("original").record(NEW[:2]).origin.model
    assert claim["certified"] and claim["p_value"] <= 0.05 * speedup.SHARES["int8"]
    run = json.loads(Path("fast/summary.json").read_bytes())["runs"][0]
    assert run["validation_rows"] > 0.6 * len(TEXTS)
    assert [each["max_drop"] for each in run["shipping"]["outlook"]] == [0.06, 0.15, 0.03]
    found, original = hw.load("fast").predict(NEW), hw.load("original").predict(NEW)
    assert found.depths.mean() < 2 and np.mean(found.answers != original.answers) <= 0.03
    np.testing.assert_array_equal(hw.load("fast/run").predict(NEW).logits, original.logits)
    assert cli("report", "fast").code == 0


def test_the_folder_holds_no_text_and_its_page_is_drawn(made, here, monkeypatch):
    monkeypatch.setattr("haltwise.commands.write_page", write_page)
    hw.report("fast")
    assert "Against plain int8, alone" in Path("fast/report.html").read_text(encoding="utf-8")
    longest = sorted(TEXTS, key=len)[-300:]
    for file in filter(Path.is_file, Path("fast").rglob("*")):
        content = file.read_bytes()
        assert not any(text.encode() in content for text in longest)
        assert "run" in file.parts or str(made).encode() not in content


def test_another_budget_trains_and_records_nothing(here, cli, no_rivals):
    before = Path("fast/run/model/exits.safetensors").read_bytes()
    said = cli(*COMMAND, "--max-drop", 0.1)
    assert "recording the" not in said.err and Path("fast/run/model/exits.safetensors").read_bytes() == before
    assert hw.load("fast")._runner.backend.info.own_policy.calibration["max_drop"] == 0.1


def test_with_too_few_texts_it_ships_the_original_and_says_why(here, cli, no_rivals):
    said = cli(*COMMAND, "--max-drop", 0.002).out
    assert "exact export is in float32, and runs all 3 layers" in said and "that takes at least" in said
    assert "With --max-drop 0.01, it would be an estimated" in said
    np.testing.assert_allclose(
        hw.load("fast").predict(NEW).logits, hw.load("original").predict(NEW).logits, atol=1e-4
    )


def test_int8_that_changes_answers_is_passed_over(here, cli, monkeypatch, no_rivals):
    def ruined(*arguments, rounded=quantise._rounded):
        whole, scales = rounded(*arguments)
        return whole, -30 * scales

    monkeypatch.setattr(quantise, "_rounded", ruined)
    shutil.rmtree("fast/run/int8")
    said = cli(*COMMAND, "--max-drop", 0.04).out
    assert "certified export is in float32" in said and "It is not in int8" in said
    assert hw.Policy.load("fast/policy.json").calibration["p_value"] <= 0.05 * speedup.SHARES["float32"]


def test_a_loaded_model_and_a_list_of_texts(made, tmp_path, no_rivals, monkeypatch):
    monkeypatch.setattr(speedup.Speedup, "_seconds", lambda *_: {"int8": 1.0, "float32": 0.9})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(made / "original")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(made / "original/tokenizer.json"))
    summary = hw.speedup(model, TEXTS[:400], tokenizer=tokenizer, out=tmp_path / "fast", max_drop=0.1)
    assert summary.shipping.arithmetic == "float32" and summary.policy.calibration.certified
    assert [each.name for each in tmp_path.iterdir()] == ["fast"]
    with pytest.raises(hw.InputError, match="as tokenizer="):
        hw.speedup(model, TEXTS, out=tmp_path / "other")


def test_what_it_refuses(here, cli):
    Path("notes").mkdir()
    Path("notes/README.md").write_text("mine", encoding="utf-8")
    Path("other.txt").write_text("\n".join(NEW), encoding="utf-8")
    refusals = {
        "has no head to answer with": ("speedup", "base", "--task", "texts.txt", "--out", "new"),
        "has exits already": ("speedup", "fast/run", "--task", "texts.txt", "--out", "new"),
        "is not an export's": ("speedup", "original", "--task", "texts.txt", "--out", "notes"),
        "use another --out": ("speedup", "original", "--task", "other.txt", "--out", "fast"),
        "holds a report": ("export", "fast/run", "--out", "fast", "--force"),
        "an export's folder with --task": ("audit", "fast"),
    }
    for message, arguments in refusals.items():
        assert (outcome := cli(*arguments)).code == 2 and message in outcome.err
    assert not Path("new").exists()


def test_the_rivals_give_the_originals_answers(made):
    tokenizer = hw.load(made / "fast")._runner.inputs.tokenizer
    batch = rivals.padded(tokenizer.encode(NEW[:50])[0])
    expected = hw.load(made / "original").predict(NEW[:50]).logits
    found = rivals.usual_rivals(made / "original", tokenizer)
    np.testing.assert_allclose(found[rivals.TRANSFORMERS](batch), expected, atol=1e-4)
    assert 0 < np.abs(found[rivals.PLAIN_INT8](batch) - expected).mean() < 0.1


def test_an_exports_record_predicts_what_it_serves(here, cli):
    write_table(Path("new.csv"), ROWS[1200:])
    assert (
        cli("record", "fast", "--task", "new.csv", "--out", "new.safetensors", "--json").json["rows"] == 1000
    )
    record, policy = hw.Trajectories.load("new.safetensors"), hw.Policy.load("fast/policy.json")
    served = hw.load("fast").predict(NEW)
    assert record.origin.dtype == "int8" and policy.depths(record).tolist() == served.depths.tolist()
    np.testing.assert_allclose(record.logits[range(1000), served.depths - 1], served.logits, atol=1e-5)


def test_an_export_is_audited_against_the_original(here, cli):
    found = hw.audit("fast", NEW)
    assert (found.verdict, found.moved, found.reference) == ("holds", False, "the original")
    shifted = [text for text, topic in ROWS[1200:] if topic != "pet"]
    Path("shifted.txt").write_text("\n".join(shifted), encoding="utf-8")
    assert "shares have moved. pet was" in cli("audit", "fast", "--task", "shifted.txt").out
    shutil.rmtree("fast/run")
    assert "calibrated against another model" in cli("audit", "fast", "--task", "shifted.txt").err
    assert cli("audit", "fast", "--task", "shifted.txt", "--against", "original", "--json").json["moved"]
    write_encoder(Path("other"), id2label=dict(enumerate(["fruit", "pet", "tool"])))
    with pytest.raises(hw.InputError, match="calibrated for the reference"):
        hw.audit("fast", NEW, against="other")


def test_an_audit_notices_depths_that_have_moved():
    def record(sure, seed):
        logits = np.random.default_rng(seed).normal(size=(2000, 1, 2)) * 0.1 + np.zeros((1, 3, 1))
        logits[: int(2000 * sure)] *= 1000
        logits[int(2000 * sure) :, 0] *= -1
        return hw.Trajectories.from_arrays(logits)

    policy = hw.calibrate(record(0.8, 0))
    assert not hw.audit(policy, record(0.8, 1)).moved
    assert "the depths have moved" in hw.audit(policy, record(0.5, 1)).statement


CALLS = [
    ("a cat", {}),
    ("a cat", {"top_k": None}),
    ("a cat", {"top_k": 1}),
    (["a cat"], {}),
    (["a cat", "the saw"], {"top_k": 2, "batch_size": 2, "truncation": True}),
    (["a cat", "the saw"], {"top_k": None, "function_to_apply": "none"}),
    (["a cat"], {"function_to_apply": "sigmoid"}),
    ({"text": "a cat", "text_pair": "my saw"}, {}),
    ([{"text": "a cat", "text_pair": "my saw"}], {"top_k": None}),
]


@pytest.mark.parametrize("defaults", [{}, {"top_k": None}, {"top_k": 2}])
def test_the_pipeline_returns_what_transformers_does(defaults, tmp_path):
    write_encoder(tmp_path / "model")
    hw.export(tmp_path / "model", out=tmp_path / "out", policy=hw.Policy.fixed(4))
    theirs = their_pipeline("text-classification", tmp_path / "model", **defaults)
    ours = hw.pipeline(tmp_path / "out", **defaults)
    for inputs, options in CALLS:
        assert_alike(ours(inputs, **options), theirs(inputs, **options))
    assert ours([]) == []
    with pytest.raises(hw.InputError, match="max_length cannot be changed"):
        ours("a cat", max_length=8)


def test_the_pipeline_of_a_run_follows_its_policy(fine_tuned):
    run = fine_tuned / "run"
    expected = hw.load(run, device="cpu").predict(NEW, policy=hw.Policy.load(run / "policy.json"))
    found = hw.pipeline(run, device="cpu")(NEW)
    assert expected.depths.mean() < 4 and [each["label"] for each in found] == expected.answers.tolist()
    np.testing.assert_allclose([each["score"] for each in found], expected.probabilities.max(1), atol=1e-5)
    np.testing.assert_allclose(expected[:3].probabilities.sum(1), 1, atol=1e-5)
    with pytest.raises(hw.InputError, match=r"has no policy\.json"):
        hw.pipeline(run / "model")


def test_a_separator_inside_a_text_and_rows_of_padding(tmp_path):
    theirs = write_encoder(tmp_path / "model")
    hw.export(tmp_path / "model", out=tmp_path / "out", policy=hw.Policy.fixed(4))
    texts = ["the cat [SEP] a big dog", ("a [SEP] cat", "my saw")]
    expected = [oracle(theirs, text).logits[0] for text in texts]
    np.testing.assert_allclose(hw.load(tmp_path / "out").predict(texts).logits, expected, atol=1e-4)
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    ids = np.array([[0, 0, 0, 0], [0, 5, 12, 2]])
    logits, _ = session.run(None, {"input_ids": ids, "attention_mask": np.array([[0] * 4, [1] * 4])})
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(logits[1], oracle(theirs, "the here").logits[0], atol=1e-4)


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    code = (
        "import os, sys\n"
        "class Stop:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'onnxruntime': sys.exit(os.environ.get('ORT_DISABLE_TELEMETRY') != '1')\n"
        "sys.meta_path.insert(0, Stop())\n"
        "from haltwise.inference.export.session import import_exporter\n"
        "import_exporter(); sys.exit(2)"
    )
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", code], env=others).returncode == 0
