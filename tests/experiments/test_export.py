"""`export`, on tiny encoders: the graph against PyTorch, and the folder as a user runs it."""

import json
import re
import statistics
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers.exported import assert_equal_to_pytorch, in_runtime, splitting, weights_of
from helpers.tiny_encoder import CONFIGS, drawn, write_encoder, write_table

import haltwise as hw
from haltwise.core.readouts import READOUTS
from haltwise.inference.engine import LivePolicy
from haltwise.inference.export import exportable, quantise
from haltwise.tasks.base import Dataset

pytestmark = pytest.mark.slow

ROWS, NEW = drawn(2700)[:2500], drawn(2700)[2500:]
TEXTS = [text for text, _ in NEW]


@pytest.fixture(scope="module")
def run(fine_tuned):
    return fine_tuned / "run"


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    return Path(hw.export(run, out=tmp_path_factory.mktemp("exported")).folder)


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_exports_with_texts_and_pairs(family, tmp_path):
    write_encoder(tmp_path / "model", family)
    texts = [*TEXTS[:20], *zip(TEXTS[20:30], TEXTS[30:40], strict=True), "the " * 200, "a [PAD] cat"]
    policy = splitting(hw.load(tmp_path / "model", device="cpu").record(texts), "margin")
    assert len(set(assert_equal_to_pytorch(tmp_path / "model", policy, tmp_path / "out", texts))) > 1


@hw.readout(stops="below")
def gini(logits):
    return 1 - logits.softmax(-1).square().sum(-1)


@hw.readout(stops="below")
def row_by_row(logits):
    return torch.tensor([statistics.median(row) for row in logits.tolist()])


@pytest.mark.parametrize("name", [*READOUTS, "fitted", "own"])
def test_every_readout_exports(run, name, tmp_path):
    record = hw.load(run, device="cpu").record(TEXTS, labels=[label for _, label in NEW], readouts=[gini])
    readout = hw.fit_gate(record, kind="mlp") if name == "fitted" else gini if name == "own" else name
    policy = hw.Policy(name, 2) if name == "patience" else splitting(record, readout)
    assert assert_equal_to_pytorch(run, policy, tmp_path).min() < 4


@pytest.mark.parametrize("family", ["albert", "bert"])
def test_a_model_that_act_trained_exports_with_its_mix(family, tmp_path):
    write_encoder(tmp_path / "start", family, "AutoModel", spread=0.1)
    settings = {"train.steps": 20, "train.lr": 0.01, "objective.kind": "act", "analysis.fit_gates": False}
    table, run = write_table(tmp_path / "train.csv", ROWS[:600]), tmp_path / "run"
    hw.finetune(tmp_path / "start", table, out=run, overrides=settings, device="cpu")
    record = hw.load(run, device="cpu").record(TEXTS)
    assert len(set(assert_equal_to_pytorch(run, splitting(record, "margin"), tmp_path / "margin"))) > 1
    for policy in (hw.Policy("act", 0.99), hw.Policy("top1", 0), hw.Policy.fixed(2)):
        assert_equal_to_pytorch(run, policy, tmp_path / policy.name)
    assert hw.export(run, out=tmp_path / "int8", int8=True).int8  # which checks it against its own record


def test_a_signal_of_several_loops_with_a_cap(run, tmp_path):
    policy = replace(splitting(hw.load(run, device="cpu").record(TEXTS), "kl"), max_depth=3)
    assert set(assert_equal_to_pytorch(run, policy, tmp_path)) == {2, 3}


@pytest.mark.parametrize(
    ("policy", "depth"),
    [
        (hw.Policy("top1", 0), 1),
        (hw.Policy("top1", np.inf), 4),
        (hw.Policy("top1", 1, max_depth=3), 3),
        (hw.Policy.fixed(2), 2),
    ],
)
def test_a_batch_in_which_every_row_stops_at_one_depth(run, policy, depth, tmp_path):
    assert set(assert_equal_to_pytorch(run, policy, tmp_path)) == {depth}
    assert hw.load(tmp_path).bench(TEXTS[:4], repeats=1).mean_depth == depth


def test_a_looped_layers_weights_are_stored_once_in_a_standard_graph(run, exported):
    model = onnx.load(exported / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [each.domain for each in model.opset_import] == [""]
    stored = sum(int(np.prod(each.dims)) for each in weights_of(model.graph))
    assert stored < sum(weight.numel() for weight in hw.load(run).module.parameters()) + 100


def test_the_readme_runs_without_pytorch_or_haltwise(run, exported, tmp_path):
    """In a new environment, which has links to onnxruntime, tokenizers and NumPy, and nothing else."""
    venv.create(tmp_path / "env", symlinks=True)
    for package in Path(np.__file__).parents[1].iterdir():
        if re.fullmatch(r"(numpy|onnxruntime|tokenizers)(\.libs)?", package.name):
            (next(tmp_path.glob("env/lib/*/site-packages")) / package.name).symlink_to(package)
    code = re.search(r"```python\n(.*?)```", (exported / "README.md").read_text(encoding="utf-8"), re.S)[1]
    each = (
        code.replace('["A first text", "Another"]', "texts").replace("print(", "found.append((").rstrip()
        + ")"
    )
    batches = [TEXTS, *([text] for text in TEXTS[:10])]
    program = (
        "import importlib.util\nassert not importlib.util.find_spec('torch')\n"
        f"found = []\nfor texts in {batches}: exec({each!r})\n"
        "print(json.dumps([[names, depth.tolist()] for names, depth in found]))"
    )
    done = subprocess.run(
        [tmp_path / "env/bin/python", "-I", "-c", program], cwd=exported, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    model, policy = hw.load(run, device="cpu"), hw.Policy.load(run / "policy.json")
    for texts, found in zip(batches, json.loads(done.stdout), strict=True):
        expected = model.predict(texts, policy=policy)
        assert found == [expected.answers.tolist(), expected.depths.tolist()]


def test_predict_and_bench_take_the_folder(run, exported, cli, tmp_path):
    table = write_table(tmp_path / "new.csv", NEW)
    expected = cli("predict", run, table, "--policy", run / "policy.json", "--json").json
    assert cli("predict", exported, table, "--json").json == expected
    assert cli("predict", exported, table, "--policy", exported / "policy.json", "--json").json == expected
    timing = cli("bench", exported, "--task", table, "--repeats", 1, "--json").json
    assert timing["mean_depth"] == pytest.approx(np.mean([row["depth"] for row in expected]))
    runner = hw.load(exported)._runner
    batches = runner.inputs.batches(Dataset(inputs=TEXTS))
    assert [
        set(runner.backend._run(runner.backend._variant(deepest=each), batches).depths)
        for each in (False, True)
    ] == [
        {1},
        {4},
    ]
    assert len(hw.load(exported).predict([])) == 0
    hw.Policy.fixed(2).save(tmp_path / "other.json")
    refusals = {
        "always runs the policy": ("predict", exported, table, "--policy", tmp_path / "other.json"),
        "--loops does not apply": ("predict", exported, table, "--loops", 2),
        "whose policy is settled": ("evaluate", exported, "--task", table, "--out", tmp_path / "e"),
        "give the policy": ("bench", run, "--task", table),
    }
    for message, arguments in refusals.items():
        assert (outcome := cli(*arguments)).code == 2 and message in outcome.err


def test_int8_is_certified_again_and_answers_alike_in_any_batch(run, tmp_path):
    made, old = hw.export(run, out=tmp_path, int8=True), hw.Policy.load(run / "policy.json")
    new, model = hw.Policy.load(tmp_path / "policy.json"), onnx.load(tmp_path / "model.onnx")
    assert made.certified and "below the float model's" in made.statement
    assert (
        new.calibration["max_drop"] == 0.03 and new.calibration["dtype"] == "int8" != old.calibration["dtype"]
    )
    assert {each.key: each.value for each in model.metadata_props}["certificate"] == made.statement
    assert sum(each.data_type == onnx.TensorProto.INT8 for each in weights_of(model.graph)) == 4
    together, alone = (
        in_runtime(tmp_path, TEXTS)[0],
        [in_runtime(tmp_path, [text])[0][0] for text in TEXTS[:20]],
    )
    assert np.median(np.abs(together[:20] - alone)) < 1e-5


def test_a_quantised_model_that_cannot_be_certified_says_so(run, tmp_path, monkeypatch, caplog):
    def ruined(*arguments, rounded=quantise._rounded):
        whole, scales = rounded(*arguments)
        return whole, -scales

    monkeypatch.setattr(quantise, "_rounded", ruined)
    made = hw.export(run, out=tmp_path, int8=True)
    assert not made.certified and "no certificate" in caplog.text
    for name in ("README.md", "policy.json"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert "Uncertified" in text and "Certified:" not in text


def test_a_graph_that_differs_from_the_model_is_not_written(run, tmp_path, monkeypatch):
    build = exportable.exit_graph
    monkeypatch.setattr(
        exportable, "exit_graph", lambda model, _, *more, int8: build(model, LivePolicy.fixed(3), *more)
    )
    with pytest.raises(hw.InputError, match="differs from the model"):
        hw.export(run, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_exported_is_refused(run, tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "version-1"
    refusals = {
        "only an encoder, a TRM": (stored / "run", {}),
        "a language model cannot": (stored / "text-model", {}),
        "has no policy.json": (run / "model", {}),
        "row_by_row cannot be exported": (run, {"policy": hw.Policy(row_by_row, 1)}),
        "no kept validation rows.*--task": (run / "model", {"policy": run / "policy.json", "int8": True}),
        "is not an export's": (run, {"out": run}),
    }
    for message, (source, options) in refusals.items():
        with pytest.raises(hw.InputError, match=message):
            hw.export(source, **{"out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_without_the_extra_it_says_how_to_install_it(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(hw.InputError, match=r'pip install "onnx>=.* "onnxruntime>='):
        hw.export(run, out=tmp_path)


def test_a_model_of_single_texts_refuses_pairs(exported):
    with pytest.raises(hw.InputError, match="trained on single texts"):
        hw.load(exported).predict([("a cat", "a saw")])


def test_int8_keeps_a_policy_that_promises_nothing(run, tmp_path):
    made = hw.export(run, out=tmp_path, policy=hw.Policy.fixed(2), int8=True)
    assert (made.policy, made.certified) == ("fixed depth 2", False)
    assert hw.load(tmp_path).predict(TEXTS[:2]).depths.tolist() == [2, 2]
