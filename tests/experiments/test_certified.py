"""Wherever a certificate is shown, it is true of the model and the policy that are there."""

import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny, toy
from helpers.tiny_encoder import LEARN_FLAGS, WORDS, drawn, write_table
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import haltwise as hw

NEW = drawn(3200)[2500:]
TEXTS, LABELS = map(list, zip(*NEW, strict=True))
FINETUNE = ("finetune", "base", "--task", "train.csv", "--out", "run", "--max-drop", 0.03, *LEARN_FLAGS)

pytestmark = pytest.mark.usefixtures("in_copy", "quick")


def edit(file, change):
    content = json.loads(Path(file).read_bytes())
    change(content)
    Path(file).write_text(json.dumps(content), encoding="utf-8")


def change_a_value(file):
    with safe_open(file, "pt") as opened:
        header = opened.metadata()
    tensors = load_file(file)
    max(tensors.values(), key=torch.numel).view(-1)[1] += 1e-3
    save_file(tensors, "changed", header)
    Path("changed").replace(file)


def swap_two_words(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["cat"], vocabulary["saw"] = vocabulary["saw"], vocabulary["cat"]


def record(**loading):
    return hw.load("run", device="cpu", **loading).record(TEXTS, labels=LABELS)


def calibrate_in_bfloat16():
    policy = hw.calibrate(record(dtype="bfloat16"), max_drop=0.03)
    assert policy.calibration["certified"]
    policy.save("run/policy.json")


CHANGES = {
    "weights": lambda: change_a_value("run/model/model.safetensors"),
    "heads": lambda: change_a_value("run/model/exits.safetensors"),
    "tokenizer": lambda: edit("run/model/tokenizer.json", swap_two_words),
    "depth": lambda: edit("run/model/config.json", lambda config: config.update(num_hidden_layers=3)),
    "arithmetic": calibrate_in_bfloat16,
    "threshold": lambda: edit("run/policy.json", lambda policy: policy.update(threshold=0.5)),
}
ROUTES = {
    "finetune": FINETUNE,
    "report": ("report", "run"),
    "export": ("export", "run", "--out", "onnx"),
    "export --int8": ("export", "run", "--out", "onnx", "--int8"),
    "export --force": ("export", "run", "--out", "onnx", "--force"),
}


def shown(outcome):
    files = [path for path in Path("onnx").glob("*") if path.suffix in (".md", ".json", ".onnx")]
    return outcome.out + "".join(path.read_text(encoding="latin-1") for path in files)


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_shows_the_certificate_of_an_unchanged_run(cli, route):
    assert "Certified:" in shown(cli(*ROUTES[route]))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("change", CHANGES)
def test_no_route_shows_it_after_a_change(cli, change, route):
    CHANGES[change]()
    outcome = cli(*ROUTES[route])
    assert outcome.code == 2 or (outcome.code == 0 and "Uncertified" in shown(outcome))
    assert "Certified" not in shown(outcome)
    assert outcome.code == 0 or route != "export --force"


@pytest.mark.parametrize("change", ["weights", "heads", "tokenizer", "depth"])
def test_another_model_runs_a_policy_only_by_force(change):
    CHANGES[change]()
    model, policy, new = hw.load("run", device="cpu"), hw.Policy.load("run/policy.json"), record()
    for use in (
        lambda **force: model.predict(TEXTS[:2], policy=policy, **force),
        lambda **force: model.bench(TEXTS[:2], policy=policy, repeats=1, **force),
        lambda **force: hw.audit(policy, new, **force),
        lambda **force: policy.depths(new, **force),
    ):
        with pytest.raises(hw.InputError, match="calibrated for"):
            use()
        assert "Certified" not in str(use(force=True))


@pytest.mark.parametrize("change", ["weights", "tokenizer", "depth"])
def test_an_evaluation_does_not_show_it_after_a_change(cli, change):
    command = (
        "evaluate",
        "run",
        "--task",
        write_table(Path("new.csv"), NEW),
        "--out",
        "out",
        "--max-drop",
        0.03,
    )
    assert "Certified:" in cli(*command).out
    CHANGES[change]()
    refused = cli(*command)
    assert refused.code == 2 and "use another --out" in refused.err


@pytest.mark.parametrize(
    "change",
    [lambda module: setattr(module, "loops", 2), lambda module: module.mean.add_(1)],
    ids=["loops", "buffer"],
)
def test_a_users_module_is_known_by_its_loops_and_buffers(change):
    module, inputs = toy.Toy(), toy.inputs(400)
    module.register_buffer("mean", torch.zeros(6))
    policy = hw.calibrate(hw.Model(module).record(inputs), max_drop=0.1)
    change(module)
    with pytest.raises(hw.InputError, match="calibrated for"):
        hw.Model(module).predict(inputs, policy=policy)


def test_another_dtype_runs_and_says_that_it_is_not_certified(caplog):
    hw.load("run", device="cpu", dtype="bfloat16").predict(
        TEXTS[:2], policy=hw.Policy.load("run/policy.json")
    )
    assert "Uncertified" in caplog.text and "float32" in caplog.text


def test_a_run_in_bfloat16_is_certified_again_for_its_export(cli):
    Path("run").rename("first")
    command = "finetune", "first", "--task", write_table(Path("new.csv"), NEW), "--heads-only", "--out", "run"
    short = "--set=train.steps=2", "--set=analysis.fit_gates=false", "--max-drop", 0.05
    assert cli(*command, *short, "--dtype", "bfloat16").code == 0
    assert hw.Policy.load("run/policy.json").calibration["dtype"] == "bfloat16"
    assert hw.export("run", out="onnx").certified
    assert hw.Policy.load("onnx/policy.json").calibration["dtype"] == "float32"


def test_a_policy_from_other_rows_is_never_swapped_for_one_from_the_runs(cli):
    own = hw.calibrate(record(), max_drop=0.02, max_class_drop=0.1)
    assert hw.export("run", out="onnx", policy=own).policy == str(own)
    with pytest.raises(hw.InputError, match=r"not calibrated on the run's rows.*--task"):
        hw.export("run", out="int8", policy=own, int8=True)
    hw.export("run", out="int8", policy=own, int8=True, task=write_table(Path("new.csv"), NEW))
    found = hw.Policy.load("int8/policy.json").calibration
    assert (found["max_drop"], found["max_class_drop"], found["dtype"]) == (0.02, 0.1, "int8")
    assert found["rows"] < len(NEW)


def test_a_policy_against_another_model_keeps_its_reference():
    validation = hw.Trajectories.load("run/validation.safetensors")
    other, third = (
        hw.Trajectories.from_arrays(validation.logits, labels=validation.labels, ids=validation.ids)
        for _ in "ab"
    )
    other, third = (
        replace(each, origin=each.origin.model_copy(update={"model": name}))
        for each, name in ((other, "other"), (third, "third"))
    )
    policy = hw.calibrate(validation, against=other, max_drop=0.03)
    for against, cause in ((None, "--against"), (third, "the reference 'other'")):
        with pytest.raises(hw.InputError, match=cause):
            hw.export("run", out="int8", policy=policy, int8=True, against=against)
        with pytest.raises(hw.InputError, match=cause):
            hw.audit(policy, validation, against=against)
    assert hw.export("run", out="int8", policy=policy, int8=True, against=other).certified
    assert hw.Policy.load("int8/policy.json").calibration["reference_fingerprint"] == "other"


def test_a_policy_that_names_no_model_is_not_exported_as_certified():
    stored = record()
    foreign = hw.calibrate(hw.Trajectories.from_arrays(stored.logits, labels=stored.labels), max_drop=0.03)
    with pytest.raises(hw.InputError, match="names no model"):
        hw.export("run", out="onnx", policy=foreign)
    assert not hw.export("run", out="onnx", policy=foreign, force=True).certified


def test_a_policy_from_the_test_rows_is_not_reported_on_them(cli):
    hw.calibrate(hw.Trajectories.load("run/test.safetensors"), max_drop=0.1).save("run/policy.json")
    assert "calibrated on the test rows" in cli(*FINETUNE).err


def test_a_missing_policy_is_made_again_and_a_damaged_model_is_refused(cli):
    policy = hw.Policy.load("run/policy.json")
    Path("run/policy.json").unlink()
    assert cli("report", "run").code == 2
    assert cli(*FINETUNE).code == 0 and hw.Policy.load("run/policy.json") == policy
    os.truncate("run/model/model.safetensors", 1000)
    assert cli(*FINETUNE).code == cli("report", "run").code == 2


def test_a_copied_run_is_exported_without_its_table_or_its_base_model():
    shutil.rmtree("base")
    Path("train.csv").unlink()
    edit("run/run.json", lambda manifest: manifest["settings"]["task"].update(path="train.csv"))
    edit("run/run.json", lambda manifest: manifest["settings"]["model"].update(source="./base"))
    assert hw.export("run", out="onnx", int8=True).certified


@pytest.mark.parametrize("name", ["policy.json", "tokenizer.json", "model.onnx"])
def test_an_exports_files_are_tied_to_each_other(name):
    hw.export("run", out="onnx")
    CHANGES["tokenizer"]()
    hw.export("run", out="other", policy=hw.Policy.fixed(2))
    shutil.copy(Path("other", name), "onnx")
    with pytest.raises(hw.InputError, match="not exported with the other files"):
        hw.load("onnx")


def test_an_export_that_is_stopped_at_any_step_leaves_a_whole_one(monkeypatch):
    hw.export("run", out="first", policy=hw.Policy.fixed(1))
    rename, seen = os.replace, set()
    for allowed in range(20):
        left = iter(range(allowed))

        def limited(*paths, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            rename(*paths)

        out = shutil.copytree("first", f"stopped-{allowed}")
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            for name in ("rename", "replace"):
                patch.setattr(os, name, limited)
            hw.export("run", out=out, policy=hw.Policy.fixed(2))
            break
        seen |= {*hw.load(out).predict(TEXTS[:2]).depths.tolist()}
    assert seen == {1, 2} and allowed < 19


def test_texts_with_the_same_tokens_stay_in_one_split(cli):
    rng = np.random.default_rng(0)
    rows = [(f"{text} x{rng.integers(10**9)}", label) for text, label in NEW[:100] for _ in range(10)]
    assert "x1" not in WORDS
    write_table(Path("copies.csv"), rows)
    short = "--set=train.steps=2", "--set=analysis.fit_gates=false"
    summary = cli("finetune", "base", "--task", "copies.csv", "--out", "out", *short, "--json").json
    validation, test = (hw.Trajectories.load(f"out/{name}.safetensors") for name in ("validation", "test"))
    assert len(set(validation.groups)) == len(validation) / 10
    assert not {*validation.groups} & {*test.groups} and summary["runs"][0]["overlap"] == 0


def test_test_rows_that_trained_the_model_are_left_out(cli):
    write_table(Path("test.csv"), drawn(2500)[:300] + NEW[:100])
    short = "--set=train.steps=2", "--set=analysis.fit_gates=false", "--out", "out", "--json"
    (run,) = cli("finetune", "base", "--task", "train.csv", "--test", "test.csv", *short).json["runs"]
    assert 100 <= run["test_rows"] < 300
    seen = hw.load("out", device="cpu").record([text for text, _ in drawn(2500)])
    assert hw.calibrate(seen).calibration["rows_left_out"] == run["training_rows"]


@pytest.mark.parametrize(
    "command",
    [
        FINETUNE,
        ("evaluate", "run", "--task", "new.csv", "--out", "run/out"),
        ("export", "run", "--out", "run/out"),
        ("calibrate", "run/validation.safetensors", "--out", "run/policy.json"),
        ("report", "run/validation.safetensors", "run/test.safetensors", "--out", "run/out"),
    ],
    ids=lambda command: command[0],
)
def test_every_command_that_certifies_takes_a_limit_for_each_class(cli, command):
    write_table(Path("new.csv"), NEW)
    assert cli(*command, "--max-class-drop", 0.2).code == 0
    policy = hw.Policy.load(max(Path("run").rglob("policy.json"), key=lambda path: len(path.parts)))
    assert policy.calibration["max_class_drop"] == 0.2


def test_the_drop_that_a_warning_advises_needs_no_new_training(cli):
    command = "finetune", "base", "--task", "train.csv", "--out", "out", "--set=train.steps=2"
    command += ("--set=analysis.fit_gates=false", "--max-drop")
    advised = re.search(r"allow a drop of ([\d.]+) ", cli(*command, 0.001).err)[1]
    weights = Path("out/model/model.safetensors").stat().st_mtime_ns
    assert cli(*command, advised, "--json").json["runs"][0]["policy"]["calibration"]["certified"]
    assert Path("out/model/model.safetensors").stat().st_mtime_ns == weights


def test_a_table_that_changes_under_a_grid_is_not_trained_on(cli, monkeypatch):
    def with_an_edit(specs, *more):
        tiny.in_this_process(specs[:1], *more)
        write_table(Path("train.csv"), drawn(2500, seed=1))
        tiny.in_this_process(specs[1:], *more)

    monkeypatch.setattr("haltwise.experiments.workers.launch_locally", with_an_edit)
    short = "--set=train.steps=2", "--set=analysis.fit_gates=false", "--set=grid.seed=[0,1]"
    outcome = cli("finetune", "base", "--task", "train.csv", "--out", "grid", *short)
    assert outcome.code == 1 and "has changed since the command began" in outcome.err
    assert len(list(Path("grid").glob("*/model"))) == 1
