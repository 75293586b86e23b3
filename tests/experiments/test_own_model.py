"""A user's own model in every command, and in `evaluate` and `report`."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import adapter, planted, tiny, toy
from helpers.page import text_of

import haltwise as hw
from haltwise.experiments import workers

MODEL = "mine.py:load"
TEXTS = list(dict.fromkeys(adapter.texts(3000)))[:900]
LABELS = adapter.plain(TEXTS)
EVALUATE = ("evaluate", MODEL, "--task", "data.csv", "--out", "out", "--max-drop", "0.1")


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copy(adapter.__file__, "mine.py")
    with Path("data.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(TEXTS, LABELS, strict=True)])
    yield
    sys.modules.pop("mine", None)


def test_from_a_table_to_a_certified_policy_a_time_and_a_page(cli):
    summary = cli(*EVALUATE, "--baseline", "mine.py:plain", "--embed-texts", "--json").json
    assert (summary["accuracy"], summary["validation_rows"], summary["test_rows"]) == (1, 450, 450)
    assert summary["policy"]["calibration"]["certified"] and summary["policy"]["test"]["depth"] < 3.5
    assert summary["timing"]["baseline_name"] == "plain" and summary["timing"]["baseline"]["seconds"] > 0

    test, policy = hw.Trajectories.load("out/test.safetensors"), hw.Policy.load("out/policy.json")
    wrong = np.flatnonzero(~test.correct[np.arange(len(test)), policy.depths(test) - 1])
    listed = summary["policy"]["examples"]
    assert summary["policy"]["test"]["mistakes"] == len(wrong) > len(listed) == 20
    assert {row["row"] for row in listed} < set(wrong)
    for row in listed:
        assert row["label"] == LABELS[TEXTS.index(row["input"])] != row["answer"] and row["input"] in text_of(
            "out"
        )
    assert not any(word in text_of("out").lower() for word in ("paper", "claim", "arxiv"))

    rows = cli("predict", MODEL, "data.csv", "--policy", "out/policy.json", "--json").json
    assert [rows[at]["depth"] for at in test.ids] == policy.depths(test).tolist()
    assert [row["correct"] for row in rows] == [
        row["answer"] == name for row, name in zip(rows, LABELS, strict=True)
    ]
    timing = cli(
        "bench", MODEL, "--task", "data.csv", "--policy", "out/policy.json", "--baseline", "mine:plain"
    )
    assert timing.code == 0 and "aseline" in timing.out


def test_a_module_and_a_file_and_an_object_give_the_same_records(cli, quick):
    np.savez("data.npz", inputs=TEXTS, labels=LABELS)
    hw.evaluate(adapter.Letters(), "data.csv", out="object", max_drop=0.1)
    hw.evaluate("mine:load", "data.npz", out="module", max_drop=0.1)
    assert cli("record", MODEL, "--task", "data.csv", "--split", "test", "--out", "r.safetensors").code == 0
    first, *others = map(
        hw.Trajectories.load, ("r.safetensors", "object/test.safetensors", "module/test.safetensors")
    )
    for other in others:
        assert np.array_equal(first.logits, other.logits) and np.array_equal(first.labels, other.labels)


def test_an_npz_gives_its_mask_difficulty_and_groups(quick):
    inputs, mask = toy.inputs(60, positions=3), np.tile([True, True, False], (60, 1))
    arrays = {"mask": mask, "difficulty": np.arange(60), "groups": np.arange(60) // 6}
    np.savez("grids.npz", inputs=inputs.double().numpy(), labels=np.zeros((60, 3), int), **arrays)
    hw.evaluate(toy.Toy(), "grids.npz", out="out")
    val, test = (hw.Trajectories.load(f"out/{split}.safetensors") for split in ("validation", "test"))
    assert len(val) == len(test) == 30 and not set(val.difficulty // 6) & set(test.difficulty // 6)
    assert np.array_equal(test.mask, (inputs.any(-1).numpy() & mask)[test.ids])


def test_more_loops_under_a_mean_depth_budget(cli, quick):
    summary = cli(*EVALUATE, "--loops", "6", "--mean-depth", "2", "--json").json
    assert summary["loops"] == 6 and not summary["policy"]["calibration"]["certified"]
    policy = hw.Policy.load("out/policy.json")
    assert 1.5 < policy.depths(hw.Trajectories.load("out/validation.safetensors")).mean() <= 2
    assert hw.load(MODEL, like=policy).loops == 6


def test_an_interrupted_record_goes_on_where_it_stopped(cli, scored):
    record = ("record", MODEL, "--task", "data.csv", "--batch-size", "100", "--out")
    scored.most = 300
    assert cli(*record, "r.safetensors").code == 130 and not Path("r.safetensors").exists()
    scored.most = 10_000
    assert cli(*record, "r.safetensors").code == 0
    assert sorted(scored) == list(range(900)) and not Path("r.parts").exists()
    whole = hw.Model(adapter.Letters()).record(TEXTS)
    assert np.array_equal(hw.Trajectories.load("r.safetensors").logits, whole.logits)


def test_workers_share_a_recording(cli, quick, scored, monkeypatch):
    shards = []

    def one_by_one(specs, *more):
        for spec in specs:
            tiny.in_this_process([spec], *more)
            shards.append(len(scored))

    monkeypatch.setattr(workers, "launch_locally", one_by_one)
    assert cli(*EVALUATE, "--workers", "2", "--batch-size", "75", "--json").json["accuracy"] == 1
    assert shards == [450, 900] and sorted(scored) == list(range(900))


@pytest.mark.slow
def test_real_workers_import_the_users_file(cli, quick, scored):
    assert cli(*EVALUATE, "--workers", "2", "--json").json["accuracy"] == 1
    assert not scored


def test_changed_code_is_not_mixed_with_old_records(cli, quick):
    assert cli(*EVALUATE).code == 0
    del sys.modules["mine"]
    code = Path("mine.py").read_text(encoding="utf-8")
    Path("mine.py").write_text(
        code.replace("self.scale * state[1]", "-self.scale * state[1]"), encoding="utf-8"
    )
    outcome = cli(*EVALUATE)
    assert outcome.code == 2 and "its code has changed" in outcome.err


def test_a_stored_policy_imports_nothing(cli, quick, ouro, folders, questions):
    assert cli(*EVALUATE).code == 0
    del sys.modules["mine"]
    assert cli("predict", folders["ouro"], questions, "--policy", "out/policy.json").code == 2
    assert (
        cli("report", "out").code
        == cli("audit", "out/test.safetensors", "--policy", "out/policy.json").code
        == 0
    )
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        ("mine.py", (), "as in mine.py:load"),
        ("mine.py:lode", (), "load"),
        ("other.py:load", (), "other.py: no such file"),
        ("mine.py:NAMES", (), "a function of no arguments"),
        (MODEL, ("--text-column", "txet"), "text"),
        (MODEL, ("--shots", "3"), "--shots does not apply"),
        (MODEL, ("--exits", "2"), "--exits does not apply"),
        (MODEL, ("--mean-depth", "9"), "from 1 to the full depth, 4"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(cli, model, more, message):
    outcome = cli("evaluate", model, "--task", "data.csv", "--out", "out", *more)
    assert outcome.code == 2 and message in outcome.err and not Path("out").exists()


def test_a_page_for_any_records_with_models_side_by_side():
    records = {"<b>good</b>": planted.split(0, 800), "capped": planted.split(0, 800, ceiling=0.7)}
    summary = hw.report(records, out="page")
    assert [run.accuracy for run in summary.runs] == [
        test.correct[:, -1].mean() for _, test in records.values()
    ]
    assert summary.to_pandas()["accuracy"].tolist() == [run.accuracy for run in summary.runs]
    assert hw.Policy.load("page/capped/policy.json") == hw.calibrate(records["capped"][0])
    assert "&lt;b&gt;good" in text_of("page") and "<b>good" not in text_of("page")
    assert not any(word in text_of("page").lower() for word in ("paper", "claim", "arxiv"))
    stored = Path("page/summary.json").read_text(encoding="utf-8")
    assert hw.report("page").to_json() == summary.to_json() and json.loads(stored)["type"] == "records"


def test_the_report_command_takes_npz_files(cli, no_pages):
    for seed, name in enumerate(("val", "test")):
        np.savez(f"{name}.npz", **planted.planted_arrays(seed, 800))
    assert cli("report", "val.npz", "test.npz", "--out", "page").code == 0
    assert hw.Policy.load("page/model/policy.json") == hw.calibrate(hw.Trajectories.load("val.npz"))
    assert "--out" in cli("report", "val.npz", "test.npz").err


def test_sotaku_solves_real_puzzles_and_its_exits_keep_the_answers(test_data, monkeypatch):
    monkeypatch.setenv("SOTAKU_WEIGHTS", str(test_data / "checkpoints/sotaku/model.safetensors"))
    with (test_data / "data/sudoku/puzzles.csv").open(encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: float(row["rating"]))[:4]
    model, puzzles = (
        hw.load(f"{Path(__file__).parents[2]}/examples/sotaku.py:load"),
        [row["puzzle"] for row in rows],
    )
    assert "passed every check" in hw.check_adapter(model, puzzles)
    record = model.record(puzzles, labels=[row["solution"] for row in rows])
    assert record.correct[:, -1].sum() >= 3 and not record.correct[:, 0].any()
    early = model.predict(puzzles, policy=hw.Policy("top1", 0.9))
    with torch.inference_mode():
        plain = sys.modules["sotaku"].plain_loop(puzzles).numpy()
    assert early.depths.min() < 16 and np.array_equal(
        early.answers.astype(int)[early.mask], plain[early.mask]
    )


@pytest.mark.slow
def test_an_evaluation_runs_through_submitit(cli, no_pages, scored, monkeypatch):
    """On submitit's local executor, which runs the same jobs as its Slurm one."""
    submitit = pytest.importorskip("submitit")

    class Local(submitit.LocalExecutor):
        def update_parameters(self, **parameters):
            super().update_parameters(timeout_min=10)

    monkeypatch.setattr(submitit, "SlurmExecutor", Local)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    summary = cli(*EVALUATE, "--slurm", "--workers", "2", "--json").json
    assert (summary["accuracy"], summary["timing"]["rows"]) == (1, 256) and not scored
