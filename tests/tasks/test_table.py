"""The table reader: formats, headers, quotes and columns."""

import csv
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltwise.tasks.options import TextOptions
from haltwise.tasks.tables import delimited, formats
from haltwise.tasks.tables.columns import Layout
from haltwise.tasks.tables.reader import read_parts, read_table
from haltwise.tasks.texts import TextLayout
from haltwise.utils.errors import InputError
from haltwise.utils.storage import write_csv

ROWS = [{"input": "a,\nb", "target": "007"}, {"input": "None", "target": "NA"}]
PLAIN = 'input,target\n"a,\nb",007\nNone,NA\n'


def read(path, **options):
    return read_table(path, TextLayout(), TextOptions(**options))


def every_text(path, **options):
    parts = read_parts(path, TextLayout(), TextOptions(**options))
    return [text for part in parts for text in part.column("text")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", PLAIN),
        ("t.CSV", "\ufeff" + PLAIN.replace("\n", "\r\n")),
        ("t.csv", ' Input ; TARGET;;\n"a,\nb";007;;\n;;;\n\nNone;NA'),
        ("t.tsv", 'input\ttarget\n"a,\nb"\t007\nNone\tNA\n'),
        ("t.txt", 'input\ttarget\n"a,\nb"\t007\nNone\tNA\n'),
        ("t.csv", "Input\nsaved, on Monday\n\n" + PLAIN),
        ("t.csv", "Export of Monday,\n" + PLAIN),
        ("t.csv", ',input,target\n0, "a,\nb", 007\n1,None,NA\n'),
        ("t.jsonl", ROWS),
        ("t.jsonl", '\ufeff{" Input": "a,\\nb", "target": "007"}\r\n\r\n{"input": "None", "TARGET": "NA"}'),
        ("t.json", json.dumps(ROWS, indent=2)),
        ("t.parquet", ROWS),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(write, name, content):
    assert [row.cells for row in read(write(name, content)).rows] == ROWS


def test_places_are_the_lines_of_an_editor_and_a_skipped_title_gets_a_warning(write, caplog):
    assert [row.place for row in read(write("t.csv", "Title\n" + PLAIN)).rows] == ["line 3", "line 5"]
    assert "line 2" in caplog.text


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("input,target,c\ntarget,input,x\n", ["target"]),
        ("text\nMy card\nRefund | Question\nPin\n", ["My card", "Refund | Question", "Pin"]),
        ("text\nLabel; question\ntext\tlabel\n", ["Label; question", "text\tlabel"]),
        ("text,intent\nHello,greet\nAnswer,question\n", ["Hello", "Answer"]),
    ],
)
def test_a_row_of_column_names_does_not_displace_the_header(write, content, texts):
    assert every_text(write("t.csv", content)) == texts


@pytest.mark.parametrize("first", range(3))
@pytest.mark.parametrize("label", ["other", "question", "answer"])
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt"])
def test_a_file_without_a_header_is_told_to_add_one(write, first, label, suffix):
    delimiter = "," if suffix == ".csv" else "\t"
    labels = ([label, "praise", "blame"] * 3)[first:]
    lines = [f"it was number {number} today{delimiter}{each}\n" for number, each in enumerate(labels)]
    with pytest.raises(InputError, match="add a header"):
        every_text(write(f"t{suffix}", "".join(lines)))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "has no rows"),
        ("t.csv", "input,target\n", "has no rows"),
        ("t.csv", "input,target\na,b,c\n", "line 2: more cells"),
        ("t.csv", 'input,target\nx,y\n"a,b\nc,d\n', "line 3: a quote"),
        ("t.csv", PLAIN + "\ufeff" + PLAIN, "line 5: is the header again"),
        ("t.csv", "input,Input\na,b\n", "two columns are called 'input'"),
        ("t.csv", PLAIN.encode("utf-16"), "line 1: .*--encoding"),
        ("t.csv", PLAIN.encode("utf-16-le"), "line 1: .*--encoding"),
        ("t.csv", PLAIN.encode() + b"x,y\n" * 5000 + b"caf\xe9,z\n", "line 5005: .*--encoding"),
        ("t.txt", b"one\ntwo \xff\n", "line 2: .*--encoding"),
        ("t.txt", "text\none\n", "line 1: .*header"),
        ("t.jsonl", '{"a": 1}\n{"a": ', "line 2: truncated"),
        ("t.jsonl", '{\n "text": "a"\n}\n', "line 1: .*one object on each line"),
        ("t.jsonl", "3\n", "line 1: a row must be a JSON object"),
        ("t.json", b"[" * 9000, "line 1: truncated"),
        ("t.parquet", b"PAR1", "not a Parquet file"),
        ("t.xlsx", b"PK", "save it as .csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_table_is_refused_with_its_name_and_the_cause(write, name, content, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read(write(name, content))


def test_half_an_emoji_is_refused_with_its_line_only_in_a_column_that_is_read(write):
    table = read(write("t.jsonl", [{"text": "a", "user": "\ud83d"}, {"text": "b \ud83d"}]))
    assert table.where([True, False]).column("text") == ["a"]
    with pytest.raises(InputError, match=r"line 2: .*surrogate"):
        table.column("text")


def test_a_long_cell_is_read_and_one_past_the_limit_is_refused(write, monkeypatch):
    path = write("t.csv", "input,target\n" + "a" * 140_000 + ",b\n")
    assert every_text(path) == ["a" * 140_000]
    monkeypatch.setattr(delimited, "LONGEST_CELL", 1000)
    before = csv.field_size_limit(1000)
    try:
        with pytest.raises(InputError, match=r"line 2: .*over 1,000 characters"):
            every_text(path)
    finally:
        csv.field_size_limit(before)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hamlet" is by whom?', "b"],
        ["the cat", '"my dog', "red axe", 'big saw 5"', "a pear"],
        ['"my dog', 'big saw 5"'],
    ],
)
@pytest.mark.parametrize("form", ["{}\tx\n", "x\t{}\n"])
def test_quotes_never_join_the_rows_of_a_tsv(write, caplog, texts, form):
    content = form.replace("x", "label").format("text") + "".join(map(form.format, texts))
    assert every_text(write("t.tsv", content)) == texts
    assert "quotes are read as text" in caplog.text


@pytest.mark.parametrize(
    "content", ['text\n"my dog\nsaw 5"\n', 'text\tlabel\n"my dog\tx\nsaw 5"\ty\nshort\n']
)
def test_a_tsv_whose_quotes_could_mean_either_is_refused(write, content):
    with pytest.raises(InputError, match=r"line 2: .*\.csv"):
        read(write("t.tsv", content))


def test_a_quoted_tsv_may_hold_indented_code(write):
    assert every_text(write("t.tsv", 'target\tinput\npy\t"if x:\n\treturn 1"\n')) == ["if x:\n\treturn 1"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.csv", 'text\na\n""\nb\n""\n', ["a", "", "b", ""]),
        ("t.csv", "text\na\n\nb\n\n\n", ["a", "", "b"]),
        ("t.csv", "text,label\na,x\n\n,\nb,y\n,\n,\n", ["a", "", "b"]),
        ("t.txt", "a\n\n \nb\n\n", ["a", "", "", "b"]),
        ("t.jsonl", '{"text": "a"}\n\n{"text": null}\n{}\n{"text": ""}\n', ["a", "", "", ""]),
        ("t.parquet", [{"text": "a"}, {"text": None}], ["a", ""]),
    ],
)
def test_an_empty_row_is_a_row_to_answer_but_not_to_analyse(write, name, content, texts):
    assert every_text(write(name, content)) == texts
    assert read(write(name, content)).column("text") == [*filter(None, texts)]


@pytest.mark.parametrize("first", ["Input, output and ports are broken", "Question, please", "The text"])
def test_a_sentence_is_not_a_header(write, first):
    assert every_text(write("t.txt", f"{first}\nmore\n")) == [first, "more"]


@pytest.mark.parametrize(
    ("column", "cell", "is_refused"),
    [
        ("passage", "Bo left.", True),
        ("hypothesis", "so", True),
        ("title", "Ann stayed, and Bo went home.", True),
        ("title", "今日は天気が良いです", True),
        ("explanation", "The text says that Bo left.", False),
        ("label_text", "card payment not recognised", False),
        ("created", "Mon Apr 06 22:19:45 PDT 2009", False),
        ("url", "https://example.org/a/long/way/down", False),
    ],
)
@pytest.mark.parametrize("layout", [Layout(), TextLayout()], ids=["any", "texts"])
def test_a_second_text_is_refused_until_the_columns_are_named(write, column, cell, is_refused, layout):
    path = write("t.jsonl", [{"text": "Who left?", column: cell, "label": 1}])
    assert read_table(path, layout, TextOptions(text_column="text")).column("text") == ["Who left?"]
    if is_refused:
        with pytest.raises(InputError, match=f"'{column}'.*--text-column text"):
            read_table(path, layout, TextOptions())
    else:
        assert read_table(path, layout, TextOptions()).columns == {"text": "text", "answer": "label"}


def test_a_column_of_parquet_that_python_cannot_hold_matters_only_if_it_is_read(tmp_path):
    far = pa.array([2**62], pa.timestamp("us"))
    pq.write_table(pa.table({"text": ["a"], "created": far}), tmp_path / "t.parquet")
    assert every_text(tmp_path / "t.parquet") == ["a"]
    with pytest.raises(InputError, match=r"row 1: .*timestamp"):
        every_text(tmp_path / "t.parquet", text_column="created")


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.txt"])
def test_a_part_of_long_texts_is_read_without_holding_the_rest(write, name, monkeypatch):
    monkeypatch.setattr(formats, "PART_CHARACTERS", 20_000)
    text = "word " * 400
    contents = {"t.csv": "text,label\n" + f"{text},1\n" * 2000, "t.txt": f"{text}\n" * 2000}
    path = write(name, contents.get(name, [{"text": text, "label": 1}] * 2000))
    tracemalloc.start()
    rows = sum(map(len, read_parts(path, Layout(), TextOptions())))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == 2000 and peak < path.stat().st_size / 4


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
    assert [row.cells for row in read(tmp_path / "o.csv").rows] == rows


def test_a_filled_column_without_a_name_gets_one_warning(write, caplog):
    table = read(write("t.csv", ",input,,,target\n0,a,,x,b\n1,c,,y,d\n"))
    assert table.rows[0].cells == {"input": "a", "target": "b"}
    assert len(caplog.messages) == 1 and "line 2: column 4" in caplog.text


def test_rows_that_lack_cells_get_one_warning(write, caplog):
    read(write("a.csv", "question,topic,answer\nq1,x,A\n\nq2,B\nq3,x\n"))
    assert len(caplog.messages) == 1 and "line 4" in caplog.text
