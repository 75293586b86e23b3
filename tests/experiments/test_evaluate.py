import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock
from helpers.made_up import write_arc, write_questions
from helpers.tiny_lm import altered

import haltwise as hw
from haltwise.experiments.findings import policy_finding
from haltwise.experiments.summarise import read_summary
from haltwise.inference import recording
from haltwise.inference.model import runner_of
from haltwise.tasks.base import Dataset
from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.options import QuestionOptions


def assert_same(record, expected):
    assert record.origin == expected.origin
    assert record._columns.keys() == expected._columns.keys()
    for name, column in expected._columns.items():
        np.testing.assert_allclose(record._columns[name], column, atol=2e-4, rtol=1e-4, err_msg=name)


def resumed(model, questions, file, **options):
    runner = runner_of(model)
    (
        made := runner.recording(runner.inputs.from_program(Dataset(inputs=questions), None, None), **options)
    ).resume(file)
    return made


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}


def test_the_summary_holds_what_the_records_say_and_the_page_is_made_from_it(cli, folders, tmp_path):
    questions, out = write_questions(tmp_path / "<b>.csv", 80), tmp_path / "out"
    command = "evaluate", folders["ouro"], "--task", questions, "--out", out, "--max-drop", 0.4
    summary = cli(*command, "--json").json
    validation, test = (hw.Trajectories.load(out / f"{name}.safetensors") for name in ("validation", "test"))
    comparison = hw.compare(validation, test, max_drop=0.4)
    for role, name in {"gate": "gate", "best": comparison.best_readout}.items():
        frontier, row = comparison.frontiers[name], summary["table"][role]
        point = frontier.operating_point.test
        assert (row["readout"], row["accuracy"], row["depth"]) == (name, point.accuracy, point.depth)
        assert row["against_full_depth"] == frontier.against_full_depth.to_json()
    model, formatted = hw.load(folders["ouro"]), load_task(questions).test
    for metric, normalisation in {"acc": "none", "acc_norm": "characters"}.items():
        answers = model.predict(formatted, normalisation=normalisation).answers
        assert summary[metric] == (answers == test.labels).mean()
    assert summary["accuracy"] == summary["acc_norm"] != summary["acc"]
    policy = hw.Policy.load(out / "policy.json")
    assert policy == hw.calibrate(validation, max_drop=0.4) != hw.Policy.fixed(4)
    assert (summary["timing"]["policy"], summary["timing"]["certified"]) == (str(policy), True)
    for greatest, slower in ((0.9, True), (1.1, False)):
        (run,) = read_summary(out).runs
        found = policy_finding("", "", run, replace(run.timing, speedup_range=(0.8, greatest)))
        assert ("slower than full depth" in found.text) == slower
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;.csv" in page and "<b>.csv" not in page
    (out / "report.html").unlink()
    assert cli("report", out).code == 0
    assert (out / "report.html").exists() and (out / "figures" / "lead.svg").exists()


def test_without_labels_agreement_takes_the_place_of_accuracy(cli, folders, tmp_path, quick):
    questions, out = write_questions(tmp_path / "new.csv", labelled=False), tmp_path / "out"
    done = cli("evaluate", folders["huginn"], "--task", questions, "--out", out, "--state-seed", 1)
    summary = json.loads((out / "summary.json").read_text(encoding="utf-8"))
    test = hw.Trajectories.load(out / "test.safetensors")
    assert not test.labelled and summary["accuracy"] is summary["acc"] is summary["table"]["gate"] is None
    assert summary["evidence"]["forced_exits"]["accuracy"] == test.agrees.mean(0).tolist()
    assert not hw.Policy.load(out / "policy.json").calibration["labelled"]
    assert "Without labels" in done.out and "399" in done.out


@pytest.mark.parametrize("stop", [KeyboardInterrupt, OSError])
def test_an_interrupted_evaluation_repeats_no_question(
    cli, folders, questions, tmp_path, quick, scored, stop
):
    out = tmp_path / "out"
    command = "evaluate", folders["ouro"], "--task", questions, "--shots", 2, "--out", out
    scored.stop = stop
    for scored.most, batch_size in ((6, 3), (25, 4)):  # in validation, and then in test
        assert cli(*command, "--batch-size", batch_size).code in (1, 130)
        assert scored.most <= len(scored) < 38 and not (out / "test.safetensors").exists()
    scored.most = float("inf")
    assert f"{38 - len(scored)} of 38 questions" in cli(*command).err
    assert cli(*command).code == 0
    assert len(scored) == len(set(scored)) == 38
    expected = hw.load(folders["ouro"]).record(load_task(questions, QuestionOptions(shots=2)).test)
    assert_same(hw.Trajectories.load(out / "test.safetensors"), expected)
    assert not list(out.glob("*.parts"))


def test_parts_are_on_the_disk_before_a_kill_and_the_cap_on_hidden_states_is_for_all(
    folders, questions, tmp_path, monkeypatch
):
    monkeypatch.setattr(recording, "SECONDS_BETWEEN_SAVES", -1)
    model, formatted, cap = hw.load(folders["ouro"]), load_task(questions).test, 7 * 4 * 32 * 4
    left, file, record_batch = [], tmp_path / "test.safetensors", recording.Recording._record

    def looking(self, items, inputs):
        left.append(int((~resumed(model, formatted, file).done).sum()))
        return record_batch(self, items, inputs)

    monkeypatch.setattr(recording.Recording, "_record", looking)
    record = resumed(model, formatted, file, batch_size=4, hidden_bytes=cap).finish(file)
    monkeypatch.undo()
    assert left == [20, 16, 12, 8, 4] and len(record.hidden_rows) == 7
    assert_same(record, model.record(formatted, hidden_bytes=cap))


def test_saving_in_parts_computes_no_more_tokens_than_one_call(folders, questions, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "SECONDS_BETWEEN_SAVES", -1)
    model, formatted = hw.load(folders["ouro"]), load_task(questions, QuestionOptions(shots=2)).test
    monkeypatch.setattr("haltwise.inference.scoring.scorer.CPU_BATCH_TOKENS", 100)
    sizes, embed = [], model._network.embed
    monkeypatch.setattr(
        model._network, "embed", lambda ids, tree: sizes.append(len(tree)) or embed(ids, tree)
    )
    model.record(formatted)
    at_once, sizes[:] = list(sizes), []
    resumed(model, formatted, tmp_path / "test.safetensors").finish(tmp_path / "test.safetensors")
    assert sizes == at_once


def test_results_of_anything_else_are_neither_reused_nor_replaced(
    cli, folders, questions, tmp_path, quick, scored
):
    out, ouro = tmp_path / "out", folders["ouro"]
    scored.most = 4
    cli("evaluate", ouro, "--task", questions, "--out", out, "--batch-size", 4)
    scored.most, before = float("inf"), files(out)
    edited = tmp_path / "edited.csv"
    edited.write_text(questions.read_text(encoding="utf-8").replace("0.37", "0.38"), encoding="utf-8")
    tuned = altered(ouro, tmp_path / "tuned", weights=lambda tensors: tensors["lm_head.weight"].mul_(2))
    for cause, model, task, *flags in (
        ("other questions", ouro, edited),
        ("other questions", ouro, questions, "--limit", 5),
        ("other prompts", ouro, questions, "--template", "{question}"),
        ("--normalisation", ouro, questions, "--normalisation", "none"),
        ("--dtype", ouro, questions, "--dtype", "float16"),
        ("another model", tuned, questions),
        ("another model", ouro, questions, "--loops", 3),
    ):
        refused = cli("evaluate", model, "--task", task, "--out", out, *flags)
        assert refused.code == 2 and cause in refused.err and files(out) == before
    moved = shutil.copytree(ouro, tmp_path / "moved")
    assert cli("evaluate", moved, "--task", questions, "--out", out).code == 0
    assert "made again" in cli("evaluate", ouro, "--task", questions, "--out", out, "--max-drop", 0.4).err
    assert len(scored) == 40


@pytest.mark.usefixtures("quick")
def test_too_few_questions_are_said_before_the_recording(cli, folders, questions, tmp_path):
    command = "evaluate", folders["ouro"], "--task", questions, "--out", tmp_path / "out"
    warnings = cli(*command).err
    assert warnings.index("needs 399 validation questions, and there are 20") < warnings.index("to record")
    assert hw.Policy.load(tmp_path / "out" / "policy.json").calibration["examples_needed"] == 399
    assert "allow a drop of 0.19 or more" in warnings
    assert "can be certified" in cli(*command, "--max-drop", 0.18, "--dry-run").err
    assert "can be certified" not in cli(*command, "--max-drop", 0.19).err


def test_uneven_exits_get_a_warning(cli, folders, questions):
    command = "evaluate", folders["llama"], "--task", questions, "--limit", 1, "--dry-run", "--exits"
    assert "the first already takes 75% of the layers" in cli(*command, 3).err
    assert "unevenly" not in cli(*command, 2).err


@pytest.mark.usefixtures("quick")
def test_a_damaged_file_is_named_and_its_fix_works(cli, folders, questions, tmp_path):
    out = tmp_path / "out"
    command = "evaluate", folders["ouro"], "--task", questions, "--out", out
    cli(*command)
    for file in (out / "policy.json", out / "timing.json", out / "test.safetensors"):
        file.write_bytes(file.read_bytes()[:50])
        refused = cli(*command)
        assert refused.code == 2 and f"{file}: truncated" in refused.err and "delete that file" in refused.err
        file.unlink()
    assert "20 of 40 questions are left to record" in cli(*command).err
    (out / "evaluation.json").write_text('{"kind": "run", "format_version": 1}', encoding="utf-8")
    assert "evaluation.json: prompt is missing" in cli(*command).err


def test_a_folder_that_is_busy_or_not_an_evaluation_is_refused(
    cli, folders, questions, tmp_path, monkeypatch
):
    monkeypatch.setattr("haltwise.utils.storage.LOCK_PATIENCE", 0)
    command = "evaluate", folders["ouro"], "--task", questions, "--out"
    with FileLock(tmp_path / ".lock"):
        assert "another process" in cli(*command, tmp_path).err
    assert "is not an evaluation's" in cli(*command, folders["ouro"]).err
    assert "is not a folder" in cli(*command, questions).err


def test_all_data_and_flags_are_checked_before_the_weights_are_looked_for(cli, folders, tmp_path):
    (tmp_path / "absent").mkdir()
    shutil.copy(folders["llama"] / "config.json", tmp_path / "absent")
    data = write_arc(tmp_path / "data")
    (data / "arc_easy" / "validation.jsonl").write_text("{", encoding="utf-8")
    command = "evaluate", tmp_path / "absent", "--task", "arc_easy", "--data", data, "--out", tmp_path / "out"
    for cause, *flags in (
        ("validation.jsonl",),
        ("--limit", "--limit", 0),
        ("--max-drop", "--max-drop", 2),
        ("--batch-size", "--batch-size", 0),
    ):
        refused = cli(*command, *flags)
        assert refused.code == 2 and cause in refused.err
    assert "tokenizer.json: no such file" in cli(*command, "--validation-fraction", 0.5).err
    assert not (tmp_path / "out").exists()


def test_a_dry_run_counts_what_is_left_and_writes_nothing(cli, folders, tmp_path, scored):
    data, out = write_arc(tmp_path / "data"), tmp_path / "out"
    command = "evaluate", folders["llama"], "--task", "arc_easy", "--data", data, "--out", out
    plan = cli(*command, "--dry-run", "--json").json
    assert (plan["shots"], plan["remaining_rows"], out.exists()) == (8, 24, False) and plan["seconds"] > 0
    scored.most = len(scored) + 5
    cli(*command, "--batch-size", 5)
    scored.most = float("inf")
    assert cli(*command, "--dry-run", "--json").json["remaining_rows"] == 19


def test_one_question_in_each_split_is_enough(cli, folders, questions, tmp_path, no_pages):
    command = "evaluate", folders["ouro"], "--task", questions, "--out", tmp_path / "out"
    assert cli(*command, "--limit", 1, "--json").json["test_rows"] == 1
    assert "has a depth of 1" in cli(*command[:-1], tmp_path / "other", "--loops", 1).err
