"""The same three commands on a model that was trained on a sequence task."""

import io

import tiny

import haltwise as hw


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
