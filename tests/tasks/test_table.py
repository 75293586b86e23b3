import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltwise.tasks.table import read_table
from haltwise.utils.errors import InputError
from haltwise.utils.storage import write_csv

COLUMNS = ["input", "target"]
ROWS = [{"input": "a,\nb", "target": "007"}, {"input": "None", "target": "NA"}]
PLAIN = 'input,target\n"a,\nb",007\nNone,NA\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", PLAIN),
        ("t.CSV", "\ufeff" + PLAIN.replace("\n", "\r\n")),
        ("t.csv", ' Input ; TARGET;;\n"a,\nb";007;;\n;;;\n\nNone;NA'),
        ("t.tsv", 'input\ttarget\n"a,\nb"\t007\nNone\tNA\n'),
        ("t.csv", "Input\nsaved, on Monday\n\n" + PLAIN),
        ("t.csv", ',input,target\n0, "a,\nb", 007\n1,None,NA\n'),
        ("t.csv", 'input,target\n"a,\nb",007\n\ufeffinput,target\nNone,NA\n'),
        ("t.jsonl", ROWS),
        ("t.jsonl", '\ufeff{" Input": "a,\\nb", "target": "007"}\r\n\r\n{"input": "None", "TARGET": "NA"}'),
        ("t.json", json.dumps(ROWS, indent=2)),
        ("t.parquet", ROWS),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(write, name, content):
    assert [row.cells for row in read_table(write(name, content), columns=COLUMNS)] == ROWS


def test_places_are_the_lines_of_an_editor_and_a_skipped_title_gets_a_warning(write, caplog):
    rows = read_table(write("t.csv", "Title\n" + PLAIN), columns=COLUMNS)
    assert [row.place for row in rows] == ["line 3", "line 5"]
    assert "header is on line 2" in caplog.text


def test_a_row_of_column_names_does_not_displace_the_header(write):
    rows = read_table(write("t.csv", "input,target,c\ntarget,input,x\n"), columns=[*COLUMNS, "x"])
    assert rows[0].cells == {"input": "target", "target": "input", "c": "x"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "has no rows"),
        ("t.csv", "input,target\n", "has no rows"),
        ("t.csv", "1,2\n3,4\n", "no header row"),
        ("t.csv", "input,target\na,b,c\n", "line 2: more cells"),
        ("t.csv", 'input,target\nx,y\n"a,b\nc,d\n', "line 3: a quote"),
        ("t.csv", "input,target\n" + "a" * 140_000 + ",b\n", "line 2: a cell is too long"),
        ("t.json", '{"input": {"0": "a"}, "target": {"0": "b"}}', 'orient="records"'),
        ("t.csv", "input,Input\na,b\n", "two columns are called 'input'"),
        ("t.csv", PLAIN.encode("utf-16"), "save it as UTF-8"),
        ("t.jsonl", '{"a": 1}\n{"a": ', "line 2: truncated"),
        ("t.jsonl", "3\n", "line 1: a row must be a JSON object"),
        ("t.json", b"[" * 9000, "line 1: truncated"),
        ("t.parquet", b"PAR1", "not a Parquet file"),
        ("t.xlsx", b"PK", "save it as .csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_table_is_refused_with_its_name_and_the_cause(write, name, content, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_table(write(name, content), columns=COLUMNS)


def test_a_tsv_without_quoting_keeps_its_quotes_with_a_warning(write, caplog):
    rows = read_table(write("t.tsv", 'input\ttarget\n"Hamlet" is by whom?\tx\nb\ty\n'), columns=COLUMNS)
    assert [row.cells["input"] for row in rows] == ['"Hamlet" is by whom?', "b"]
    assert "all quotes are read as text" in caplog.text


def test_a_quoted_tsv_may_hold_indented_code(write):
    (row,) = read_table(write("t.tsv", 'target\tinput\npy\t"if x:\n\treturn 1"\n'), columns=COLUMNS)
    assert row.cells["input"] == "if x:\n\treturn 1"


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_quoted_cell_that_may_have_swallowed_rows_gets_a_warning(write, caplog, delimiter):
    read_table(write("t.csv", PLAIN), columns=COLUMNS)
    assert not caplog.text
    read_table(
        write("t.csv", 'input,target\n"I loved it,x\nit is 12",y\n'.replace(",", delimiter)), columns=COLUMNS
    )
    assert "line 2: a quoted cell runs over lines that look like rows" in caplog.text


def test_written_cells_are_never_formulas(tmp_path):
    formulas = ["=1+1", "+A1", "-2+A1", "@SUM(A1)", " =1", "\t=1"]
    write_csv(tmp_path / "o.csv", ["=h"], [[cell] for cell in [*formulas, "-5", -0.5, "é;=1"]])
    with (tmp_path / "o.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=h", *(f"'{formula}" for formula in formulas), "-5", "-0.5", "é;=1"]


@given(st.lists(st.text('ab0 ,;|\t"\n\u2028é').map(lambda text: f"x{text}x"), min_size=1, max_size=4))
def test_what_is_written_is_read_back(tmp_path, texts):
    rows = [{"input": text, "target": text[::-1]} for text in texts]
    write_csv(tmp_path / "o.csv", rows[0], (row.values() for row in rows))
    assert [row.cells for row in read_table(tmp_path / "o.csv", columns=COLUMNS)] == rows


def test_a_filled_column_without_a_name_gets_one_warning(tmp_path, caplog):
    (tmp_path / "t.csv").write_text(",input,,,target\n0,a,,x,b\n1,c,,y,d\n", encoding="utf-8")
    assert read_table(tmp_path / "t.csv", columns=COLUMNS)[0].cells == {"input": "a", "target": "b"}
    assert caplog.messages == [f"{tmp_path / 't.csv'}: line 2: column 4 has no name, so it is not read"]


def test_rows_that_lack_cells_get_one_warning(write, caplog):
    read_table(write("a.csv", "question,A,B,answer\nq1,x,y,A\n\nq2,x,B\nq3,x,y\n"), columns=["question"])
    assert caplog.text.count("fewer cells") == caplog.text.count("line 4 has fewer cells") == 1
