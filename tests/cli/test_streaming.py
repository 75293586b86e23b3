"""`predict` reads, answers and prints a part at a time."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers.tiny_encoder import CLASSES, drawn, write_encoder, write_table

from haltwise.tasks import stream, table
from haltwise.tasks.stream import Stream, StreamEnded

ROWS = [(text + ',\t"a\nb"' * (row % 7 == 0), CLASSES[row % 3]) for row, (text, _) in enumerate(drawn(50))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_encoder(folder := tmp_path_factory.mktemp("model"))
    return folder


def write(path, rows):
    records = [{"text": text, "label": label} for text, label in rows]
    if path.suffix == ".csv":
        write_table(path, rows)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".txt":
        path.write_text("\n\n".join(" ".join(text.split()) for text, _ in rows), encoding="utf-8")
    else:
        path.write_text("\n".join(json.dumps(each, indent=1) for each in records), encoding="utf-8")
    return path


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".txt"])
def test_parts_give_what_the_whole_file_gives(model, suffix, cli, tmp_path, monkeypatch):
    file = write(tmp_path / f"in{suffix}", ROWS)

    def outputs():
        printed = [
            cli("predict", model, file, *more) for more in ([], ["--json"], ["--out", tmp_path / "out.csv"])
        ]
        return [each.out for each in printed], (tmp_path / "out.csv").read_bytes()

    whole = outputs()
    monkeypatch.setattr(stream, "PART_ROWS", 8)
    monkeypatch.setattr(table, "JSON_BLOCK", 30)
    assert outputs() == whole
    plain, as_json, totals = whole[0]
    header, *lines = (line.split("\t") for line in plain.splitlines())
    assert header[:3] == ["input", "answer", "depth"] and {len(line) for line in lines} == {len(header)}
    assert [line[1] for line in lines] == [row["answer"] for row in json.loads(as_json)]
    assert len(lines) == 50 and totals.startswith("50 answered")


def test_a_late_fault_names_its_line_and_leaves_an_earlier_file(model, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "PART_ROWS", 8)
    monkeypatch.setattr(table, "JSON_BLOCK", 30)
    (file := tmp_path / "in.jsonl").write_text('{"text": "a cat"}\n' * 40 + '{"text": \n', encoding="utf-8")
    (out := tmp_path / "out.csv").write_text("earlier", encoding="utf-8")
    outcome = cli("predict", model, file, "--out", out)
    assert outcome.code == 2 and "line 41: truncated" in outcome.err
    assert out.read_text(encoding="utf-8") == "earlier"


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_part_is_read_without_holding_the_rest(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "PART_ROWS", 10)
    file, rows = write(tmp_path / f"in{suffix}", [("word " * 400, "yes")] * 2000), 0
    source = Stream(file)
    tracemalloc.start()
    with pytest.raises(StreamEnded):
        while True:
            rows += len(table.read_table(source, columns=["text"]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == 2000 and peak < file.stat().st_size / 4


@pytest.mark.slow
def test_a_pipe_gets_each_answer_while_the_input_is_open(model):
    command = [sys.executable, "-m", "haltwise", "predict", str(Path(model))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for number, text in enumerate(["a cat", "my old saw"]):
            print(text, file=process.stdin, flush=True)
            assert number or process.stdout.readline() == "input\tanswer\tdepth\n"
            assert process.stdout.readline().startswith(f"{text}\t")
        assert process.communicate() == ("", None)
    assert process.returncode == 0


def test_a_row_without_a_label_or_a_text_affects_no_other_in_any_part(model, cli, tmp_path, monkeypatch):
    rows = [{"text": text, "label": label} for text, label in ROWS[:16]] + [{"label": "no"}]
    rows[2]["label"], rows[9]["label"] = "", "perhaps"
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    whole = cli("predict", model, file, "--json").json
    monkeypatch.setattr(stream, "PART_ROWS", 8)
    assert cli("predict", model, file, "--json").json == whole
    assert [row for row, each in enumerate(whole) if each["correct"] is None] == [2, 9]
