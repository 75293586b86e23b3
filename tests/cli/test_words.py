"""A model without loops is never said to have any."""

import html
import re

import pytest
from helpers.tiny_encoder import drawn, write_encoder, write_table

import haltwise as hw


@pytest.mark.slow
def test_an_encoders_depth_is_in_layers(cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_encoder(tmp_path / "base", "bert", "AutoModel", spread=0.1)
    write_table(tmp_path / "rows.csv", drawn(1500))
    records, policy = ("run/validation.safetensors", "run/test.safetensors"), "--policy=run/policy.json"
    brief = "--set=train.steps=60", "--set=train.lr=0.01", "--set=objective.kind=detached", "--max-drop=0.1"
    outcomes = [
        cli("finetune", "base", "--task", "rows.csv", "--out", "run", *brief, "--verbose"),
        *(cli(name, *records, *more) for name in ("compare", "diagnose") for more in ([], ["--verbose"])),
        cli("calibrate", records[0], "--out", "other.json", "--verbose"),
        cli("audit", records[1], policy, "--verbose"),
        cli("record", "run", "--task", "rows.csv", "--out", "all.safetensors"),
        cli("predict", "run", "rows.csv", policy),
        cli("bench", "run", policy, "--task", "rows.csv", "--repeats", 1, "--verbose"),
        cli("export", "run", "--out", "onnx"),
    ]
    assert [each.err for each in outcomes if each.code] == []
    hw.Trajectories.load(records[1]).show(0)
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    page = html.unescape(re.sub(r"<(script|style)\b.*?</\1>|<[^>]*>", " ", page, flags=re.S))
    texts = [page, capsys.readouterr().out, (tmp_path / "onnx/README.md").read_text(encoding="utf-8")]
    texts += [each.out + each.err for each in outcomes]
    assert re.findall(r".{0,40}(?<![.\w])[Ll]oops?\b.{0,40}", "\n".join(texts)) == []
    assert "of 4 layers" in outcomes[0].out
