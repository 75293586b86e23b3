"""`predict`, `record` and `bench` on language models."""

import csv
import json
import os
from dataclasses import replace

import numpy as np
import pytest
from helpers.made_up import drawn, write_arc, write_questions
from helpers.questions import format_whole_file

import haltwise as hw
from haltwise.cli.output import show
from haltwise.core.policy import certified_by
from haltwise.core.trajectories import scope_of
from haltwise.reporting.pieces import Table
from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.options import QuestionOptions


def adaptive(policy_file, record):
    """Put a threshold that divides the rows in place of the policy's, as if that had been certified."""
    margins = np.sort(record.signal("margin")[:, 0])
    threshold = float(margins[len(margins) // 2 - 1 :][:2].mean())
    certificate = replace(hw.Policy.load(policy_file).certificate, certified=True)
    certified_by(hw.Policy("margin", threshold), certificate).save(policy_file)
    return hw.Policy.load(policy_file)


def test_predict_loads_and_formats_as_the_policy_was_made(cli, folders, questions, tmp_path, quick):
    out, llama = tmp_path / "out", folders["llama"]
    flags = "--exits", 1, 3, "--shots", 1, "--template", r"{question}\n{choices}\nSo:"
    assert cli("evaluate", llama, "--task", questions, "--out", out, *flags).code == 0
    test = hw.Trajectories.load(out / "test.safetensors")
    depths = adaptive(out / "policy.json", test).depths(test)
    new, policy = write_questions(tmp_path / "new.csv", labelled=False), ("--policy", out / "policy.json")
    rows = cli("predict", llama, new, *policy, "--json", "--out", tmp_path / "answers.csv").json
    assert [row["id"] for row in rows] == [f"q{number}" for number in range(40)]
    for row, (_, choices, _) in zip(rows, drawn(40, 0), strict=True):
        assert row["answer"] == choices["ABC".index(row["letter"])]
    by_id = {row["id"]: (row["letter"], row["depth"]) for row in rows}
    tested = load_task(questions, QuestionOptions(shots=1)).test.questions
    answers = test.predictions[np.arange(len(test)), depths - 1]
    assert [by_id[q.id] for q in tested] == [("ABC"[a], d) for a, d in zip(answers, depths, strict=True)]
    assert len(set(depths)) > 1
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        saved = [row["answer"] for row in csv.DictReader(file)]
    assert saved == [row["answer"].replace("=", "'=") for row in rows]

    assert "exits [1, 3]" in cli("predict", llama, new, *policy, "--exits", 2).err
    assert "--exits 1 3" in cli("predict", folders["ouro"], new, *policy).err
    assert cli("predict", llama, new, *policy, "--exits", 2, "--force").code == 0
    assert "--template does not apply" in cli("predict", llama, new, *policy, "--template", "{question}").err
    assert (
        cli("bench", llama, *policy, "--task", new, "--limit", 3, "--repeats", 1, "--json").json["rows"] == 3
    )
    more = write_questions(tmp_path / "more.csv", seed=1)
    assert cli("record", llama, *policy, "--task", more, "--out", tmp_path / "more.safetensors").code == 0
    assert scope_of(test) == scope_of(hw.Trajectories.load(tmp_path / "more.safetensors"))


def test_python_formats_dicts_as_the_command_formats_a_file(cli, folders, questions, tmp_path, quick, caplog):
    out, ouro = tmp_path / "out", folders["ouro"]
    assert (
        cli("evaluate", ouro, "--task", questions, "--out", out, "--shots", 2, "--header", "Say.").code == 0
    )
    policy = adaptive(out / "policy.json", hw.Trajectories.load(out / "test.safetensors"))
    rows = cli("predict", ouro, questions, "--policy", out / "policy.json", "--json").json
    model, new = hw.load(ouro), [{"Question": text, "choices": choices} for text, choices, _ in drawn(40, 0)]
    assert list(model.predict(new, policy=policy)) == [("ABC".index(r["letter"]), r["depth"]) for r in rows]
    from_a_frame = (
        row | {"choices": np.array(row["choices"]), "id": np.int64(at), "answer": 1}
        for at, row in enumerate(new)
    )
    assert list(model.predict(from_a_frame, policy=policy)) == list(model.predict(new, policy=policy))
    assert not len(model.predict([], policy=policy))
    assert model.bench(new[:3], policy=policy, repeats=1).rows == 3
    for inputs, given, cause in (
        ([new[0], {}], policy, "row 2"),
        (new, None, "under a policy from haltwise evaluate"),
        (new[0], policy, "a list of questions, not one"),
        ([("Is it?", [" yes", " no"])], policy, "'characters', not 'none'; pass normalisation='characters'"),
    ):
        with pytest.raises(hw.InputError, match=cause):
            model.predict(inputs, policy=given)
    assert "calibrated in" not in caplog.text
    model.predict([("Is it?", [" yes", " no"])], policy=policy, normalisation="characters")
    assert "scored as they are" in caplog.text
    with pytest.raises(hw.InputError, match=r"own model \(ouro\d*.*like=policy"):
        hw.load(ouro, loops=3).predict(new, policy=policy)
    hw.load(ouro, dtype="bfloat16").predict(new[:1], policy=policy)
    assert "calibrated in float32 and runs in bfloat16" in caplog.text


@pytest.mark.skipif(os.name != "posix", reason="other systems allow no such names")
def test_a_name_that_no_chart_could_hold_is_spelt_out(cli, folders, tmp_path):
    file = write_questions(tmp_path / "q\x1b[31m\uffff.csv", 8)
    assert cli("evaluate", folders["llama"], "--task", file, "--out", tmp_path / "out").code == 0
    assert r"q\x1b[31m\uffff.csv" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert (tmp_path / "out/figures/lead.svg").exists()


def test_a_benchmark_is_recorded_calibrated_and_timed_by_separate_commands(cli, folders, tmp_path):
    data, huginn = ("--data", write_arc(tmp_path / "data")), folders["huginn"]
    file, policy, seed = tmp_path / "val.safetensors", tmp_path / "policy.json", ("--state-seed", 2)
    flags = "--task", "arc_easy", "--split", "validation", "--shots", 1, "--out", file
    assert cli("record", huginn, *flags, *data, *seed, "--json").json["rows"] == 12
    assert cli("calibrate", file, "--out", policy).code == 0
    command = "bench", huginn, "--policy", policy, *data, "--repeats", 1, "--limit", 4
    assert "--state-seed" in cli(*command).err
    assert cli(*command, *seed, "--json").json["rows"] == 4  # its benchmark and shots are the policy's
    new = tmp_path / "data" / "arc_easy" / "validation.jsonl"
    (last := tmp_path / "last.jsonl").write_bytes(new.read_bytes().splitlines()[-1])
    command = "predict", huginn, "--policy", policy, *data, *seed, "--show-confidence", "--json"
    [alone], (*_, among_others) = (cli(*command, each).json for each in (last, new))
    assert alone["confidence"] == pytest.approx(among_others["confidence"], abs=1e-4)  # so its shots are too


def test_predict_needs_no_policy_and_no_second_question(cli, folders, tmp_path):
    (file := tmp_path / "one.csv").write_text("text\nA fine film", encoding="utf-8")
    (row,) = cli("predict", folders["ouro"], file, "--classes", "bad", "good", "--json").json
    scores = hw.load(folders["ouro"]).score("Text: A fine film\nLabel:", [" bad", " good"])
    assert (row["answer"], row["depth"]) == (["bad", "good"][scores[-1].argmax()], 4)


@pytest.mark.parametrize("options", [{}, {"template": r"{question}\n{choices} ", "header": "Choose."}])
def test_a_whole_file_is_formatted_as_its_splits_are(questions, options):
    whole, splits = (read(questions, QuestionOptions(**options)) for read in (format_whole_file, load_task))
    assert (whole.prompt, whole.normalisation) == (splits.test.prompt, splits.test.normalisation)
    assert set(whole.questions) == {*splits.validation.questions, *splits.test.questions}


@pytest.mark.parametrize(("name", "flags"), [("a.txt", ()), ("a.jsonl", ("--text",))])
def test_plain_text_is_recorded_by_token(cli, folders, tmp_path, name, flags):
    text, out = "Loops save time.", tmp_path / "tokens.safetensors"
    (tmp_path / name).write_text(json.dumps({"text": text}) if flags else text, encoding="utf-8")
    assert cli("record", folders["ouro"], "--task", tmp_path / name, "--out", out, *flags).code == 0
    record = hw.Trajectories.load(out)
    assert record.origin.unit == "token" and len(record) == len(text) - 1
    np.testing.assert_allclose(record.loss, hw.load(folders["ouro"]).record_text([text]).loss, atol=1e-5)


def test_a_generation_flag_that_does_nothing_gets_a_warning(cli, folders):
    command = "generate", folders["ouro"], "--prompt", "a", "--max-new-tokens", 1, "--seed", 1
    assert cli(*command, "--draft-tokens", 2).err.count("does nothing") == 2
    assert "does nothing" not in cli(*command, "--temperature", 1).err


def test_a_terminal_table_has_text_on_the_left_and_numbers_on_the_right(capsys):
    show(Table("", ["id", "answer", "depth"], [[1, "a long choice", 10], [2, "no", None], [3, "4", 2]]))
    lines = capsys.readouterr().out.splitlines()[2:]
    assert [line.rstrip() for line in lines] == [
        "1    a long choice      10",
        "2    no                n/a",
        "3    4                   2",
    ]


def test_bad_flags_are_refused_before_the_model_is_looked_for(cli, questions, tmp_path):
    absent = tmp_path / "absent"
    for cause, *command in (
        ("would be replaced", "predict", absent, questions, "--out", questions),
        ("must end in .csv", "predict", absent, questions, "--out", tmp_path / "answers.json"),
        ("is not a file", "record", absent, "--out", tmp_path),
        ("is not a folder", "record", absent, "--out", questions / "test.safetensors"),
        ("must end in .safetensors", "record", absent, "--out", tmp_path / "test.npz"),
        ("--window", "record", absent, "--out", tmp_path / "test.safetensors", "--window", 8),
        ("--limit", "bench", absent, "--policy", absent, "--limit", -1),
        ("--repeats", "bench", absent, "--policy", absent, "--repeats", 0),
    ):
        refused = cli(*command)
        assert refused.code == 2 and cause in refused.err
