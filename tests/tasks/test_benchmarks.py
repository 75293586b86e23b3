import runpy
from pathlib import Path

import huggingface_hub
import pytest
from helpers.questions import format_like

from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.multiple_choice.benchmarks import BENCHMARKS, read_split
from haltwise.tasks.options import QuestionOptions
from haltwise.utils.errors import InputError

PAPER = {
    "arc_easy": (8, "characters"),
    "arc_challenge": (25, "characters"),
    "openbookqa": (0, "characters"),
    "hellaswag": (10, "characters"),
    "commonsense_qa": (10, "none"),
    "mmlu": (5, "none"),
}


def invented(name, split, count=30):
    """Rows in the hub's layout, with the stray spaces and tags that the real ones have."""

    def row(n):
        text, choices = f" {split} {n}? ", [f"choice {n}.{at} " for at in range(5)]
        if name == "mmlu":
            subject = ["anatomy", "high_school_physics"][n % 2]
            return {"question": text, "subject": subject, "choices": choices[:4], "answer": n % 4}
        if name == "hellaswag":
            context = {"activity_label": "Tea", "ctx_a": f"[header]{text}[title] Boil", "ctx_b": "then I"}
            return context | {"ind": n // 2, "endings": [f"[step] {c}" for c in choices], "label": str(n % 4)}
        labels = list("ABCDE" if n % 3 or name == "commonsense_qa" else "123")
        return {
            "id": f"{split}{n}",
            "question_stem" if name == "openbookqa" else "question": text,
            "choices": {"text": choices[: len(labels)], "label": labels},
            "answerKey": labels[n % len(labels)],
        }

    return [row(n) for n in range(count)]


@pytest.fixture
def data(write, tmp_path):
    for name, benchmark in BENCHMARKS.items():
        for split in benchmark.authors_files:
            write(f"hub/{name}/{split}.jsonl", invented(name, split))
    return tmp_path / "hub"


@pytest.fixture(scope="module")
def harness():
    pytest.importorskip("lm_eval")
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "harness_tasks.py"))


def load(name, data, **options):
    return load_task(name, QuestionOptions(data=data, **options))


def assert_equal_to_the_harness(harness, name, data, shots, limit):
    splits, subject = load(name, data, shots=shots), "high_school_physics" if name == "mmlu" else None
    scored = BENCHMARKS[name].scored_split
    ours = {
        q.id: q for q in splits.test.questions + (splits.validation.questions if scored != "test" else ())
    }
    ids = [
        item.id for item in read_split(BENCHMARKS[name], scored, data) if item.id.startswith(subject or "")
    ]
    task = harness["harness_task"](
        name, data, shots=PAPER[name][0] if shots is None else shots, subject=subject
    )
    theirs = harness["harness_requests"](task, limit=limit)
    assert len(theirs) >= 15
    for id_, requests, row in zip(ids, theirs, task.eval_docs, strict=False):
        assert [(ours[id_].prompt(), choice) for choice in ours[id_].choices] == requests
        scores = [(0.0 if at == ours[id_].answer else -1.0, False) for at in range(len(requests))]
        assert task.process_results(row, scores)["acc"] == 1
    assert splits.test.normalisation == PAPER[name][1]


@pytest.mark.parametrize("shots", [None, 2])
@pytest.mark.parametrize("name", PAPER)
def test_invented_rows_are_formatted_as_the_harness_formats_them(harness, data, name, shots):
    assert_equal_to_the_harness(harness, name, data, shots, None)


@pytest.mark.parametrize("name", PAPER)
def test_real_rows_are_formatted_as_the_harness_formats_them(test_data, harness, name):
    assert_equal_to_the_harness(harness, name, test_data / "data" / "hub", None, 100)


@pytest.mark.parametrize("name", PAPER)
def test_the_authors_files_give_the_same_questions_as_the_hubs(test_data, name):
    def content(folder):
        items = read_split(BENCHMARKS[name], BENCHMARKS[name].scored_split, test_data / "data" / folder)
        return {(*item.fields.values(), item.choices, item.answer) for item in items}

    original, hub = content("original"), content("hub")
    assert len(original) == 40
    if name == "mmlu":  # the hub's rows are a sample, but for the subjects that have only 100
        original = {row for row in original if row[1] in ("college_computer_science", "college_mathematics")}
    assert original
    assert original <= hub


def test_mmlu_in_the_authors_layout(write, tmp_path):
    write("data/dev/pure_maths_dev.csv", "One?,1,2,3,4,A\n")
    write("data/test/pure_maths_test.csv", '"Two,\nsay?",None,2,NA,007,B\r\n')
    splits = load("mmlu", tmp_path, shots=1)
    (question,) = splits.test.questions
    assert question.prompt() == (
        "The following are multiple choice questions (with answers) about pure maths.\n\n"
        "One?\nA. 1\nB. 2\nC. 3\nD. 4\nAnswer: A\n\nTwo,\nsay?\nA. None\nB. 2\nC. NA\nD. 007\nAnswer:"
    )
    assert (question.id, question.answer) == ("pure_maths/1", 1)
    with pytest.raises(InputError, match=r"no validation split.*--validation-fraction"):
        _ = splits.validation


@pytest.mark.parametrize("name", PAPER)
def test_shots_depend_on_neither_the_limit_nor_the_split(data, name):
    whole, some = load(name, data), load(name, data, limit=5, seed=7, validation_fraction=0.5)
    scored = {*whole.test.questions, *whole.validation.questions}
    assert {*some.test.questions, *some.validation.questions} <= scored
    assert (len(some.test.questions), len(some.validation.questions)) == (5, 5)
    assert some.validation.prompt == whole.test.prompt == {"benchmark": name, "shots": PAPER[name][0]}
    sizes = (6, 24) if name in ("hellaswag", "commonsense_qa") else (30, 30)
    assert (len(whole.validation.questions), len(whole.test.questions)) == sizes


def test_a_users_csv_is_formatted_in_a_benchmarks_style(data, write):
    path = write("new.csv", "Question,A,B\nWhy?,so,no\n")
    (question,) = format_like(path, {"benchmark": "commonsense_qa", "shots": 2}, data=data)
    assert (question.text, len(question.shots)) == ("Question: Why?\nA. so\nB. no\nAnswer:", 2)
    with pytest.raises(InputError, match="add the column 'subject'"):
        format_like(path, {"benchmark": "mmlu", "shots": 0})


def test_a_benchmarks_style_does_not_settle_how_a_users_answers_are_counted(write):
    path = write("new.jsonl", [{"question": "Why?", "choices": ["so", "no"], "answerKey": 1}])
    prompt = {"benchmark": "arc_easy", "shots": 0}
    with pytest.raises(InputError, match="--answers from-0 or --answers from-1"):
        format_like(path, prompt)
    assert format_like(path, prompt, answers="from-1")[0].answer == 0


def test_extra_validation_rows_are_never_shots(data):
    splits = load("arc_easy", data, extra_validation=12)
    extra = [question for question in splits.validation.questions if question.id.startswith("train/")]
    assert (len(extra), len(splits.validation.questions)) == (12, 42)
    shots = "".join(shot for q in splits.validation.questions + splits.test.questions for shot in q.shots)
    assert not any(question.text in shots for question in extra)
    new = format_like(data / "arc_easy/test.jsonl", splits.test.prompt, data=data)
    assert not any(question.text in shot for question in extra for q in new for shot in q.shots)


@pytest.mark.parametrize("name", ["arc_easy", "hellaswag"])
def test_a_new_question_draws_its_own_shots_alone_or_among_others(data, write, name):
    rows, prompt = invented(name, "new", 6), {"benchmark": name, "shots": 3}

    def shots(some):
        path = write("new.jsonl", some)
        return [q.shots for q in format_like(path, prompt, data=data)]

    alone = [shots([row])[0] for row in rows]
    assert len(set(alone)) == 6
    assert shots(rows) == alone
    assert shots(rows[::-1]) == alone[::-1]


def test_extra_validation_leaves_out_what_the_test_repeats(data, write):
    write("hub/openbookqa/train.jsonl", invented("openbookqa", "test", 33))
    assert len(load("openbookqa", data, extra_validation=33).validation.questions) == 30 + 3


@pytest.mark.parametrize(
    ("name", "folder", "options", "cause"),
    [
        ("arc_easy", "nowhere", {}, "no such folder"),
        ("arc_easy", ".", {"shots": 31}, "only 30 shots"),
        ("arc_easy", ".", {"extra_validation": 25}, "can spare 21"),
        ("arc_easy", ".", {"template": "{question}"}, "--template does not apply"),
        ("mmlu", ".", {"extra_validation": 1}, "no training rows"),
    ],
)
def test_bad_options_are_refused(data, name, folder, options, cause):
    with pytest.raises(InputError, match=cause):
        load(name, data / folder, **options)


def test_a_bad_row_is_named(data, write):
    write("hub/arc_easy/test.jsonl", [*invented("arc_easy", "test", 1), {"question": "Q"}])
    with pytest.raises(InputError, match=r"test\.jsonl: line 2: .*no 'choices'"):
        load("arc_easy", data)


def test_the_hub_gives_the_same_questions_as_a_folder(data, write, tmp_path, monkeypatch):
    def download(repository, *, repo_type, revision, allow_patterns):
        assert len(revision) == 40
        assert (repository, repo_type) == ("allenai/ai2_arc", "dataset")
        rows = invented("arc_easy", Path(allow_patterns).name.partition("-")[0])
        for shard in range(2):
            name = allow_patterns.replace("*", f"0000{shard}-of-00002")
            write(f"snapshot/{name}", rows[15 * shard :][:15])
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    expected = load("arc_easy", data)
    for splits in (load_task("arc_easy"), load("arc_easy", tmp_path / "snapshot")):
        assert (splits.test, splits.validation) == (expected.test, expected.validation)


def test_an_unreachable_hub_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"allenai/ai2_arc: could not be fetched.*--data"):
        load_task("arc_easy")
