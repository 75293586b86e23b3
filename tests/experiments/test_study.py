import csv
import errno
import io
import json
import os
import shutil
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny

import haltwise as hw
from haltwise.cli import COMMANDS, main
from haltwise.experiments import workers
from haltwise.utils.storage import read_json

GRID = '[[grid]]\nobjective.kind = ["fixed", "gate"]\n'
RUNS = ["fixed-uniform-seed0", "linear-uniform-beta0.1-seed0"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A finished study, run by real worker processes."""
    folder = tmp_path_factory.mktemp("study")
    (folder / "tiny.toml").write_text(tiny.RECIPE + GRID, encoding="utf-8")
    assert main(["study", str(folder / "tiny.toml"), "--out", str(folder / "out"), "--device", "cpu"]) == 0
    return folder / "out"


@pytest.fixture
def again(study, tmp_path, cli, monkeypatch, no_pages):
    """Runs the study's command on a copy of its folder."""
    monkeypatch.setattr(workers, "launch_locally", tiny.in_this_process)
    shutil.copytree(study, tmp_path / "out")
    return lambda *more: cli(
        "study", study.parent / "tiny.toml", "--out", tmp_path / "out", "--device", "cpu", *more
    )


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}


def test_a_studys_folder_has_the_report_and_each_runs_files(study):
    assert {"report.html", "summary.json", "figures", *RUNS} <= {path.name for path in study.iterdir()}
    for run in RUNS:
        test = hw.Trajectories.load(study / run / "test.safetensors")
        assert (test.origin.split, test.origin.seed, len(test)) == ("test", 44, 200)
        assert len(hw.Policy.load(study / run / "policy.json").depths(test)) == 200
        assert ("gate" in test.readouts) == run.startswith("linear")


def test_finished_runs_are_skipped_and_a_larger_grid_adds_to_them(again, tmp_path):
    before = stamps(tmp_path)
    summary = again("--set", "grid.seed=[0,1]", "--json").json
    assert len(summary["runs"]) == 4
    assert before.items() < stamps(tmp_path).items()


def test_changed_training_is_refused_and_changed_analysis_is_redone(again, tmp_path):
    before = stamps(tmp_path)
    assert "model.width was 16 and is now 32" in again("--set", "model.width=32").err
    outcome = again("--set", "analysis.max_drop=0.2")
    assert (outcome.code, stamps(tmp_path)) == (0, before)
    assert "its policy and analysis are made again" in outcome.err
    assert hw.Policy.load(tmp_path / "out" / RUNS[0] / "policy.json").calibration["max_drop"] == 0.2


def test_results_outlive_their_model_and_are_still_not_reused(again, tmp_path):
    for run in RUNS:
        shutil.rmtree(tmp_path / "out" / run / "model")
    assert "model.width was 16 and is now 32" in again("--set", "model.width=32").err
    assert again().code == 0


def test_an_evaluations_folder_is_not_taken_over(cli, study, tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "stored/version-1/evaluation", tmp_path / "out")
    before = {path: path.read_bytes() for path in out.iterdir()}
    for command, cause in (("study", "(evaluation)"), ("train", "is not a run's")):
        refused = cli(command, study.parent / "tiny.toml", "--out", out)
        assert refused.code == 2 and cause in refused.err
    assert before == {path: path.read_bytes() for path in before}
    (out / "summary.json").unlink()  # as when it was interrupted
    assert "is not a report's" in cli("study", study.parent / "tiny.toml", "--out", out).err


def test_an_out_replaces_only_a_file_of_its_own_kind(cli, study, tmp_path):
    run = shutil.copytree(study / RUNS[0], tmp_path / "run")
    calibrate, record = ("calibrate", run / "validation.safetensors", "--out"), ("record", run, "--out")
    for *command, name in (
        (*calibrate, "test.safetensors"),
        (*calibrate, "run.json"),
        (*record, "model/model.safetensors"),
    ):
        refused = cli(*command, run / name)
        assert refused.code == 2 and "would be replaced" in refused.err
        assert (run / name).read_bytes() == (study / RUNS[0] / name).read_bytes()
    (run / "empty").touch()
    assert cli(*calibrate, run / "policy.json").code == cli(*calibrate, run / "empty").code == 0
    assert cli(*record, run / "test.safetensors").code == 0


def test_each_featured_readout_is_timed_at_its_operating_point(study):
    summary = read_json(study / "summary.json", "summary")
    timed = [{"fixed", "entropy", "top1", "margin", "kl", "hidden_l2"}, {"gate"}]
    for variant, names in zip(summary["experiments"][0]["variants"], timed, strict=True):
        assert {name for name, found in variant["readouts"].items() if found["timing"]} == names
        for found in map(variant["readouts"].get, names):
            assert found["timing"]["mean_depth"] == found["operating_point"]["depth"]
            assert found["timing"]["full_seconds"] == variant["timing"]["full_seconds"]
    with (study / "figures" / "time-by-readout.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    gate = summary["runs"][1]["timing"]["readouts"]["gate"]
    assert len(rows) == 7 and rows[-1]["Speed-up"] == f"{gate['speedup']:.2f}"


def test_a_failed_run_spoils_no_other(again, tmp_path):
    outcome = again("--set", "objective.kind=fixed", "--set", "grid.train.lr=[1e30,0.02]", "--json")
    assert outcome.code == 1
    assert "failed: the loss turned NaN" in outcome.err
    assert [run["status"] for run in json.loads(outcome.out)["runs"]] == ["failed", "finished"]


def cut(file):
    file.write_bytes(file.read_bytes()[:100])


def hollow(file):
    stored = json.loads(file.read_text(encoding="utf-8"))
    file.write_text(json.dumps({key: stored[key] for key in ("kind", "format_version")}), encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *product(["analysis.json", "timing.json", "policy.json"], [cut, hollow]),
        ("diagnosis.json", cut),
        ("test.safetensors", cut),
    ],
)
def test_a_damaged_result_is_named_and_its_fix_works(again, study, tmp_path, name, damage):
    folder = tmp_path / "out" / RUNS[0]
    damage(folder / name)
    refused = again()
    assert refused.code == 2 and f"{folder / name}: " in refused.err and "delete that file" in refused.err
    (folder / name).unlink()
    if "and analysis.json" in refused.err:
        (folder / "analysis.json").unlink()
    assert again().code == 0 and (folder / name).exists()
    assert hw.Policy.load(folder / "policy.json") == hw.Policy.load(study / RUNS[0] / "policy.json")


@pytest.mark.parametrize(
    ("name", "content"),
    [("log.jsonl", b"{}\n"), ("log.jsonl", b'{"st\n\xff\n'), ("state.safetensors", b""), ("run.json", b"{")],
)
def test_damage_in_an_unfinished_run_is_named(again, tmp_path, name, content):
    folder = tmp_path / "out" / RUNS[0]
    (folder / "analysis.json").unlink()
    (folder / name).write_bytes(content)
    refused = again()
    assert refused.code == 2 and f"{folder / name}: " in refused.err and "delete" in refused.err
    if name != "run.json":
        (folder / name).unlink()
        assert again().code == 0


def test_a_full_disk_names_what_it_could_not_write(again, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def with_a_full_disk(specs, *_):
        monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(SystemExit, match=r"test\.safetensors.*No space left"):
            workers.worker_main(specs[0] | {"threads": torch.get_num_threads()})
        raise KeyboardInterrupt

    for name in ("test.safetensors", "analysis.json"):
        (tmp_path / "out" / RUNS[0] / name).unlink()
    monkeypatch.setattr(workers, "launch_locally", with_a_full_disk)
    assert again().code == 130


def test_predict_marks_its_answers_where_there_are_targets(cli, study, tmp_path):
    (tmp_path / "a.csv").write_text("input,target\n+ 1 1,0\n+ 1 1,1.0\n+ 1 1,2\n", encoding="utf-8")
    rows = cli("predict", study / RUNS[0], tmp_path / "a.csv", "--json").json
    assert [row["correct"] for row in rows] == [str(rows[0]["answer"]) == target for target in "012"]
    assert "33.3% are right" in cli("predict", study / RUNS[0], tmp_path / "a.csv").err


def test_a_policy_from_arrays_is_used_with_a_warning(cli, study, tmp_path):
    (tmp_path / "a.txt").write_text("+\t1 1", encoding="utf-8")
    arrays = hw.Trajectories.from_arrays(np.random.default_rng(0).normal(size=(20, 3, 3)))
    hw.calibrate(arrays).save(tmp_path / "policy.json")
    command = "predict", study / RUNS[0], tmp_path / "a.txt", "--policy"
    outcome = cli(*command, tmp_path / "policy.json")
    assert "names no model" in outcome.err and "+\\t1 1\t" in outcome.out
    assert "names no model" not in cli(*command, study / RUNS[0] / "policy.json").err


def test_a_folder_for_a_file_and_a_file_for_a_folder_are_refused(cli, study):
    run, record = study / RUNS[0], study / RUNS[0] / "test.safetensors"
    for cause, *command in (
        ("is a folder; give the record's", "calibrate", run),
        (f"such as {run / 'policy.json'}", "audit", record, "--policy", run),
        ("is not a file", "calibrate", record, "--out", run),
        ("is not a folder", "train", study.parent / "tiny.toml", "--out", record),
    ):
        refused = cli(*command)
        assert refused.code == 2 and cause in refused.err


def test_record_gives_the_studys_own_record_again(cli, study, tmp_path):
    assert (
        cli("record", study / RUNS[1] / "model", "--task", "mano", "--out", tmp_path / "a.safetensors").code
        == 0
    )
    ours, studys = (
        hw.Trajectories.load(path)
        for path in (tmp_path / "a.safetensors", study / RUNS[1] / "test.safetensors")
    )
    np.testing.assert_allclose(ours.logits, studys.logits, atol=1e-4)
    assert ours.origin == studys.origin


def test_predict_reads_a_file_as_saved_or_standard_input(cli, study, tmp_path, monkeypatch):
    texts, policy = ["+ 1 2", "* - 0 1 2"], hw.Policy.fixed(2)
    policy.save(tmp_path / "policy.json")
    want = [
        {"input": text, "answer": answer, "depth": depth}
        for text, (answer, depth) in zip(
            texts, hw.load(study / RUNS[0]).predict(texts, policy=policy), strict=True
        )
    ]
    want.insert(1, {"input": "", "answer": None, "depth": None})
    command = ("predict", study / RUNS[0], "--policy", tmp_path / "policy.json", "--json")
    saved = b"\xef\xbb\xbf+ 1 2\r\n\r\n  * - 0 1 2 \r\n"
    (tmp_path / "a.txt").write_bytes(saved)
    assert cli(*command, tmp_path / "a.txt", "--out", tmp_path / "a.csv").json == want
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["input"] == "'+ 1 2"  # no formula to a spreadsheet
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved), encoding="cp1252"))
    assert cli(*command).json == want
    again = cli(*command, tmp_path / "a.csv").json
    assert [row["answer"] for row in again] == [row["answer"] for row in want]


def test_a_malformed_expression_is_one_message_with_its_line(cli, study, tmp_path):
    (tmp_path / "a.txt").write_text("+ 1 2\n+ 2 1\n+ 1 \x1b\n", encoding="utf-8")
    outcome = cli("predict", study / RUNS[0], tmp_path / "a.txt")
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert "a.txt: line 3: '\\x1b' is not among" in outcome.err


def test_bench_times_the_test_split_under_the_policy(cli, study, tmp_path):
    hw.Policy.fixed(1).save(tmp_path / "policy.json")
    timing = cli(
        "bench", study / RUNS[0], "--policy", tmp_path / "policy.json", "--repeats", 1, "--json"
    ).json
    assert (timing["rows"], timing["mean_depth"], timing["loops"]) == (200, 1, 3)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-8], "truncated"),
        ("model.safetensors", lambda data: data[:-4] + b"\0\0\0\1", "not the weights"),
        (
            "haltwise.json",
            lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'),
            "upgrade haltwise",
        ),
        ("haltwise.json", lambda data: data.replace(b'"width": 16', b'"width": 32'), "does not fit"),
    ],
)
def test_a_damaged_checkpoint_is_named(cli, study, tmp_path, file, damage, cause):
    path = shutil.copytree(study / RUNS[0] / "model", tmp_path / "model") / file
    path.write_bytes(damage(path.read_bytes()))
    outcome = cli("record", tmp_path / "model", "--out", tmp_path / "a.safetensors")
    assert outcome.code == 2
    assert file in outcome.err
    assert cause in outcome.err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    outcome = cli(command, "--help")
    assert outcome.code == 0
    assert f"haltwise {command}" in outcome.out
    assert command in cli("--help").out


def test_a_missing_extra_gives_the_command_that_installs_it(again, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "submitit", None)
    assert 'pip install "submitit>=1.5"' in again("--set", "seed=1", "--slurm").err
    assert not list(tmp_path.glob("out/*seed1"))


@pytest.mark.slow
def test_a_grid_runs_through_submitit(again, tmp_path, monkeypatch):
    """On submitit's local executor, which runs the same jobs as its Slurm one."""
    submitit = pytest.importorskip("submitit")

    class Local(submitit.LocalExecutor):
        def update_parameters(self, **parameters):
            assert parameters["partition"] == "short"
            super().update_parameters(timeout_min=10)

    monkeypatch.setattr(submitit, "SlurmExecutor", Local)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    summary = again("--set", "seed=1", "--slurm", "--sbatch", "partition=short", "--json").json
    assert [(run["status"], run["timing"]["rows"]) for run in summary["runs"]] == [("finished", 200)] * 2


def test_a_studys_folder_is_no_model(cli, study):
    assert f"give one of its runs, such as {study / RUNS[0]}" in cli("predict", study).err
