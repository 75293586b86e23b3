"""A study of the user's own model, from the manual's recipe."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import toy
from safetensors.torch import load_file, load_model

import haltwise as hw

MANUAL = (Path(__file__).parents[2] / "docs" / "your-model.md").read_text(encoding="utf-8")
CODE = """
import torch
from helpers.toy import Toy

torch.manual_seed(5)


def build():
    model = Toy()
    torch.nn.init.normal_(model.block.weight, std=0.1)
    return model
"""
BRIEF = {"train.steps": 40, "grid.seed": [0, 1], "analysis.fit_gates": False}


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_model.py").write_text(CODE, encoding="utf-8")
    Path("study.toml").write_text(re.search(r"```toml\n(.*?)```", MANUAL, re.S)[1], encoding="utf-8")
    np.savez("data.npz", inputs=(inputs := toy.inputs(600)), labels=inputs[:, :4].argmax(1))


def test_one_run_trains_records_and_keeps_only_weights(cli):
    arguments = ["train", "study.toml", "--out", "run", "--set", "train.steps=60", "--set", "model.loops=3"]
    assert cli(*arguments, "--json").json["validation"]["accuracy"][-1] > 0.7
    val, test = (hw.Trajectories.load(f"run/{split}.safetensors") for split in ("validation", "test"))
    assert (len(val), len(test), val.loops) == (90, 90, 3) and not set(val.ids) & set(test.ids)
    with pytest.raises(hw.InputError, match="load_model"):
        hw.load("run")
    load_model(module := toy.Toy(), "run/model/weights.safetensors")
    np.testing.assert_allclose(
        hw.Model(module).record(toy.inputs(600)[test.ids]).logits[:, :3], test.logits, atol=1e-5
    )
    Path("my_model.py").write_text(CODE + "# changed", encoding="utf-8")
    assert cli(*arguments).code == 2


def test_an_act_run_claims_no_prior_and_its_policy_fits_the_wrapped_model():
    overrides = BRIEF | {"grid.seed": [0], "grid.objective.kind": ["act"]}
    assert "prior" not in hw.study("study.toml", out="out", overrides=overrides).finding
    with pytest.raises(hw.InputError, match=r"losses\.ACT"):
        hw.load(run := "out/act-own-tau0.01-seed0")
    load_model(module := toy.Toy(), f"{run}/model/weights.safetensors")
    policy, test = hw.Policy.load(f"{run}/policy.json"), hw.Trajectories.load(f"{run}/test.safetensors")
    found = hw.Model(hw.losses.ACT(module)).predict(toy.inputs(600)[test.ids], policy=policy)
    assert found.depths.tolist() == policy.depths(test).tolist()


def test_a_stored_run_never_causes_an_import(cli):
    assert cli("train", "study.toml", "--out", "run", "--set", "train.steps=2").code == 0
    Path("trap.py").write_text("open('imported', 'w')", encoding="utf-8")
    manifest = json.loads(Path("run/run.json").read_bytes())
    manifest["settings"]["model"]["source"] = "trap.py:build"
    Path("run/run.json").write_text(json.dumps(manifest), encoding="utf-8")
    for command in (
        ["train", "quick", "--out", "run"],
        ["predict", "run", "data.npz"],
        ["export", "run", "--out", "x"],
    ):
        assert cli(*command).code == 2
    assert not Path("imported").exists()


def test_a_dry_run_estimates_and_bad_settings_are_refused(cli):
    runs = cli("study", "study.toml", "--dry-run", "--json").json["runs"]
    assert len(runs) == 12 and min(run["flops"] for run in runs) > 0
    assert {"own-uniform-beta0.1-seed0", "halt-own-uniform-seed0"} < {run["name"] for run in runs}
    assert "applies only to" in cli("study", "quick", "--set", "objective.gate=own").err
    for setting, message in {
        "model.width=3": "decided by your model",
        "objective.gate=mlp": "decided by your model",
        "model.source=x": "FILE.py:NAME",
    }.items():
        assert message in cli("study", "study.toml", "--set", setting).err


@pytest.mark.slow
def test_a_study_compares_objectives_over_seeds():
    summary = hw.study("study.toml", out="out", overrides=BRIEF | {"grid.objective.kind": ["fixed", "act"]})
    assert [run.error for run in summary.runs] == [None] * 4
    assert {run.diagnosis.examined.readout for run in summary.runs} == {"fixed", "act"}
    assert "my_model.py:build" in Path("out/report.html").read_text(encoding="utf-8")
    first, second = (load_file(f"out/fixed-uniform-seed{seed}/model/weights.safetensors") for seed in (0, 1))
    assert not torch.allclose(first["block.weight"], second["block.weight"], atol=0.05)
