"""Tables whose cells are lists, as people save them: many labels, tagged words, and a query's documents."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers.tiny_encoder import write_encoder

from haltwise import InputError
from haltwise.inference.inputs.tags import with_token_tags
from haltwise.models.encoder.checkpoint import tokenizer_of
from haltwise.tasks.arrays import Arrays
from haltwise.tasks.classification import Classification
from haltwise.tasks.queries import Query

SETS = [["joy", "love"], ["anger"], [], ["joy"]]
MARKS = [[0, 1, 1], [1, 0, 0], [0, 0, 0], [0, 1, 0]]
NAMES = ("anger", "joy", "love")


def read(path, **options):
    task = Classification(path=str(path), **options)
    return (task if "kind" in options else task.model_copy(update={"kind": task.plain_kind()})).read()


def csv(header, cells):
    return f"text,{header}\n" + "".join(f"text {number},{cell}\n" for number, cell in enumerate(cells))


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


FORMS = {
    "bars.csv": csv("labels", map("|".join, SETS)),
    "commas.csv": csv("label", (quoted(", ".join(each)) for each in SETS)),
    "semicolons.csv": csv("tags", (quoted(";".join(each)) for each in SETS)),
    "json.csv": csv("labels", (quoted(json.dumps(each)) for each in SETS)),
    "pandas.csv": csv("labels", (quoted(repr(each)) for each in SETS)),
    "numpy.csv": csv("labels", (repr(each).replace(",", "") for each in SETS)),
    "columns.csv": csv("Anger,Joy,Love", (",".join(map(str, each)) for each in MARKS)),
    "lists.jsonl": [{"text": f"text {n}", "labels": each} for n, each in enumerate(SETS)],
    "lists.parquet": [{"text": f"text {n}", "labels": each} for n, each in enumerate(SETS)],
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_many_labels_reads_alike(name, write):
    data = read(write(name, FORMS[name]))
    assert (data.position_names, data.labels.numbers.tolist()) == (NAMES, MARKS)


def test_numbered_labels_take_their_names(write, tmp_path):
    numbers = [[NAMES.index(name) for name in each] for each in SETS]
    features = {"labels": {"_type": "List", "feature": {"_type": "ClassLabel", "names": NAMES}}}
    table = pa.table({"text": list("abcd"), "labels": numbers})
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(described), tmp_path / "t.parquet")
    marks = write(
        "t.jsonl", [{"text": f"t {n}", "labels": [*map(float, each)]} for n, each in enumerate(MARKS)]
    )
    listed = write("t.csv", csv("labels", (quoted(",".join(map(str, each))) for each in numbers)))
    for data in (read(tmp_path / "t.parquet"), read(marks, classes=NAMES), read(listed, classes=NAMES)):
        assert (data.position_names, data.labels.numbers.tolist()) == (NAMES, MARKS)


def test_one_label_with_a_comma_stays_one_class(write):
    file = write("t.csv", csv("label", ['"Food, drink"', "Travel", '"Food, drink"']))
    assert read(file).labels.class_names == ("Food, drink", "Travel")
    file = write("u.csv", csv("label", ["a|b", "a", "a|b"]))
    assert read(file, classes=("a", "a|b")).labels.numbers.tolist() == [1, 0, 1]


WORDS = [["Ada", "Lovelace", "wrote"], ["To", "Paris", "."]]
TAGS = [["B-PER", "I-PER", "O"], ["O", "B-LOC", "O"]]
PAIRS = list(zip(WORDS, TAGS, strict=True))
TAGGED = {
    "t.jsonl": [{"tokens": words, "ner_tags": tags} for words, tags in PAIRS],
    "t.parquet": [{"words": words, "labels": tags} for words, tags in PAIRS],
    "lists.csv": "tokens,tags\n" + "".join(f"{quoted(repr(w))},{quoted(repr(t))}\n" for w, t in PAIRS),
    "spaces.csv": "text,labels\n" + "".join(f"{' '.join(w)},{' '.join(t)}\n" for w, t in PAIRS),
    "t.conll": "-DOCSTART- -X- O\n\nAda N B-PER\nLovelace N I-PER\nwrote V O\n\n\nTo\tO\nParis\tB-LOC\n.\tO",
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_form_of_tagged_words_reads_alike(name, write):
    data = read(write(name, TAGGED[name]))
    names = data.labels.class_names
    assert data.inputs == [" ".join(each) for each in WORDS] and "I-LOC" in names
    assert [[names[number] for number in row] for row in data.labels.numbers] == TAGS


def test_a_words_later_tokens_continue_its_entity(write, tmp_path):
    write_encoder(tmp_path / "model")
    rows = [{"tokens": ["my", "cat-dog", "old saw", ""], "tags": ["O", "B-X", "B-X", "O"]}]
    data = with_token_tags(read(write("t.jsonl", rows)), tokenizer_of(tmp_path / "model"))
    found = [data.labels.class_names[each] if each >= 0 else None for each in data.labels.numbers[0]]
    assert found == [None, "O", "B-X", "I-X", "I-X", "B-X", "I-X", None]
    assert data.answer(0, data.labels.numbers[0]) == "cat-dog (X); old saw (X)"


def test_tags_that_do_not_fit_are_refused(write):
    rows = [*TAGGED["t.jsonl"], {"tokens": ["a", "b"], "ner_tags": ["O"]}]
    with pytest.raises(InputError, match="line 3: has 2 words, but 1 tags"):
        read(write("t.jsonl", rows))
    with pytest.raises(InputError, match="name them with --classes"):
        read(write("u.jsonl", [{"tokens": ["a", "b"], "ner_tags": [0, 1]}]))


def test_queries_with_one_document_or_a_list_on_each_row(write):
    expected = [Query("q", ("a", "[1] b"), (1.0, 0.0)), Query("r", ("c",), (2.0,))]
    long = write("t.csv", "query,document,relevance\nq,a,1\nr,c,2\nq,[1] b,0\n")
    rows = [
        {"query": text, "documents": documents, "relevance": grades} for text, documents, grades in expected
    ]
    listed = write("t.jsonl", [*rows, {"query": "nothing found", "documents": []}])
    assert read(long, kind="reranking").inputs == read(listed, kind="reranking").inputs == expected
    with pytest.raises(InputError, match="2 documents, but 1 relevance labels"):
        read(write("u.jsonl", [rows[0] | {"relevance": [1]}]), kind="reranking")


def test_a_studys_table_is_described_where_its_labels_for_each_position_repeat(tmp_path):
    rows = [{"input": [number, 0], "label": [number % 2, 1]} for number in range(20)]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    task = Arrays(path=str(path))
    assert task.dataset("test").labels.numbers.shape == (3, 2)
    assert task.describe().endswith("0 1 10, 1 1 10.")
