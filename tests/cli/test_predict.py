"""`predict` gives exactly one answer for each row, in order, for every kind of model."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import adapter, tiny, toy
from helpers.tiny_encoder import CLASSES, drawn, write_encoder, write_table

import haltwise as hw
from haltwise.tasks.tables import formats

ROWS = [(text + ',\t"a\nb"' * (row % 7 == 0), CLASSES[row % 3]) for row, (text, _) in enumerate(drawn(50))]
OWN = f"{adapter.__file__}:load"
EXPORT = Path(__file__).parents[1] / "stored/version-1-from-0.4.0/export"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_encoder(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(params=["classifier", "export", "own", "sequence", "questions"])
def kind(request, model, folders, tmp_path):
    """A model, and the cells of two different rows for it."""
    if request.param == "questions":
        return folders["ouro"], [{"question": text, "A": "x", "B": "y"} for text in ("Why?", "Who?")]
    if request.param == "sequence":
        return tiny.saved(tmp_path), [{"input": "+ 1 2"}, {"input": "* 2 3"}]
    if request.param == "own":
        return OWN, [{"input": text} for text in adapter.texts(2)]
    return model if request.param == "classifier" else EXPORT, [{"text": "a cat"}, {"text": "my old saw"}]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("part_rows", [1, 4096])
def test_each_row_has_its_place_and_its_id(kind, suffix, part_rows, cli, write, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "PART_ROWS", part_rows)
    source, (first, second) = kind
    empty = dict.fromkeys(first, "")
    rows = [{"id": f"00{row}"} | cells for row, cells in enumerate([empty, first, empty, second])]
    file = write(f"in{suffix}", rows)
    if suffix == ".csv":
        write_table(file, [row.values() for row in rows], rows[0])
    alone = cli("predict", source, write("alone.jsonl", [first, second]), "--json").json
    outcome = cli("predict", source, file, "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as written:
        answers = list(csv.DictReader(written))
    assert [row["id"] for row in answers] == ["000", "001", "002", "003"]
    assert [row["answer"] for row in answers[1::2]] == [str(row["answer"]) for row in alone]
    assert [row["input"] for row in answers[::2]] == ["", ""] and "empty" in outcome.err


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".txt"])
def test_parts_give_what_the_whole_file_gives(model, suffix, cli, write, tmp_path, monkeypatch):
    file = write(f"in{suffix}", [{"text": text, "label": label} for text, label in ROWS])
    if suffix == ".csv":
        write_table(file, ROWS)
    elif suffix == ".txt":
        write(file.name, "\n".join(" ".join(text.split()) for text, _ in ROWS))

    def outputs():
        printed = [
            cli("predict", model, file, *more) for more in ([], ["--json"], ["--out", tmp_path / "out.csv"])
        ]
        return [each.out for each in printed], (tmp_path / "out.csv").read_bytes()

    whole = outputs()
    monkeypatch.setattr(formats, "PART_ROWS", 8)
    assert outputs() == whole
    plain, as_json, totals = whole[0]
    header, *lines = (line.split("\t") for line in plain.splitlines())
    assert header[:3] == ["input", "answer", "depth"] and {len(line) for line in lines} == {len(header)}
    assert [line[1] for line in lines] == [row["answer"] for row in json.loads(as_json)]
    assert len(lines) == 50 and totals.startswith("50 answered")


def test_a_late_fault_names_its_line_and_leaves_an_earlier_file(model, cli, write, monkeypatch):
    monkeypatch.setattr(formats, "PART_ROWS", 8)
    out = write("out.csv", "earlier")
    outcome = cli(
        "predict", model, write("in.jsonl", '{"text": "a cat"}\n' * 40 + '{"text": \n'), "--out", out
    )
    assert outcome.code == 2 and "line 41: truncated" in outcome.err
    assert out.read_text(encoding="utf-8") == "earlier"


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(3)


@pytest.mark.parametrize(
    ("piped", "result"),
    [
        ("a café\r\n\nInput, output\n".encode(), ["a café", "", "Input, output"]),
        (b"Input, output and ports", ["Input, output and ports"]),
        (b"text,label\na cat,no\n", "line 1: is a table's header"),
        (b"a cat\na \xe9\n", "line 2: not UTF-8"),
    ],
)
def test_standard_input(model, cli, monkeypatch, piped, result):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Trickle(piped), encoding="utf-8"))
    outcome = cli("predict", model, "--json")
    if isinstance(result, list):
        assert [row["input"] for row in outcome.json] == result
    else:
        assert outcome.code == 2 and result in outcome.err


@pytest.mark.slow
def test_a_pipe_gets_each_answer_while_the_input_is_open(model):
    command = [sys.executable, "-m", "haltwise", "predict", str(Path(model))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for number, text in enumerate(["a cat", "", "my old saw"]):
            print(text, file=process.stdin, flush=True)
            assert number or process.stdout.readline() == "input\tanswer\tdepth\n"
            assert process.stdout.readline().startswith(f"{text}\t")
        assert process.communicate() == ("", None)
    assert process.returncode == 0


def test_a_row_without_a_label_or_a_text_affects_no_other_in_any_part(model, cli, write, monkeypatch):
    rows = [{"text": text, "label": label} for text, label in ROWS[:16]] + [{"label": "no"}]
    rows[2]["label"], rows[9]["label"] = "", "perhaps"
    whole = cli("predict", model, write("in.jsonl", rows), "--json").json
    monkeypatch.setattr(formats, "PART_ROWS", 8)
    assert cli("predict", model, write("in.jsonl", rows), "--json").json == whole
    assert [row for row, each in enumerate(whole) if each["correct"] is None] == [2, 9]


@pytest.mark.parametrize("missing", [None, -100])
def test_one_missing_label_leaves_one_row_out_of_a_record(kind, missing, cli, write, tmp_path):
    source, (first, second) = kind
    if source == EXPORT:
        pytest.skip("an export is not recorded")
    rows = [first | {"label": 0}, second | {"label": missing}, second | {"label": 1}]
    outcome = cli("record", source, "--task", write("t.jsonl", rows), "--out", tmp_path / "r.safetensors")
    assert outcome.code == 0 and "line 2" in outcome.err
    assert hw.Trajectories.load(tmp_path / "r.safetensors").labels.tolist() == [0, 1]


def test_labels_counted_from_one_are_marked_only_once_classes_settle_them(model, cli, write):
    texts = [text for text, _ in drawn(60)]
    answers = hw.load(model).predict(texts).answers.tolist()
    rows = [{"text": text, "label": 1 + row % 3} for row, text in enumerate(texts)]
    refused = cli("predict", model, write("t.jsonl", rows))
    assert refused.code == 2 and "--classes" in refused.err
    marked = cli("predict", model, write("t.jsonl", rows), "--classes", *CLASSES[::-1], "--json").json
    assert [row["correct"] for row in marked] == [
        each == CLASSES[2 - row % 3] for row, each in enumerate(answers)
    ]


def test_an_adapter_without_names_refuses_a_label_beyond_its_classes(cli, write, tmp_path):
    write("nameless.py", "from helpers.toy import Toy\n")
    np.savez(tmp_path / "t.npz", inputs=toy.inputs(4).numpy(), labels=[1, 2, 3, 4])
    outcome = cli("predict", f"{tmp_path / 'nameless.py'}:Toy", tmp_path / "t.npz")
    assert outcome.code == 2 and "label 4" in outcome.err


def test_logits_with_a_nan_give_no_class(cli, write, tmp_path):
    inputs = toy.inputs(3)
    inputs[1] = torch.nan
    assert (hw.Model(toy.Toy()).predict(inputs).answers == -1).tolist() == [False, True, False]
    named = hw.Model(toy.Toy(), class_names="abcd").predict(inputs)
    assert [each.answer is None for each in named] == [False, True, False]
    assert list(named[:2]) == list(named)[:2] and named[-1] == list(named)[-1]
    write("nameless.py", "from helpers.toy import Toy\n")
    np.savez(tmp_path / "t.npz", inputs=inputs.numpy(), ids=["x", "y", "z"])
    rows = cli("predict", f"{tmp_path / 'nameless.py'}:Toy", tmp_path / "t.npz", "--json").json
    assert [row["id"] for row in rows if row["answer"] is None] == ["y"]


def test_an_export_answers_without_importing_transformers(write):
    code = "import sys, haltwise.cli as c; sys.exit(c.main(sys.argv[1:]) or 'transformers' in sys.modules)"
    command = [sys.executable, "-c", code, "predict", EXPORT, write("t.txt", "a cat\n")]
    assert subprocess.check_output(command, text=True).count("\n") == 2
