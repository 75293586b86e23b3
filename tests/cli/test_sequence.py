"""The same three commands on a model that was trained on a sequence task."""

import io

import pytest
from helpers import tiny

import haltwise as hw
from haltwise.tasks.file_task import FileTask, as_symbols


def test_the_commands_keep_to_a_sequence_models_own_inputs(cli, tmp_path, monkeypatch):
    model, policy, out = tiny.saved(tmp_path / "model"), tmp_path / "policy.json", tmp_path / "a.safetensors"
    hw.Policy.fixed(2).save(policy)
    inputs = ["+ 1 2", "* 2 - 3 4"]
    (file := tmp_path / "inputs.txt").write_text("\n".join(inputs), encoding="utf-8")
    expected = hw.load(model).predict(inputs, policy=hw.Policy.fixed(2))
    rows = [{"input": text, **each._asdict()} for text, each in zip(inputs, expected, strict=True)]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(inputs)))
    for source in ([file], []):
        assert cli("predict", model, *source, "--policy", policy, "--json").json == rows
    assert cli("record", model, "--task", file, "--out", out, "--json").json["rows"] == 2
    assert cli("record", model, "--split", "validation", "--out", out, "--json").json["rows"] == 150
    assert cli("bench", model, "--policy", policy, "--limit", 7, "--repeats", 1, "--json").json["rows"] == 7
    assert "--shots does not apply" in cli("predict", model, file, "--shots", 2).err


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "Sentence,label\n+ 1 2,3"), ("a.txt", "input\ttarget\n+ 1 2\t3")]
)
def test_a_table_may_have_any_of_the_usual_names(cli, write, tmp_path, name, content):
    (row,) = cli("predict", tiny.saved(tmp_path / "model"), write(name, content), "--json").json
    assert (row["input"], row["correct"]) == ("+ 1 2", row["answer"] == 3)


def test_a_task_files_targets_are_labels_as_they_are_written(tmp_path):
    (file := tmp_path / "task.csv").write_text("input,target\na a,10\na b,-1\nb a,2\n", encoding="utf-8")
    model = hw.load(tiny.saved(tmp_path / "model", task=FileTask(path=str(file))))
    inputs = ["a a", "a b", "b a"]
    assert model.record(inputs, labels=model.predict(inputs).answers).correct[:, -1].all()
    assert model.record(inputs, labels=["10", "-1", "2"]).labels.tolist() == [2, 1, 0]


def test_an_input_may_be_any_json_list():
    assert as_symbols([[3, 3], None, 2.5]) == "[3, 3] None 2.5"
