"""Files written by each release, which every later one must open. Never write them again."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import haltwise as hw
from haltwise.utils.storage import FORMAT_VERSIONS

STORED = Path(__file__).parent / "version-1"
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def test_every_version_of_every_kind_of_file_has_a_fixture():
    headers = [json.loads(file.read_text(encoding="utf-8")) for file in STORED.parent.rglob("*.json")]
    for file in STORED.parent.rglob("*.safetensors"):
        with safe_open(file, "np") as opened:
            headers.append(json.loads((opened.metadata() or {}).get("haltwise", "{}")))
    found = {(header.get("kind"), header.get("format_version")) for header in headers}
    assert {(kind, 1 + n) for kind, newest in FORMAT_VERSIONS.items() for n in range(newest)} <= found


def test_loading_a_model_does_not_import_pytorchs_slow_compiler():
    folders = [STORED / "run", STORED / "text-model", STORED.parent / "version-1-from-0.4.0/encoder"]
    code = "import sys, haltwise; [*map(haltwise.load, sys.argv[1:])]; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, *folders], text=True).strip() == "False"


def test_the_record_and_the_policies():
    test = hw.Trajectories.load(STORED / "run/test.safetensors")
    assert test.correct.mean(0).tolist() == EXPECTED["accuracy"]
    assert (len(test.readouts), test.hidden.shape, test.origin.split) == (11, (40, 3, 8), "test")
    policy = hw.Policy.load(STORED / "run/policy.json")
    assert policy.depths(test).tolist() == EXPECTED["depths"]
    assert policy.calibrated_for.model == test.origin.model
    assert policy.calibration["statement"].startswith("Uncertified")
    assert hw.Policy.load(STORED / "fitted-policy.json").depths(test).tolist() == EXPECTED["fitted_depths"]


def test_the_checkpoint_still_gives_its_record_and_accepts_its_policy(cli, copy):
    assert cli("record", "run/model", "--out", "again.safetensors", "--device", "cpu").code == 0
    again, stored = map(hw.Trajectories.load, ("again.safetensors", "run/test.safetensors"))
    assert np.array_equal(again.ids, stored.ids)
    np.testing.assert_allclose(again.logits, stored.logits, atol=1e-4)
    assert hw.Policy.load("run/policy.json").depths(again).tolist() == EXPECTED["depths"]


def test_the_training_state_resumes_to_the_finished_runs_weights(cli, copy):
    assert cli("train", "recipe.toml", "--out", "stopped", "--device", "cpu").code == 0
    resumed, finished = (load_file(f"{run}/model/model.safetensors") for run in ("stopped", "run"))
    for name in (
        name for name in finished if name != "layers.0.qkv.bias"
    ):  # keys' biases follow rounding alone
        torch.testing.assert_close(resumed[name], finished[name], atol=1e-3, rtol=0)


def test_a_study_takes_the_finished_run_as_it_is(cli, copy):
    stored = json.loads(Path("study/summary.json").read_text(encoding="utf-8"))
    shutil.move("run", Path("study", stored["runs"][0]["name"]))
    outcome = cli("study", "recipe.toml", "--out", "study", "--device", "cpu", "--json")
    assert "0 of 1 runs are left to do" in outcome.err
    assert outcome.json["runs"][0]["timing"] == stored["runs"][0]["timing"]


@pytest.mark.parametrize("folder", ["study", "evaluation"])
def test_a_summary_gives_its_report(cli, copy, folder):
    assert cli("report", folder).code == 0
    assert Path(folder, "figures", "lead.png").exists()


def test_times_by_readout_open_in_a_summary_and_in_a_run(cli, copy):
    later = STORED.with_name("version-1-from-0.2.0")
    shutil.copy(later / "summary.json", "study")
    assert cli("report", "study").code == 0
    assert '"gate","42.5%"' in Path("study/figures/time-by-readout.csv").read_text(encoding="utf-8-sig")
    shutil.copy(later / "timing.json", "run")
    stored = json.loads((later / "summary.json").read_text(encoding="utf-8"))["runs"][0]
    shutil.move("run", Path("study", stored["name"]))
    summary = cli("study", "recipe.toml", "--out", "study", "--device", "cpu", "--json").json
    assert summary["runs"][0]["timing"] == stored["timing"]


def test_the_text_model_and_its_evaluation(cli, copy):
    scores = hw.load("text-model", device="cpu").score("2 and 2 make", [" 4", " x"])
    np.testing.assert_allclose(scores, EXPECTED["score"], atol=1e-3)
    rows = cli("predict", "text-model", "questions.csv", "--policy", "evaluation/policy.json", "--json").json
    assert len(rows) == 16
    assert hw.Trajectories.load("evaluation/test.safetensors").origin.unit == "question"


@pytest.mark.parametrize(
    ("policy", "knows_its_dtype"),
    [
        (STORED / "evaluation/policy.json", False),
        (STORED.with_name("version-1-from-0.3.0") / "policy.json", True),
    ],
)
def test_a_policy_with_or_without_its_dtype(cli, copy, policy, knows_its_dtype):
    outcome = cli(
        "predict", "text-model", "questions.csv", "--policy", policy, "--dtype", "bfloat16", "--json"
    )
    assert len(outcome.json) == 16
    assert hw.Policy.load(policy).certificate.scope.dtype == ("float32" if knows_its_dtype else None)


def test_an_evaluation_that_was_stopped_goes_on_from_its_parts(cli, copy, quick, scored):
    shutil.copytree(STORED.with_name("version-1-from-0.3.0") / "stopped-evaluation", "resumed")
    for out in ("resumed", "whole"):
        assert (
            cli("evaluate", "text-model", "--task", "questions.csv", "--out", out, "--device", "cpu").code
            == 0
        )
    assert len(scored) == (16 - 4) + 16
    resumed, whole = (hw.Trajectories.load(f"{out}/validation.safetensors") for out in ("resumed", "whole"))
    np.testing.assert_allclose(resumed.logits, whole.logits, atol=1e-3)


def test_a_fine_tuned_encoder_and_its_policy():
    stored = STORED.with_name("version-1-from-0.4.0")
    model, expected = (
        hw.load(stored / "encoder", device="cpu"),
        json.loads((stored / "expected.json").read_bytes()),
    )
    out = model.predict(expected["texts"], policy=hw.Policy.load(stored / "policy.json"))
    assert (out.answers.tolist(), out.depths.tolist()) == (expected["answers"], expected["depths"])
    np.testing.assert_allclose(model.record(expected["texts"]).signal("top1"), expected["top1"], atol=1e-4)
    exported = hw.load(stored / "export").predict(expected["texts"])
    assert list(exported) == list(out)
    np.testing.assert_allclose(exported.confidence, out.confidence, atol=1e-4)


def test_a_llamas_lenses_and_a_certificate_for_generation(caplog):
    stored = STORED.with_name("version-1-from-0.4.0")
    expected = json.loads((stored / "expected-generation.json").read_bytes())
    model = hw.load(stored / "llama-with-lenses", device="cpu")
    np.testing.assert_allclose(model.score("the moon", [" rises", " sea"]), expected["score"], atol=1e-3)
    policy = hw.Policy.load(stored / "generation-policy.json")
    [made] = model.generate(["7 + 7 ="], policy=policy, max_new_tokens=4)
    assert (made.token_ids.tolist(), made.depths.tolist()) == (expected["token_ids"], expected["depths"])
    assert not caplog.text  # the certificate covers this call


FINETUNE = "finetune bert --task t.csv --max-drop 0.1 --set train.steps=40 --set train.lr=0.01"
FINETUNE += " --set analysis.fit_gates=false --device cpu --json --out"


@pytest.fixture
def fine_tuning(tmp_path, monkeypatch, no_pages):
    monkeypatch.chdir(
        shutil.copytree(STORED.with_name("version-1-from-0.4.0-fine-tuning"), tmp_path / "copy")
    )
    return json.loads(Path("finished/summary.json").read_bytes())["runs"][0]


def test_a_finished_fine_tuning_reports_resumes_and_exports(cli, fine_tuning):
    policy = Path("finished/policy.json").read_bytes()
    assert fine_tuning["policy"]["calibration"]["policy"] in cli("report", "finished").out
    (run,) = cli(*FINETUNE.split(), "finished").json["runs"]
    assert run["policy"]["test"].items() >= fine_tuning["policy"]["test"].items()
    assert run["timing"] == fine_tuning["timing"] and Path("finished/policy.json").read_bytes() == policy
    assert fine_tuning["policy"]["examples"][0]["input"] not in Path("finished/summary.json").read_text(
        "utf-8"
    )
    Path("t.csv").unlink()
    assert hw.export("finished", out="onnx").policy == run["policy"]["calibration"]["policy"]
    assert "int8" in hw.export("finished", out="int8", int8=True).statement


def test_a_stopped_fine_tuning_goes_on_with_its_split_to_the_same_model(cli, fine_tuning):
    assert cli(*FINETUNE.split(), "stopped").code == 0
    resumed, finished = (
        hw.Trajectories.load(f"{run}/validation.safetensors") for run in ("stopped", "finished")
    )
    assert np.array_equal(resumed.ids, finished.ids)
    assert (resumed.predictions == finished.predictions).mean() > 0.97


def test_the_rows_that_a_fine_tuning_keeps(tmp_path):
    run = STORED.with_name("version-1-from-0.5.0") / "fine-tuning"
    assert "int8" in hw.export(run, out=tmp_path, int8=True).statement
    with (STORED.with_name("version-1-from-0.4.0-fine-tuning") / "t.csv").open(encoding="utf-8") as file:
        record = hw.load(run, device="cpu").record([row["text"] for row in csv.DictReader(file)])
    assert hw.calibrate(record).calibration["rows_left_out"] == 300


def test_the_export_and_the_summary_of_a_speedup(tmp_path):
    folder = shutil.copytree(STORED.with_name("version-1-from-0.5.0") / "speedup", tmp_path / "speedup")
    texts = ["axe here here not here not", "pear not", "old a my dog here"]
    assert [each["label"] for each in hw.pipeline(folder)(texts)] == ["tool", "fruit", "pet"]
    assert hw.load(folder).record(texts).loops == 3
    assert hw.report(folder).shipping.arithmetic == "int8"


def test_a_run_whose_positions_stop_apart(tmp_path):
    folder = shutil.copytree(STORED.with_name("version-1-from-0.5.0") / "positions", tmp_path / "positions")
    policy = hw.Policy.load(folder / "position-policy.json")
    assert policy.per_position and policy.calibration["certified"]
    out = hw.load(folder / "model").predict(["+ 1 * 2 2"], policy=policy)
    assert out.answers.tolist() == [[3, 1, 5, 2, 2, 2]] and out.position_depths.tolist() == [[1] * 6]
    record = hw.Trajectories.load(folder / "test.safetensors")
    assert record.position_difficulty.max() == 2 and record.work[0].tolist() == [1, 2, 3]
    assert hw.report(folder).experiments[0].positions.baseline == "fixed prior, per position"
